"""A teacher behind an OpenAI-compatible chat API.

It is sent a video as pictures, each with its time. It scores no tokens, so only the spans that it
answers can supervise a student.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from torch import Tensor

from video_opd.backends.chat_api import ChatApi, video_parts
from video_opd.backends.chat_capacity import PictureMeter
from video_opd.backends.connection import refuse_shared_chat_key
from video_opd.backends.protocols import KnownFeatures, SharedInputs
from video_opd.backends.server import Server
from video_opd.config.inputs import InputSpec
from video_opd.config.teachers import TeacherOptions
from video_opd.engine.session import Completion, Seeds
from video_opd.grounding.prompts import DEFAULT_PROMPT
from video_opd.processing.geometry import Geometry
from video_opd.storage.cache import CacheSettings
from video_opd.video.decoding import FramePlan, Video

# Each frame is a picture that is paid for. 256 tokens are 512 × 512 pixels.
_DEFAULT_MAX_FRAMES = 64
_MAX_FRAME_TOKENS = 256

_MAX_PARALLEL_REQUESTS = 4


class ChatPromptBuilder:
    """Plans a chat API's frames. With no tokenizer, an answer's "tokens" are its text's bytes."""

    # The model is unknown, so it is taken to be like Qwen3-VL, with no limit to its context.
    geometry = Geometry(
        temporal_patch_size=1,
        pixels_per_token_side=32,
        fixed_size=None,
        fixed_tokens=1,
        marker_tokens=0,
        reads_times=True,
        context=1 << 30,
    )

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec

    def plan(self, duration: float, size: tuple[int, int]) -> FramePlan:
        """Return the frames to take of a video with this duration, width and height."""
        return self.geometry.plan(self.spec, duration, size)

    def text(self, tokens: list[int]) -> str:
        """Return an answer's bytes as text."""
        return bytes(tokens).decode()


class ChatBackend:
    """A model behind a chat API, which is tried as soon as the backend is made."""

    local_model = None

    def __init__(self, url: str, options: TeacherOptions, student: InputSpec) -> None:
        refuse_shared_chat_key(options.urls)
        server = Server(url, options.teacher_timeout, options.teacher_retries, chat=True)
        self.name = server.url
        self.api_url = server.connection.url_without_user
        self.prompt_builder = ChatPromptBuilder(_teacher_spec(options, student))
        self.request_pool = ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS, thread_name_prefix="teacher")

        self.api = ChatApi(server, options.teacher_model, self.prompt_builder.spec)
        self.api.probe()
        self.meter = PictureMeter(self.api)

    def cache_settings(self) -> CacheSettings:
        """Return all that its answers depend on, apart from its address."""
        spec_settings = self.prompt_builder.spec.cache_settings()
        return {"weights": self.api.model_name, "dtype": "chat", **spec_settings}

    def is_cut_short(self, completion: Completion) -> bool:
        """Return False, since a reply that the API cut short has been replaced by empty text."""
        return False

    def prepare(self, video: Video, *, for_scoring: bool, shared: SharedInputs) -> "ChatSession":
        """Encode the video's frames as pictures."""
        return ChatSession(self, video)

    def open_session(
        self, prepared: "ChatSession", *, train: bool, known_features: KnownFeatures | None
    ) -> "ChatSession":
        """Return the session that `prepare` opened."""
        return prepared


class ChatSession:
    """One video's pictures. The API keeps nothing, so every request sends them again."""

    def __init__(self, backend: ChatBackend, video: Video) -> None:
        self._backend = backend
        self.passes = 0

        self._video_parts = video_parts(video.frames, video.times, video.duration)
        _, height, width, _ = video.frames.shape
        self._plan = FramePlan(tuple(video.times), (width, height))

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Return one answer for each query.

        A chat API takes no seed. So any seed asks for a sampled answer, and None for a greedy one.
        """
        temperatures = [0.0] * len(queries)
        if temperature:
            temperatures = [0.0 if seed is None else temperature for seed in seeds]
        requests = zip(queries, temperatures, strict=True)

        # Repeats of one query go into one request, which sends the frames once.
        pool = self._backend.request_pool
        futures = []
        for (query, own_temperature), repeats in groupby(requests):
            count = len(list(repeats))
            futures.append(pool.submit(self._ask, query, own_temperature, count))
        self.passes += len(futures)

        completions = []
        for future in futures:
            completions += future.result()
        return completions

    def expect(self, completions: Sequence[Completion]) -> None:
        """Do nothing, since a chat API scores no tokens."""

    def log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Raise, since the settings allow a chat API only where no token is scored."""
        raise AssertionError("A chat API scores no tokens.")

    def token_log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Raise, as `log_probs` does."""
        return self.log_probs(completions, temperature)

    def _ask(self, query: str, temperature: float, count: int) -> list[Completion]:
        # Greedy answers would all be the same, so only one is paid for.
        paid_count = count if temperature else 1

        # Some servers give fewer answers than they are asked for.
        texts: list[str] = []
        while len(texts) < paid_count:
            missing_count = paid_count - len(texts)
            reply = self._backend.api.ask(self._video_parts, query, temperature, missing_count)
            self._backend.meter.check_reply(reply, self._plan)
            texts += reply.texts

        if not temperature:
            texts *= count

        completions = []
        for text in texts:
            text_bytes = text.encode(errors="replace")
            completions.append(Completion(query, tuple(text_bytes)))
        return completions


def _teacher_spec(options: TeacherOptions, student: InputSpec) -> InputSpec:
    """Return how the API is shown videos: at the student's frame rate, within its own budget."""
    max_frames = options.teacher_max_frames or _DEFAULT_MAX_FRAMES
    spec = InputSpec(
        # The student's own prompt may be terse, since it is trained on it. TimeLens's is not.
        prompt=options.teacher_prompt or DEFAULT_PROMPT,
        system_prompt=options.teacher_system_prompt or "",
        fps=student.fps,
        max_frames=max_frames,
        video_tokens=options.teacher_video_tokens or max_frames * _MAX_FRAME_TOKENS,
        max_frame_tokens=_MAX_FRAME_TOKENS,
    )
    return spec.model_copy(update={"frame_size": options.teacher_frame_size})
