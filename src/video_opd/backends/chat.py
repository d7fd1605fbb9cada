"""A teacher behind an OpenAI-compatible chat API. It scores no tokens, so only its spans can teach."""

import base64
import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from video_opd.backends.server import Server, ServerError
from video_opd.config.groups import TeacherOptions
from video_opd.config.model import InputSpec
from video_opd.engine.session import Completion
from video_opd.grounding.prompts import DEFAULT_PROMPT, QUERY
from video_opd.processing.geometry import Geometry
from video_opd.video.decoding import FramePlan, Video

_MOST_FRAMES, _FRAME_TOKENS = (
    64,
    256,
)  # each frame is a picture that is paid for; 256 tokens are 512 × 512 pixels
_REQUESTS_AT_ONCE = 4


class ChatPromptBuilder:
    """An answer's "tokens" are the bytes of its text."""

    geometry = Geometry(
        1, 32, None, fixed_tokens=1, marker_tokens=0, reads_times=True, context=1 << 30
    )

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec

    def plan(self, duration: float, size: tuple[int, int]) -> FramePlan:
        return self.geometry.plan(self.spec, duration, size)

    def text(self, tokens: list[int]) -> str:
        return bytes(tokens).decode()


class ChatModel:
    def __init__(self, url: str, options: TeacherOptions, student: InputSpec) -> None:
        """The student's prompt may be terse, since it is trained on it, so this one gets TimeLens's."""
        frames = options.teacher_max_frames or _MOST_FRAMES
        budget = options.teacher_video_tokens or frames * _FRAME_TOKENS
        spec = InputSpec(
            fps=student.fps, max_frames=frames, video_tokens=budget, max_frame_tokens=_FRAME_TOKENS
        )
        spec = spec.model_copy(update={"frame_size": options.teacher_frame_size})
        self.name, self.prompt_builder, self._id = (
            url,
            ChatPromptBuilder(spec),
            options.teacher_model,
        )
        self._server = Server(url, options.teacher_timeout, options.teacher_retries, chat=True)
        self.requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="teacher")
        self._at_once, blank = 8, [_picture(np.zeros((32, 32, 3), np.uint8))]
        self.ask(blank, "black", 0, 1, retries=1)  # before any weights load
        try:
            self.ask(blank, "black", 1, 2)
        except ServerError:  # some refuse to give several answers to one request
            self._at_once = 1

    def cache_settings(self) -> dict[str, Any]:
        return {"weights": self._id, "dtype": "chat", **self.prompt_builder.spec.cache_settings()}

    def prepare(self, video: Video) -> "ChatSession":
        return ChatSession(self, video)

    def ask(
        self,
        frames: list[Any],
        query: str,
        temperature: float,
        count: int,
        retries: int | None = None,
    ) -> list[str]:
        """Some servers give one answer however many are asked for, so this asks until it has enough."""
        turn = {
            "role": "user",
            "content": [*frames, {"type": "text", "text": DEFAULT_PROMPT.replace(QUERY, query)}],
        }
        texts: list[str] = []
        while missing := count - len(texts):
            body = {
                "model": self._id,
                "messages": [turn],
                "temperature": temperature,
                "n": min(missing, self._at_once),
            }
            reply = self._server.ask("/chat/completions", json.dumps(body).encode(), retries)
            try:
                first, *rest = (
                    str(choice["message"].get("content") or "") for choice in reply["choices"]
                )
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise self._server.error(
                    f"sent a reply that is no chat completion ({error!r:.100})."
                ) from error
            texts += [first, *rest][:missing]
        return texts


class ChatSession:
    def __init__(self, model: ChatModel, video: Video) -> None:
        self._model, self.prompt_builder, self.passes = model, model.prompt_builder, 0
        self._frames: list[Any] = [
            {"type": "text", "text": f"These are frames of a video of {video.duration:.1f} s."}
        ]
        for frame, time in zip(video.frames, video.times, strict=True):
            self._frames += [{"type": "text", "text": f"At {time:.1f} seconds:"}, _picture(frame)]

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Sequence[str] = ()
    ) -> list[Completion]:
        def one(asked: tuple[str, int]) -> list[Completion]:
            texts = self._model.ask(
                self._frames, asked[0], temperature, asked[1] if temperature else 1
            )
            return [
                Completion(asked[0], tuple(text.encode(errors="replace")))
                for text in texts * (asked[1] // len(texts))
            ]

        asked = [(query, len(list(repeats))) for query, repeats in groupby(queries)]
        self.passes += len(asked)
        return [branch for branches in self._model.requests.map(one, asked) for branch in branches]


def _picture(frame: np.ndarray) -> dict[str, Any]:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
