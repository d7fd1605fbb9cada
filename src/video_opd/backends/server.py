"""Talking to a model's server, with time-outs and a bounded number of retries."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

import httpx

from video_opd.backends.connection import Connection
from video_opd.backends.server_errors import Failure, ServerError, Unreachable, read_reply
from video_opd.utils import signals
from video_opd.utils.errors import Stopped, first_line
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

# What the user can do about an HTTP status.
_MAYBE_CHAT = "If it is a chat API, give --teacher-model."
_VLLM_REMEDIES = {
    403: f"Start it with --enable-scale-out --trust-request-mm-kwargs. {_MAYBE_CHAT}",
    404: f"It must be vLLM 0.35 or later, with the model that it had at the start. {_MAYBE_CHAT}",
}
_CHAT_REMEDIES = {
    404: "Check --teacher-model, and that the URL has its /v1.",
    413: "Lower --teacher-max-frames or --teacher-frame-size.",
}

# The wait doubles with each retry, unless the server names one.
_FIRST_WAIT_SECONDS = 1.0
_MAX_WAIT_SECONDS = 60.0
_MAX_DOUBLINGS = 16  # so that no number of retries overflows a float
_INTERRUPT_CHECK_SECONDS = 0.1
_MAX_REASON_CHARACTERS = 400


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
        self.connection = Connection(url, timeout, chat=chat)
        self.url = self.connection.public_url
        self.requested_model = url.partition("#")[2]

        self._remedies = _CHAT_REMEDIES if chat else _VLLM_REMEDIES
        self._max_retries = retries
        # Once one request has used up its retries, the others fail with it and wait no longer.
        self._final_error: ServerError | None = None
        self._warnings: set[str] = set()

    def ask(self, route: str, body: bytes | None = None, retries: int | None = None) -> JsonObject:
        """Post a JSON body, or get the route if there is none, and return the parsed reply.

        A probe, which may well fail, lowers its `retries`. Its failure stops no other request.
        """
        attempt = 0
        while True:
            if self._final_error:
                raise self._final_error

            outcome = self._ask_once(route, body)
            if not isinstance(outcome, Failure):
                return outcome
            if not outcome.may_pass or attempt >= self._retries_after(outcome, retries):
                break

            wait = _wait_seconds(attempt, outcome.retry_after)
            warning = self.error(f"{self._problem(outcome)}. Trying again in {wait:g} s.")
            log.warning("%s", warning)
            self._sleep(wait)
            attempt += 1

        error = self._error_for(outcome)
        if outcome.may_pass and retries is None:
            self._final_error = error
        raise error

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
                root=entry["root"],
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
            problem = f"sent a reply that is not vLLM 0.35's ({error!r:.100}). {_MAYBE_CHAT}"
            raise self.error(problem) from error

    def error(self, text: str) -> ServerError:
        """Return an error that reads "The server at URL" and then `text`."""
        return ServerError(f"The server at {self.url} {text}")

    def warn_once(self, text: str) -> None:
        """Log a warning that reads like an `error`, unless it has been logged before."""
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", self.error(text))

    def _ask_once(self, route: str, body: bytes | None) -> JsonObject | Failure:
        try:
            return read_reply(self.connection.send(route, body))
        except httpx.RequestError as error:
            return Failure(None, first_line(error))

    def _retries_after(self, failure: Failure, probe_retries: int | None) -> int:
        # A rate limit says nothing of the request, so even a probe waits for it to pass.
        if probe_retries is None or failure.status == HTTPStatus.TOO_MANY_REQUESTS:
            return self._max_retries
        return min(probe_retries, self._max_retries)

    def _error_for(self, failure: Failure) -> ServerError:
        """Return the error that gives the server's own message, and what to do about it."""
        problem = self._problem(failure)
        remedy = self._remedy(failure)
        message = f"The server at {self.url} {problem}. {remedy}"

        details = self.connection.without_secrets(failure.details)
        return failure.kind(message.strip(), self._reason(failure), details)

    def _problem(self, failure: Failure) -> str:
        reason = self._reason(failure)
        if failure.status is None:
            return f"gave no whole answer ({reason})"
        if failure.status == HTTPStatus.OK:
            return f"answered with an error ({reason})"
        return f"answered {failure.status} ({reason})"

    def _reason(self, failure: Failure) -> str:
        """Return the server's message as one short line, without a full stop."""
        # The message may quote the key or the URL. Cutting it first could leave half of a secret.
        text = self.connection.without_secrets(failure.message)
        one_line = " ".join(text.split())
        return one_line[:_MAX_REASON_CHARACTERS].rstrip(". ")

    def _remedy(self, failure: Failure) -> str:
        if failure.is_out_of_credit:
            return "Add credit to its account, then run the same command again."
        if failure.kind is Unreachable:
            return "Check that it is up, then run the same command again."
        if failure.may_pass:
            return "Once that has passed, run the same command again."
        if failure.status == HTTPStatus.UNAUTHORIZED:
            return self.connection.key_advice
        return self._remedies.get(failure.status or 0, "")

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
    doublings = min(attempt, _MAX_DOUBLINGS)
    return min(_FIRST_WAIT_SECONDS * 2**doublings, _MAX_WAIT_SECONDS)
