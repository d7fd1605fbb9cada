"""Requests to an OpenAI-compatible chat API, fitted to what its provider accepts."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from video_opd.backends.server import Server
from video_opd.backends.server_errors import BLOCKED, Blocked, InternalError, Refusal
from video_opd.config.inputs import InputSpec
from video_opd.grounding.prompts import QUERY
from video_opd.utils.data_urls import jpeg_data_url
from video_opd.utils.files import JsonObject

_JPEG_QUALITY = 90
_PROBE_QUERY = "black"
_ANSWER_COUNTS = (8, 4, 2)  # to try for one request, which sends the frames once for them all

# Any other reason means that the answer was cut short or withheld. Some servers give no reason.
_NORMAL_ENDS = (
    "",
    "stop",
    "stop_sequence",
    "eos",
    "eos_token",
    "end",
    "end_turn",
    "complete",
    "completed",
    "finished",
    "normal",
)
_NO_ANSWER = ""
_COUNTED = "Such a query counts as one on which it gives no span."


@dataclass(frozen=True)
class ChatReply:
    """At least one answer to a query. One that was cut short or blocked is empty."""

    texts: list[str]
    prompt_tokens: int | None = None  # if the server has counted them


class ChatApi:
    """One model of a chat API. Threads can share it."""

    def __init__(self, server: Server, model_name: str | None, spec: InputSpec) -> None:
        self.server = server
        self.model_name = model_name
        self._spec = spec
        self._max_answers = _ANSWER_COUNTS[0]
        self._refused_temperatures: set[float] = set()

    def probe(self) -> None:
        """Check that the API answers, and find how many answers it gives to one request."""
        parts = [picture_part(np.zeros((32, 32, 3), np.uint8))]
        # A server that blocks even this would block everything, so here that is an error.
        self._complete(parts, _PROBE_QUERY, 0.0, 1, retries=1)

        for count in _ANSWER_COUNTS:
            try:
                self.ask(parts, _PROBE_QUERY, 1.0, count, retries=0)
            except (Refusal, InternalError):
                self._max_answers = count // 2
            else:
                return

    def try_parts(self, parts: list[JsonObject]) -> ChatReply:
        """Return the reply to a probe, which is retried only once."""
        return self.ask(parts, _PROBE_QUERY, 0.0, 1, retries=1)

    def ask(
        self,
        parts: list[JsonObject],
        query: str,
        temperature: float,
        count: int,
        retries: int | None = None,
    ) -> ChatReply:
        """Return up to `count` answers to a query, about the video that these parts show."""
        try:
            return self._complete(parts, query, temperature, count, retries)
        except Blocked as error:
            self.server.warn_once(f"blocked a request ({error.reason}). {_COUNTED}")
            return ChatReply([_NO_ANSWER] * count)

    def _complete(
        self,
        parts: list[JsonObject],
        query: str,
        temperature: float,
        count: int,
        retries: int | None,
    ) -> ChatReply:
        messages: list[JsonObject] = []
        if self._spec.system_prompt:
            # Not every provider takes a system message in parts.
            messages.append({"role": "system", "content": self._spec.system_prompt})
        prompt = self._spec.prompt.replace(QUERY, query)
        messages.append({"role": "user", "content": [*parts, text_part(prompt)]})
        body: JsonObject = {"model": self.model_name, "messages": messages}

        # Some providers refuse `n` whatever its value is.
        answer_count = min(count, self._max_answers)
        if answer_count > 1:
            body["n"] = answer_count

        reply = self._post_at(temperature, body, retries)
        return self._read(reply, count)

    def _post_at(self, temperature: float, body: JsonObject, retries: int | None) -> JsonObject:
        """Return the reply at this temperature, or at the model's own if it refuses this one."""
        if temperature not in self._refused_temperatures:
            try:
                return self._post(body | {"temperature": temperature}, retries)
            except (Refusal, InternalError) as error:
                if "temperature" not in error.details.lower():
                    raise

        # Some errors quote the whole request, so only a success shows what was refused.
        reply = self._post(body, retries)
        self._refused_temperatures.add(temperature)
        return reply

    def _post(self, body: JsonObject, retries: int | None) -> JsonObject:
        return self.server.ask("/chat/completions", json.dumps(body).encode(), retries)

    def _read(self, reply: JsonObject, count: int) -> ChatReply:
        """Return the first `count` answers in a reply."""
        if _is_withheld(reply):
            self.server.warn_once(f"withheld an answer. {_COUNTED}")
            return ChatReply([_NO_ANSWER] * count)

        try:
            texts = [self._answer_text(choice) for choice in reply["choices"][:count]]
            if not texts:
                raise ValueError("it has no choices")
            return ChatReply(texts, _prompt_tokens(reply))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            quoted = self.server.connection.without_secrets(json.dumps(reply))
            raise self.server.error(
                f"sent a reply that is no chat completion ({quoted:.200}). Check its URL."
            ) from error

    def _answer_text(self, choice: JsonObject) -> str:
        """Return an answer without its reasoning, or nothing if it did not reach its end."""
        # "2 - 18" that is cut short, or reasoning that has no conclusion, would still give a span.
        finish_reason = str(choice.get("finish_reason") or "")
        if finish_reason.lower() not in _NORMAL_ENDS:
            self.server.warn_once(f"ended an answer with {finish_reason!r:.60}. {_COUNTED}")
            return _NO_ANSWER

        message = choice["message"] or {}
        content = message.get("content") or _NO_ANSWER
        if isinstance(content, str):
            return content

        text = ""
        for chunk in content:
            if isinstance(chunk, str):
                text += chunk
            elif _is_answer_text(chunk):
                text += chunk["text"]
        return text


def video_parts(
    frames: Iterable[np.ndarray], times: Sequence[float], duration: float
) -> list[JsonObject]:
    """Return the parts of a message that show a video: each frame, after its time."""
    parts = [text_part(f"These are frames of a video of {duration:.1f} s.")]
    for frame, time in zip(frames, times, strict=True):
        parts.append(text_part(f"At {time:.1f} seconds:"))
        parts.append(picture_part(frame))
    return parts


def text_part(text: str) -> JsonObject:
    """Return text as a part of a message."""
    return {"type": "text", "text": text}


def picture_part(frame: np.ndarray) -> JsonObject:
    """Return a frame as a part of a message."""
    url = jpeg_data_url(frame, quality=_JPEG_QUALITY)
    return {"type": "image_url", "image_url": {"url": url}}


def _is_withheld(reply: JsonObject) -> bool:
    """Return whether a filter has left a completion with no answer in it at all."""
    if reply.get("choices"):
        return False
    return bool(reply.get("usage") or BLOCKED.search(json.dumps(reply)))


def _is_answer_text(chunk: JsonObject) -> bool:
    """Return whether a part of a message is text of the answer, and not of the reasoning."""
    kind = chunk.get("type", "text")
    return kind in ("text", "output_text") and not chunk.get("thought")


def _prompt_tokens(reply: JsonObject) -> int | None:
    usage = reply.get("usage") or {}
    # A server that does not count may write 0.
    return int(usage.get("prompt_tokens") or 0) or None
