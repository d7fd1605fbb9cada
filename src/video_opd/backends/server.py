"""Talking to a model's server, with time-outs and a bounded number of retries."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx

from video_opd.utils import signals
from video_opd.utils.errors import Stopped, first_line

log = logging.getLogger(__name__)

KEY = "VLLM_API_KEY"  # the variable that the server reads too
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_REMEDIES = {
    401: f"Put its API key in the variable {KEY}.",
    403: "Start it with --enable-scale-out --trust-request-mm-kwargs.",
    404: "It must be vLLM 0.35 or later, with the model that it had at the start.",
}
CHAT_KEY = "TEACHER_API_KEY"
_CHAT = {
    401: f"Put its API key in the variable {CHAT_KEY}.",
    404: "Check --teacher-model, and that the URL has its /v1.",
}


class ServerError(Stopped):
    """The run is saved, and goes on when the server is well."""


class Refusal(ServerError):
    """Of a request that the server finds wrong."""


class Server:
    def __init__(self, url: str, timeout: float, retries: int, chat: bool = False) -> None:
        """A `chat` API is anyone's, so it never gets the key that is meant for vLLM."""
        url, _, self.wanted = url.partition("#")
        self.url, self._retries = url.rstrip("/").removesuffix("" if chat else "/v1"), retries
        self._key, self._remedies = (
            os.environ.get(CHAT_KEY if chat else KEY, "").strip(),
            _CHAT if chat else _REMEDIES,
        )
        headers = {b"Authorization": f"Bearer {self._key}".encode()} if self._key else {}
        self._client = httpx.Client(
            headers=headers | {b"Content-Type": b"application/json"}, timeout=timeout
        )
        self._gave_up: ServerError | None = None

    def ask(
        self, route: str, body: bytes | None = None, retries: int | None = None
    ) -> dict[str, Any]:
        """`body` is JSON. Once one request has used up its retries, the others do not wait for theirs."""
        retries = self._retries if retries is None else min(retries, self._retries)
        for attempt in range(retries + 1):
            if self._gave_up:
                raise self._gave_up
            wait = _FIRST_WAIT * 2 ** min(attempt, 16)
            try:
                response = self._client.request(
                    "GET" if body is None else "POST", self.url + route, content=body
                )
                if response.is_success:
                    return _whole(response)
            except (
                httpx.RequestError,
                ValueError,
                TypeError,
            ) as error:  # the last two are _whole's
                trouble = f"gave no whole answer ({first_line(error)})"
            else:
                trouble = f"answered {response.status_code} ({_reason(response)})"
                if response.status_code < 500 and response.status_code not in (408, 429):
                    text = f"{trouble}. {self._remedies.get(response.status_code, '')}".strip()
                    raise self.error(text, Refusal if response.status_code == 400 else ServerError)
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait = int(asked)
            if attempt < retries:
                wait = min(wait, _LONGEST_WAIT)
                log.warning("%s", self.error(f"{trouble}. Trying again in {wait:g} s."))
                self._sleep(wait)
        self._gave_up = self.error(
            f"{trouble}. Check that it is up, then run the same command again."
        )
        raise self._gave_up

    @cached_property
    def card(self) -> dict[str, Any]:
        """Of the model that the URL names after a #, or else the base model. An adapter's has its base's as `base`."""
        with self.reading():
            cards = {card["id"]: card for card in self.ask("/v1/models", retries=1)["data"]}
            if self.wanted and self.wanted not in cards:
                raise self.error(
                    f"has no model {self.wanted!r}. It has {', '.join(map(repr, cards))}."
                )
            card = cards[self.wanted] if self.wanted else [*cards.values()][0]  # noqa: RUF015
            if not self.wanted and (
                adapters := [name for name, its in cards.items() if its.get("parent")]
            ):
                log.warning(
                    "This uses the server's base model. For its adapter, give %s#%s.",
                    self.url,
                    adapters[0],
                )
            return card | {"base": cards.get(card.get("parent"), card)}

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except (LookupError, TypeError, ValueError, EOFError) as error:
            raise self.error(f"sent a reply that is not vLLM 0.35's ({error!r:.100}).") from error

    def error(self, text: str, kind: type[ServerError] = ServerError) -> ServerError:
        return kind(
            f"The server at {self.url} {text.replace(self._key, '***') if self._key else text}"
        )

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self._gave_up and (left := end - time.monotonic()) > 0:
            signals.raise_if_interrupted()
            time.sleep(min(left, 0.1))


def _whole(response: httpx.Response) -> dict[str, Any]:
    """A server that shuts down sends what it has so far, with status 200."""
    reply = dict(response.json())
    if any(
        dict(choice).get("finish_reason") not in ("stop", "length", "content_filter")
        for choice in reply.get("choices", ())
    ):
        raise ValueError("it aborted the request")
    return reply


def _reason(response: httpx.Response) -> str:
    try:
        text = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = response.text
    return "".join(letter if letter.isprintable() else " " for letter in text[:400]).rstrip(". ")
