"""What a model is shown, and how it is run: the settings of every command that loads one."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from video_opd.config.settings import Part, Settings, UserPath, composed
from video_opd.grounding.prompts import DEFAULT_ANSWER, DEFAULT_PROMPT, check_answer_format, check_prompt

Prompt = Annotated[str, AfterValidator(check_prompt)]
AnswerFormat = Annotated[str, AfterValidator(check_answer_format)]

_THINKING_TOKENS = 1024


class InputSpec(Settings):
    """What a model is shown and asked. A saved model keeps this, because it was trained on it."""

    prompt: Prompt = DEFAULT_PROMPT
    answer_format: AnswerFormat = DEFAULT_ANSWER
    fps: float = Field(default=2.0, gt=0)
    video_tokens: int = Field(default=8192, gt=0)
    max_frames: int = Field(default=768, gt=0)
    max_frame_tokens: int = Field(default=768, gt=0)
    max_new_tokens: int = Field(default=64, gt=0)
    thinking: bool = False

    def protocol(self) -> dict[str, Any]:
        """What a model's answers depend on."""
        return self.model_dump(exclude={"answer_format"})

    def overridden_by(self, options: "InputOptions") -> Self:
        room = {"max_new_tokens": _THINKING_TOKENS} if options.thinking and not self.thinking else {}
        return self.model_copy(update=room | options.model_dump(exclude_none=True))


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
    max_new_tokens: int | None = _stored("Most tokens in an answer.", "max_new_tokens", gt=0)
    thinking: bool | None = Field(
        None, description="Ask for reasoning before the answer. Default: the model's own, else off."
    )


class RuntimeOptions(Settings, title="Device and caches"):
    device: str = Field(
        "auto",
        description="cpu, cuda or cuda:N. auto takes a GPU if there is one, and under torchrun one for each rank.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto is bfloat16 on a GPU and float32 on a CPU."
    )
    engine: Literal["auto", "plain"] = Field(
        "auto",
        description="auto shares the video among its queries where the family allows; plain never does.",
    )
    workers: int = Field(2, ge=0, le=1000, description="Threads that decode videos ahead of the model.")
    feature_cache: UserPath | None = Field(None, description="A folder that keeps vision features for reuse.")
    feature_cache_gb: float = Field(20.0, gt=0, description="The size at which that cache drops its oldest.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model.")


@composed
class ModelOptions(Settings):
    inputs = Part(InputOptions)
    runtime = Part(RuntimeOptions)

    def idle_settings(self) -> list[str]:
        return [] if self.runtime.feature_cache else self.changed("feature_cache_gb")
