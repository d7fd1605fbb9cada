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
from torch import Tensor

from video_opd.backends.protocols import KnownFeatures, SharedInputs
from video_opd.backends.server import Server, ServerError
from video_opd.config.inputs import InputSpec
from video_opd.config.teachers import TeacherOptions
from video_opd.engine.session import Completion, Seeds
from video_opd.grounding.prompts import DEFAULT_PROMPT, QUERY
from video_opd.processing.geometry import Geometry
from video_opd.storage.cache import CacheSettings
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


class ChatBackend:
    local_model = None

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
        self.api_url = url
        self._server = Server(url, options.teacher_timeout, options.teacher_retries, chat=True)
        self.requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="teacher")
        self._at_once, blank = 8, [_picture(np.zeros((32, 32, 3), np.uint8))]
        self.ask(blank, "black", 0, 1, retries=1)  # before any weights load
        try:
            self.ask(blank, "black", 1, 2)
        except ServerError:  # some refuse to give several answers to one request
            self._at_once = 1

    def cache_settings(self) -> CacheSettings:
        return {"weights": self._id, "dtype": "chat", **self.prompt_builder.spec.cache_settings()}

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> "ChatSession":
        """Encode the video's frames as pictures."""
        return ChatSession(self, video)

    def open_session(
        self, prepared: "ChatSession", *, train: bool, known_features: KnownFeatures | None
    ) -> "ChatSession":
        """Return the session that `prepare` opened."""
        return prepared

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
    def __init__(self, model: ChatBackend, video: Video) -> None:
        self._model, self.prompt_builder, self.passes = model, model.prompt_builder, 0
        self._frames: list[Any] = [
            {"type": "text", "text": f"These are frames of a video of {video.duration:.1f} s."}
        ]
        for frame, time in zip(video.frames, video.times, strict=True):
            self._frames += [{"type": "text", "text": f"At {time:.1f} seconds:"}, _picture(frame)]

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Return one answer for each query. A chat API takes no seed, so a seed only means sample."""
        temperatures = [0.0] * len(queries)
        if temperature:
            temperatures = [0.0 if seed is None else temperature for seed in seeds]

        # Repeats of one query go into one request, which sends the frames once.
        requests = []
        for (query, own_temperature), repeats in groupby(zip(queries, temperatures, strict=True)):
            count = len(list(repeats))
            requests.append(self._model.requests.submit(self._ask, query, own_temperature, count))
        self.passes += len(requests)

        completions = []
        for request in requests:
            completions += request.result()
        return completions

    def expect(self, completion: Completion) -> None:
        """Do nothing, since a chat API scores no tokens."""

    def log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Raise, since the settings allow a chat API only where no token is scored."""
        raise AssertionError("A chat API scores no tokens.")

    token_log_probs = log_probs

    def _ask(self, query: str, temperature: float, count: int) -> list[Completion]:
        if temperature:
            texts = self._model.ask(self._frames, query, temperature, count)
        else:
            texts = self._model.ask(self._frames, query, 0, 1) * count
        return [Completion(query, tuple(text.encode(errors="replace"))) for text in texts]


def _picture(frame: np.ndarray) -> dict[str, Any]:
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
