"""What a model is shown and asked: the frames, the prompt and the answer's format."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from video_opd.config.settings import Settings
from video_opd.grounding.prompts import (
    DEFAULT_ANSWER,
    DEFAULT_PROMPT,
    DESCRIBE_PROMPT,
    SETS_PROMPT,
    check_answer_format,
    check_prompt,
    check_system_prompt,
)
from video_opd.storage.cache import CacheSettings
from video_opd.utils.files import JsonObject

MIN_FRAME_TOKENS = 4
MAX_FRAME_SIZE = 8192
# The limits on an answer's length that --thinking and --sets imply, unless the user gives one.
_THINKING_TOKENS = 1024
_MAX_SET_TOKENS = 256

# These settings are left out of stored files and cache keys while they have their defaults. So a
# new setting belongs here or below, and among those that `all_settings` leaves out. Otherwise,
# adding it would change the key of every stored result.
OMITTED_AT_DEFAULT = (
    "system_prompt",
    "strip_full_stop",
    "min_frame_tokens",
    "frame_size",
    "pooled_tokens",
    "subsecond_times",
)
# These are left out in the same way, and change only how windows are cut and combined.
SEARCH_SETTINGS = ("window_stride", "single_span")
# These do not change a model's answer to a given prompt on given frames.
_NOT_IN_CACHE_KEY = ("sets", "window", "describe_prompt", *SEARCH_SETTINGS)


def _check_window(seconds: float) -> float:
    if seconds and seconds < 1:
        raise ValueError("It is 1 second or more, or 0 for the whole video")
    return seconds


WindowSeconds = Annotated[float, AfterValidator(_check_window)]
Prompt = Annotated[str, AfterValidator(check_prompt)]
SystemPrompt = Annotated[str, AfterValidator(check_system_prompt)]
AnswerFormat = Annotated[str, AfterValidator(check_answer_format)]


class InputSpec(Settings):
    """What a model is shown and asked. A saved model keeps this, because it was trained on it."""

    prompt: Prompt = DEFAULT_PROMPT
    system_prompt: SystemPrompt = ""  # if empty, the chat template decides
    strip_full_stop: bool | None = None  # from a query; by default, from one in single quotes
    answer_format: AnswerFormat = DEFAULT_ANSWER
    fps: float = Field(default=2.0, gt=0)
    video_tokens: int = Field(default=8192, gt=0)
    max_frames: int = Field(default=768, gt=0)
    max_frame_tokens: int = Field(default=768, gt=0)
    min_frame_tokens: int = Field(default=MIN_FRAME_TOKENS, gt=0, le=2**14)
    frame_size: int | None = Field(default=None, gt=0, le=MAX_FRAME_SIZE)  # of the longer side
    pooled_tokens: int | None = Field(default=None, gt=0)  # the most that a frame is pooled to
    subsecond_times: bool = False  # for a model whose own prompt gives frames whole seconds
    max_new_tokens: int = Field(default=64, gt=0)
    thinking: bool = False
    sets: bool = False  # whether an answer lists every occurrence, or says none
    window: WindowSeconds | None = None  # the seconds of video that it was shown at a time
    window_stride: float = Field(default=0.0, ge=0)  # seconds from a window to the next, if not 0
    single_span: bool = False  # whether a search gives only its best span
    describe_prompt: str = DESCRIBE_PROMPT

    def training_stride(self, window: float) -> float:
        """Return the stride, kept between one frame and half a window, or 0 if there is none."""
        if not self.window_stride:
            return 0.0
        at_least_a_frame = max(self.window_stride, 1 / self.fps)
        return min(at_least_a_frame, window / 2)

    def to_json(self) -> JsonObject:
        """Return the spec as a model's video_opd.json holds it."""
        omitted = self._at_default(*OMITTED_AT_DEFAULT, *_NOT_IN_CACHE_KEY)
        return self.model_dump(exclude=omitted)

    def all_settings(self) -> CacheSettings:
        """Return every setting, for the key of a result that may come from a search."""
        return self.model_dump(exclude=self._at_default("pooled_tokens", *SEARCH_SETTINGS))

    def cache_settings(self) -> CacheSettings:
        """Return the settings that a model's answers in a single pass depend on."""
        # The answer format only says how labels are written, and a model is never shown it.
        omitted = self._at_default(*OMITTED_AT_DEFAULT) | {"answer_format", *_NOT_IN_CACHE_KEY}
        return self.model_dump(exclude=omitted)

    def overridden_by(self, options: "InputOptions") -> Self:
        """Return the spec with the user's changes, and with the changes that those imply."""
        implied: dict[str, object] = {}
        if options.sets and not self.sets:
            # A list of spans is longer than one span, and has to be asked for.
            room_for_sets = min(4 * self.max_new_tokens, _MAX_SET_TOKENS)
            implied["max_new_tokens"] = max(self.max_new_tokens, room_for_sets)
            if self.prompt == DEFAULT_PROMPT:
                implied["prompt"] = SETS_PROMPT
        # What one prompt does with a query's full stop says nothing of another.
        if options.prompt and options.prompt != self.prompt:
            implied["strip_full_stop"] = None
        # A stored frame size would override the limits that the user has just given.
        if options.min_frame_tokens or options.max_frame_tokens:
            implied["frame_size"] = None
        # A stride suits only the window that it was chosen for.
        if options.window is not None and options.window != self.window:
            implied["window_stride"] = 0.0
        if options.thinking and not self.thinking:
            implied["max_new_tokens"] = _THINKING_TOKENS

        # What the user gave wins over what it implies.
        changes = implied | options.model_dump(exclude_none=True)
        return self.with_changes(**changes)

    def _at_default(self, *names: str) -> set[str]:
        return set(names) - set(self.non_default(*names))


def _override_of(name: str, description: str, **limits: Any) -> Any:
    """Return the declaration of a setting that overrides the `InputSpec` field of this name."""
    default = InputSpec.model_fields[name].default
    # The prompt and the answer format are too long to show in --help.
    shown_default = "TimeLens's" if isinstance(default, str) else f"{default:g}"
    description += f" Default: the model's own, else {shown_default}."
    return Field(default=None, description=description, **limits)


class InputOptions(Settings, title="Video and prompt"):
    """The user's changes to a model's own `InputSpec`. None leaves a field as it is."""

    prompt: Prompt | None = _override_of("prompt", "The text after the video, with {query} in it.")
    system_prompt: SystemPrompt | None = Field(
        default=None,
        description="The system message before the video. Default: the model's own, else none.",
    )
    strip_full_stop: bool | None = Field(
        default=None,
        description="Take the full stop off a query. "
        "Default: the model's own, else only if the prompt has the query in single quotes.",
    )
    answer_format: AnswerFormat | None = _override_of(
        "answer_format", "How a label is written as an answer, with {start} and {end} in it."
    )
    fps: float | None = _override_of("fps", "Frames to take per second.", gt=0)
    video_tokens: int | None = _override_of(
        "video_tokens", "The maximum number of visual tokens for a video.", gt=0
    )
    max_frames: int | None = _override_of(
        "max_frames", "The maximum number of frames for a video.", gt=0
    )
    max_frame_tokens: int | None = _override_of(
        "max_frame_tokens",
        "The maximum number of tokens for a frame, in models that take any frame size.",
        gt=0,
    )
    min_frame_tokens: int | None = _override_of(
        "min_frame_tokens",
        "The minimum number of tokens for a frame. Frames are dropped rather than made smaller.",
        gt=0,
        le=2**14,
    )
    frame_size: int | None = Field(
        default=None,
        gt=0,
        le=MAX_FRAME_SIZE,
        description="Pixels along a frame's longer side. "
        "Default: the model's own, else what the token budget allows.",
    )
    pooled_tokens: int | None = Field(
        default=None,
        gt=0,
        description="Average SmolVLM2's neighbouring tokens until a frame has at most this many. "
        "A teacher's are not pooled. Default: no pooling.",
    )
    subsecond_times: bool | None = Field(
        default=None,
        description="Tell SmolVLM2 each frame's time in fractions of a second. "
        "Default: the model's own; train turns it on above 1 fps.",
    )
    max_new_tokens: int | None = _override_of(
        "max_new_tokens", "The maximum number of tokens in an answer.", gt=0
    )
    thinking: bool | None = Field(
        default=None,
        description="Ask for reasoning before the answer. Default: the model's own, else off.",
    )
    sets: bool | None = Field(
        default=None,
        description="Ask for every occurrence, or for none. Default: the model's own, else off.",
    )
    window: WindowSeconds | None = Field(
        default=None,
        description="The seconds of a long video that the model sees at a time; 0 for all of it.",
    )
    window_stride: float | None = Field(
        default=None,
        ge=0,
        description="The seconds from one window to the next, in training and with --single-span. "
        "Default: the model's own, else 0, which sets no stride.",
    )
    single_span: bool | None = Field(
        default=None,
        description="For events that happen once: a search gives only its best span, and mixed "
        "labels whole videos by such a search. Default: the model's own, else off.",
    )
    describe_prompt: str | None = Field(
        default=None,
        min_length=1,
        description="The prompt that asks a model to list the events in an unlabelled video. "
        "Default: the model's own, else ours.",
    )

    def _validate(self) -> None:
        # A frame's size in pixels fixes its number of tokens.
        if self.frame_size:
            self.refuse_non_default(
                "min_frame_tokens", "max_frame_tokens", when="with --frame-size"
            )
        if self.max_frame_tokens and (self.min_frame_tokens or 0) > self.max_frame_tokens:
            raise ValueError("--min-frame-tokens is above --max-frame-tokens")
