"""Talking to a model's server, with time-outs and a bounded number of retries."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

import httpx

from video_opd.utils import signals
from video_opd.utils.errors import Stopped, first_line
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

_VLLM_KEY_VARIABLE = "VLLM_API_KEY"  # which the server reads too
_CHAT_KEY_VARIABLE = "TEACHER_API_KEY"

# What the user can do about an HTTP status.
_VLLM_REMEDIES = {
    401: f"Put its API key in the variable {_VLLM_KEY_VARIABLE}.",
    403: "Start it with --enable-scale-out --trust-request-mm-kwargs.",
    404: "It must be vLLM 0.35 or later, with the model that it had at the start.",
}
_CHAT_REMEDIES = {
    401: f"Put its API key in the variable {_CHAT_KEY_VARIABLE}.",
    404: "Check --teacher-model, and that the URL has its /v1.",
}

# The wait doubles with each retry, unless the server names one.
_FIRST_WAIT_SECONDS = 1.0
_MAX_WAIT_SECONDS = 60.0
_MAX_DOUBLINGS = 16  # so that no number of retries overflows a float
_INTERRUPT_CHECK_SECONDS = 0.1

# Besides these, any status from 500 up is worth a retry.
_RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_COMPLETE_FINISH_REASONS = ("stop", "length", "content_filter")
_MAX_REASON_CHARACTERS = 400


class ServerError(Stopped):
    """The server cannot be used now. A run is saved, and can resume when the server works again."""


class Refusal(ServerError):
    """The server finds a request wrong, and has answered 400."""


class _TransientError(Exception):
    """A request has failed in a way that may pass."""

    def __init__(self, problem: str, retry_after: int | None = None) -> None:
        super().__init__(problem)
        self.retry_after = retry_after  # in seconds, if the server has said


@dataclass(frozen=True)
class ModelCard:
    """What a vLLM server says of one of its models."""

    id: str  # the name by which requests ask for it
    root: str | None  # the folder or hub name that the server loaded it from
    is_adapter: bool

    # For an adapter, these two are its base model's.
    base_root: str | None
    max_tokens: int | None


class Server:
    """A vLLM server, or with `chat` any OpenAI-compatible API. Threads can share one.

    A vLLM server's URL may end in `#name`, to choose one of its models or adapters.
    """

    def __init__(self, url: str, timeout: float, retries: int, *, chat: bool = False) -> None:
        address, _, self.requested_model = url.partition("#")
        self.url = address.rstrip("/")

        if chat:
            # A chat API can be anyone's, so it never gets the key that is meant for vLLM.
            key_variable = _CHAT_KEY_VARIABLE
            self._remedies = _CHAT_REMEDIES
        else:
            key_variable = _VLLM_KEY_VARIABLE
            self._remedies = _VLLM_REMEDIES
            # Not all of vLLM's routes lie under /v1.
            self.url = self.url.removesuffix("/v1")

        self._key = os.environ.get(key_variable, "").strip()
        headers = {b"Content-Type": b"application/json"}
        if self._key:
            headers[b"Authorization"] = f"Bearer {self._key}".encode()

        self._client = httpx.Client(headers=headers, timeout=timeout)
        self._max_retries = retries
        # Once one request has used up its retries, the others fail with it and wait no longer.
        self._final_error: ServerError | None = None

    def ask(self, route: str, body: bytes | None = None, retries: int | None = None) -> JsonObject:
        """Post a JSON body, or get the route if there is none, and return the parsed reply.

        `retries` can lower the number of retries for this request.
        """
        if retries is None or retries > self._max_retries:
            retries = self._max_retries

        for attempt in range(retries + 1):
            if self._final_error:
                raise self._final_error
            try:
                return self._ask_once(route, body)
            except _TransientError as error:
                problem = str(error)
                wait = _wait_seconds(attempt, error.retry_after)

            if attempt < retries:
                log.warning("%s", self.error(f"{problem}. Trying again in {wait:g} s."))
                self._sleep(wait)

        self._final_error = self.error(
            f"{problem}. Check that it is up, then run the same command again."
        )
        raise self._final_error

    @cached_property
    def card(self) -> ModelCard:
        """The model that the URL names after a #, or else the server's base model."""
        with self.parsing_replies():
            reply = self.ask("/v1/models", retries=1)
            entries = {entry["id"]: entry for entry in reply["data"]}
            entry = self._choose_model(entries)
            base_entry = entries.get(entry.get("parent"), entry)
            return ModelCard(
                id=entry["id"],
                root=entry.get("root"),
                is_adapter=bool(entry.get("parent")),
                base_root=base_entry.get("root"),
                max_tokens=base_entry.get("max_model_len"),
            )

    @contextmanager
    def parsing_replies(self) -> Iterator[None]:
        """Turn the errors that a reply of the wrong form causes into a `ServerError`."""
        try:
            yield
        except Stopped:
            # Our own errors are ValueErrors too, and already say what is wrong.
            raise
        except (LookupError, TypeError, ValueError, EOFError) as error:
            raise self.error(f"sent a reply that is not vLLM 0.35's ({error!r:.100}).") from error

    def error(self, text: str, kind: type[ServerError] = ServerError) -> ServerError:
        """Return an error that reads "The server at URL" and then `text`."""
        # A server's message may quote the key that it was sent.
        if self._key:
            text = text.replace(self._key, "***")
        return kind(f"The server at {self.url} {text}")

    def _ask_once(self, route: str, body: bytes | None) -> JsonObject:
        """Return the reply, or raise a `_TransientError` if a retry may help."""
        method = "GET" if body is None else "POST"
        try:
            response = self._client.request(method, self.url + route, content=body)
            if response.is_success:
                return _complete_reply(response)
        except (httpx.RequestError, ValueError, TypeError) as error:
            # The last two come from a reply that is cut short or aborted.
            raise _TransientError(f"gave no whole answer ({first_line(error)})") from error

        status = response.status_code
        problem = f"answered {status} ({_error_reason(response)})"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _RETRIED_STATUSES:
            retry_after = response.headers.get("Retry-After", "")
            raise _TransientError(problem, int(retry_after) if retry_after.isdecimal() else None)

        remedy = self._remedies.get(status, "")
        kind = Refusal if status == HTTPStatus.BAD_REQUEST else ServerError
        raise self.error(f"{problem}. {remedy}".strip(), kind)

    def _choose_model(self, entries: dict[str, JsonObject]) -> JsonObject:
        """Return the entry of the model to use, from the server's entries by their names."""
        if self.requested_model:
            if self.requested_model not in entries:
                names = ", ".join(map(repr, entries))
                raise self.error(f"has no model {self.requested_model!r}. It has {names}.")
            return entries[self.requested_model]

        # vLLM lists its base model first.
        base_entry, *_ = entries.values()
        adapters = [name for name, entry in entries.items() if entry.get("parent")]
        if adapters:
            log.warning(
                "This uses the server's base model. For its adapter, give %s#%s.",
                self.url,
                adapters[0],
            )
        return base_entry

    def _sleep(self, seconds: float) -> None:
        """Wait, but only until the user interrupts or another request gives up."""
        deadline = time.monotonic() + seconds
        while not self._final_error:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            signals.raise_if_interrupted()
            time.sleep(min(remaining, _INTERRUPT_CHECK_SECONDS))


def _wait_seconds(attempt: int, retry_after: int | None) -> float:
    if retry_after is not None:
        return min(retry_after, _MAX_WAIT_SECONDS)
    return min(_FIRST_WAIT_SECONDS * 2 ** min(attempt, _MAX_DOUBLINGS), _MAX_WAIT_SECONDS)


def _complete_reply(response: httpx.Response) -> JsonObject:
    """Return a successful response's JSON, and raise if any answer in it was broken off."""
    reply = dict(response.json())

    # A server that is shutting down sends what it has so far, with status 200.
    for choice in reply.get("choices", ()):
        if dict(choice).get("finish_reason") not in _COMPLETE_FINISH_REASONS:
            raise ValueError("it aborted the request")
    return reply


def _error_reason(response: httpx.Response) -> str:
    """Return a failed response's message as one short line, without a full stop."""
    try:
        text = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = response.text

    text = text[:_MAX_REASON_CHARACTERS]
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return printable.rstrip(". ")
