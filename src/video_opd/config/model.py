"""What a model is shown, and how it is run: the settings of every command that loads one."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from video_opd.config.settings import Part, Settings, UserPath, composed
from video_opd.grounding.prompts import (
    DEFAULT_ANSWER,
    DEFAULT_PROMPT,
    DESCRIBE_PROMPT,
    SETS_PROMPT,
    check_answer_format,
    check_prompt,
)


def _window(seconds: float) -> float:
    if seconds and seconds < 1:
        raise ValueError("It is 1 second or more, or 0 for the whole video")
    return seconds


Window = Annotated[float, AfterValidator(_window)]
Prompt = Annotated[str, AfterValidator(check_prompt)]
AnswerFormat = Annotated[str, AfterValidator(check_answer_format)]

MIN_FRAME_TOKENS = 4
_THINKING_TOKENS, _SET_TOKENS = 1024, 256
_NEWER = {
    "sets",
    "window",
    "describe_prompt",
}  # left out of stored files and hashes at their defaults
AS_FIRST_RELEASED: dict[str, Any] = {
    "min_frame_tokens": MIN_FRAME_TOKENS,
    "legacy_inputs": True,
}  # and these, at these
# Settings that were added later stay out of stored files and hashes until they are used, so earlier hashes hold.
_OMITTED_AT: dict[str, Any] = AS_FIRST_RELEASED | {"frame_size": None, "subsecond_times": False}
_MAX_FRAME_SIZE = 8192


class InputSpec(Settings):
    """What a model is shown and asked. A saved model keeps this, because it was trained on it."""

    prompt: Prompt = DEFAULT_PROMPT
    answer_format: AnswerFormat = DEFAULT_ANSWER
    fps: float = Field(default=2.0, gt=0)
    video_tokens: int = Field(default=8192, gt=0)
    max_frames: int = Field(default=768, gt=0)
    max_frame_tokens: int = Field(default=768, gt=0)
    min_frame_tokens: int = Field(default=MIN_FRAME_TOKENS, gt=0, le=2**14)
    frame_size: int | None = Field(
        default=None, gt=0, le=_MAX_FRAME_SIZE
    )  # pixels along a frame's longer side
    subsecond_times: bool = False  # for a model whose own prompt gives frames whole seconds
    legacy_inputs: bool = False
    max_new_tokens: int = Field(default=64, gt=0)
    thinking: bool = False
    sets: bool = False
    window: Window | None = None  # the seconds that it was shown at a time
    describe_prompt: str = DESCRIBE_PROMPT

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude=_NEWER - {*self.changed(" ".join(_NEWER))} | self._unsaid)

    def cache_settings(self) -> dict[str, Any]:
        """What a model's answers to one look depend on."""
        return self.model_dump(exclude={"answer_format", *_NEWER, *self._unsaid})

    @property
    def _unsaid(self) -> set[str]:
        return {name for name, value in _OMITTED_AT.items() if getattr(self, name) == value}

    def overridden_by(self, options: "InputOptions") -> Self:
        implied: dict[str, Any] = {}
        if options.sets and not self.sets:
            implied = {
                "max_new_tokens": max(
                    self.max_new_tokens, min(4 * self.max_new_tokens, _SET_TOKENS)
                )
            }
            implied |= {"prompt": SETS_PROMPT} if self.prompt == DEFAULT_PROMPT else {}
        if options.min_frame_tokens:
            implied["legacy_inputs"] = False
        if options.min_frame_tokens or options.max_frame_tokens:
            implied["frame_size"] = None
        if options.thinking and not self.thinking:
            implied["max_new_tokens"] = _THINKING_TOKENS
        return self.model_copy(update=implied | options.model_dump(exclude_none=True))


def _stored(text: str, name: str, **limits: Any) -> Any:
    default = InputSpec.model_fields[name].default
    shown = "TimeLens's" if isinstance(default, str) else f"{default:g}"
    return Field(None, description=f"{text} Default: the model's own, else {shown}.", **limits)


class InputOptions(Settings, title="Video and prompt"):
    """Changes to a model's stored `InputSpec`."""

    prompt: Prompt | None = _stored("The text after the video, with {query} in it.", "prompt")
    answer_format: AnswerFormat | None = _stored(
        "How a label is written as an answer, with {start} and {end} in it.", "answer_format"
    )
    fps: float | None = _stored("Frames to take per second.", "fps", gt=0)
    video_tokens: int | None = _stored("Most visual tokens for a video.", "video_tokens", gt=0)
    max_frames: int | None = _stored("Most frames for a video.", "max_frames", gt=0)
    max_frame_tokens: int | None = _stored(
        "Most tokens for a frame, in models that take any frame size.", "max_frame_tokens", gt=0
    )
    min_frame_tokens: int | None = _stored(
        "Fewest tokens for a frame there; frames get fewer instead. TimeLens needs 64.",
        "min_frame_tokens",
        gt=0,
        le=2**14,
    )
    frame_size: int | None = Field(
        None,
        gt=0,
        le=_MAX_FRAME_SIZE,
        description="Pixels along a frame's longer side. Default: the model's own, else what the token budget allows.",
    )
    subsecond_times: bool | None = Field(
        None,
        description="Tell SmolVLM2 each frame's time in fractions of a second. "
        "Default: the model's own; train turns it on above 1 fps.",
    )
    legacy_inputs: bool | None = Field(
        None,
        description="Size frames and keep full stops as the first release did. Default: for its models.",
    )
    max_new_tokens: int | None = _stored("Most tokens in an answer.", "max_new_tokens", gt=0)
    thinking: bool | None = Field(
        None, description="Ask for reasoning before the answer. Default: the model's own, else off."
    )
    sets: bool | None = Field(
        None,
        description="Ask for every occurrence, or for none. Default: the model's own, else off.",
    )
    window: Window | None = Field(
        None,
        description="The seconds of a long video that the model sees at a time; 0 for all of it.",
    )
    describe_prompt: str | None = Field(
        None,
        min_length=1,
        description="What asks a model for the events in a bare video. Default: its own, else ours.",
    )

    def _check_fit(self) -> None:
        if self.legacy_inputs:
            self.refuse_changes("min_frame_tokens", "with --legacy-inputs")
        if self.frame_size:
            self.refuse_changes("min_frame_tokens max_frame_tokens", "with --frame-size")
        if self.max_frame_tokens and (self.min_frame_tokens or 0) > self.max_frame_tokens:
            raise ValueError("--min-frame-tokens is above --max-frame-tokens")


class RuntimeOptions(Settings, title="Device and caches"):
    device: str = Field(
        "auto",
        description="cpu, cuda or cuda:N. auto takes a GPU if there is one, and under torchrun one for each rank.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto is bfloat16 on a GPU that has it, else float32."
    )
    engine: Literal["auto", "plain"] = Field(
        "auto",
        description="auto shares the video among its queries where the family allows; plain never does.",
    )
    compile: bool | None = Field(
        None,
        description="Fuse kernels with torch.compile, and replay decoding as CUDA graphs. Default: on a GPU.",
    )
    videos_at_once: int | None = Field(
        None,
        ge=1,
        le=64,
        description="Videos that answer in the same passes. Default: up to 8 on a GPU or server, else 1.",
    )
    workers: int = Field(
        2, ge=0, le=1000, description="Threads that decode videos ahead of the model."
    )
    feature_cache: UserPath | None = Field(
        None, description="A folder that keeps vision features for reuse."
    )
    feature_cache_gb: float = Field(
        20.0, gt=0, description="The size at which that cache drops its oldest."
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model.")


@composed
class ModelOptions(Settings):
    inputs = Part(InputOptions)
    runtime = Part(RuntimeOptions)

    def unused_settings(self) -> list[str]:
        return [] if self.runtime.feature_cache else self.changed("feature_cache_gb")


class ServedOptions(Settings, title="A served model"):
    model_files: str | None = Field(
        None,
        description="For a model that is a vLLM server's URL, its hub name or folder. Default: the server's.",
    )


class ConfidenceOptions(Settings, title="Confidence"):
    confidence: Literal["auto", "agreement", "shift", "both", "none"] = Field(
        "auto",
        description="The second look that gives a span its confidence. auto takes the cheapest that serves.",
    )
    min_confidence: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Hold back spans under this confidence. Default: 0.5 in a search, else 0.",
    )

    @property
    def least(self) -> float | None:
        return 0.0 if self.confidence == "none" else self.min_confidence

    def _check_fit(self) -> None:
        if self.confidence == "none":
            self.refuse_changes("min_confidence", "with --confidence none")


@composed
class InferenceOptions(Settings):
    """The settings of `ground`, `eval` and `label`."""

    model = Part(ModelOptions)
    sureness = Part(ConfidenceOptions)
    served = Part(ServedOptions)

    def unused_settings(self, describes: bool = False) -> list[str]:
        return self.model.unused_settings() + self.changed(
            "answer_format" + " describe_prompt" * (not describes)
        )
