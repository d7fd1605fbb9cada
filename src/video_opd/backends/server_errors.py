"""Reading a server's response, in any of the forms in which providers report a failure."""

import json
import re
from dataclasses import dataclass, replace
from http import HTTPStatus

import httpx

from video_opd.utils.errors import Stopped
from video_opd.utils.files import JsonObject

# Besides these, any status from 500 up is worth a retry.
_RETRIED_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# The first is that of an error in a successful response, if it names no status of its own.
_REFUSING_STATUSES = (200, 400, 413, 422)
_ERROR_STATUS = re.compile(r"[45]\d\d")

# A server that is failing or shutting down sends what it has so far, with status 200.
_ABORTED_FINISH_REASONS = ("abort", "error", "network_error", "insufficient_system_resource")

# The word "quota" alone is not enough, since Gemini uses it for its limit on each minute.
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|balance|credit|funds)|billing_(hard_limit|not_active)"
    r"|exceeded_current_quota|budget_exceeded|credit balance",
    re.IGNORECASE,
)
BLOCKED = re.compile(
    r"content[_ ]?(filter(?!_result)|policy|management|moderation)|ResponsibleAI|invalid_prompt"
    r"|data_?inspection|inappropriate|flagged|prohibited|\bsafety\b|\bsensitive|block_?reason",
    re.IGNORECASE,
)


class ServerError(Stopped):
    """The server cannot be used now. A run is saved, and can resume when the server works again."""

    def __init__(self, message: str, reason: str = "", details: str = "") -> None:
        super().__init__(message)
        self.reason = reason  # the server's own message
        self.details = details  # its whole error, with any codes


class Refusal(ServerError):
    """The server finds a request wrong."""


class Blocked(ServerError):
    """The provider's content filter has stopped a request."""


class InternalError(ServerError):
    """The server has answered 500 or above, which is also how some refuse a request."""


class Unreachable(ServerError):
    """No whole answer has come from the server."""


@dataclass(frozen=True)
class Failure:
    """Why one attempt at a request has failed. Its texts may still hold secrets."""

    status: int | None  # None if no whole answer came
    message: str
    details: str = ""
    retry_after: int | None = None  # in seconds, if the server has said

    @property
    def is_out_of_credit(self) -> bool:
        """Whether the account has to be paid for."""
        return self.status == HTTPStatus.PAYMENT_REQUIRED or bool(_NO_CREDIT.search(self.details))

    @property
    def kind(self) -> type[ServerError]:
        """The error to raise for it."""
        if self.status is None:
            return Unreachable
        if self.is_out_of_credit:
            return ServerError
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return InternalError

        may_be_filter = self.status in (*_REFUSING_STATUSES, 403, 451)
        if may_be_filter and BLOCKED.search(self.details):
            return Blocked
        return Refusal if self.status in _REFUSING_STATUSES else ServerError

    @property
    def may_pass(self) -> bool:
        """Whether a retry may help."""
        if self.is_out_of_credit:
            return False
        return self.kind in (Unreachable, InternalError) or self.status in _RETRIED_STATUSES


def read_reply(response: httpx.Response) -> JsonObject | Failure:
    """Return a response's JSON object, or else why there is none to use."""
    status = response.status_code
    if response.has_redirect_location:
        host = response.url.join(response.headers["Location"]).host
        return Failure(status, f"a redirect to {host}, which is not followed. Give its new URL")

    reply = _json_object(response)
    if not response.is_success:
        failure = Failure(status, response.text, response.text)
        if reply:
            failure = replace(failure, message=_message(reply))

        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            failure = replace(failure, retry_after=int(retry_after))
        return failure

    if reply is None:
        return Failure(None, "its reply is no JSON object")
    return _failure_in(reply) or reply


def _json_object(response: httpx.Response) -> JsonObject | None:
    try:
        value = response.json()
    except ValueError:
        return None

    # Gemini wraps an error in a list.
    if isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, dict) else None


def _failure_in(reply: JsonObject) -> Failure | None:
    """Return the failure that a response reports in spite of its successful status, if any."""
    if reply.get("error") or reply.get("object") == "error":
        return _stated_failure(reply)

    choices = reply.get("choices")
    if not isinstance(choices, list):
        return None

    for choice in choices:
        if not isinstance(choice, dict):
            continue
        if choice.get("error"):
            return _stated_failure(choice)
        if choice.get("finish_reason") in _ABORTED_FINISH_REASONS:
            return Failure(None, "it aborted the request")
    return None


def _stated_failure(holder: JsonObject) -> Failure:
    """Return the failure in an object that is or holds an error, whose code may be a status."""
    error = _error_in(holder)
    code = str(error.get("code"))
    status = int(code) if _ERROR_STATUS.fullmatch(code) else HTTPStatus.OK
    return Failure(status, _message(holder), json.dumps(error))


def _error_in(holder: JsonObject) -> JsonObject:
    """Return the error's own fields, which are under "error" or else the object's own."""
    error = holder.get("error")
    if isinstance(error, dict):
        return error
    return {"message": error, **holder}


def _message(holder: JsonObject) -> str:
    error = _error_in(holder)
    return str(error.get("message") or error.get("detail") or json.dumps(error))
