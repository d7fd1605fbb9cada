"""The settings that every command which runs a model takes."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from video_opd.errors import UserError
from video_opd.grounding.prompts import DEFAULT_ANSWER, DEFAULT_PROMPT, check_answer_format, check_prompt

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class Checked(BaseModel):
    """Settings whose mistakes come as one readable line."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(" ".join(map(self._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = str(error["loc"][0]) if error["loc"] else ""
        reason = error["msg"].removeprefix("Value error, ").rstrip(".")
        if error["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0)[0]
            return f"Unknown setting {name!r}. Did you mean {nearest!r}?"
        if error["type"] == "missing":
            return f"The setting {name!r} is missing: give --{name.replace('_', '-')}."
        return f"Setting {name!r} cannot be {error['input']!r:.80}. {reason}." if name else f"{reason}."


class View(Checked):
    """What a model is shown and asked. A saved model keeps this, because it was trained on it."""

    prompt: str = DEFAULT_PROMPT
    answer_format: str = DEFAULT_ANSWER
    fps: float = 2.0
    video_tokens: int = 8192
    max_frames: int = 768
    max_frame_tokens: int = 768
    max_new_tokens: int = 64

    def overridden_by(self, options: "ModelOptions") -> Self:
        return self.model_copy(update=options.model_dump(include=set(View.model_fields), exclude_none=True))


def _stored(text: str, name: str, **limits: Any) -> Any:
    default = View.model_fields[name].default
    shown = "TimeLens's" if isinstance(default, str) else f"{default:g}"
    return Field(None, description=f"{text} Default: the model's own, else {shown}.", **limits)


class ModelOptions(Checked):
    """Changes to a model's stored view, and how to run it."""

    prompt: Annotated[str, AfterValidator(check_prompt)] | None = _stored(
        "The text after the video, with {query} in it.", "prompt"
    )
    answer_format: Annotated[str, AfterValidator(check_answer_format)] | None = _stored(
        "How sft writes a label, with {start} and {end} in it.", "answer_format"
    )
    fps: float | None = _stored("Frames to take per second.", "fps", gt=0)
    video_tokens: int | None = _stored("Most visual tokens for a video.", "video_tokens", gt=0)
    max_frames: int | None = _stored("Most frames for a video.", "max_frames", gt=0)
    max_frame_tokens: int | None = _stored(
        "Most tokens for a frame, in models that take any frame size.", "max_frame_tokens", gt=0
    )
    max_new_tokens: int | None = _stored("Most tokens in an answer.", "max_new_tokens", gt=0)

    device: str = Field("auto", description="cpu, cuda or cuda:N. auto takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto is bfloat16 on a GPU and float32 on a CPU."
    )
    engine: Literal["auto", "plain"] = Field(
        "auto",
        description="auto shares the video among its queries where the family allows; plain never does.",
    )
    workers: int = Field(2, ge=0, description="Threads that decode videos ahead of the model.")
    feature_cache: UserPath | None = Field(None, description="A folder that keeps vision features for reuse.")
    feature_cache_gb: float = Field(20.0, gt=0, description="The size at which that cache drops its oldest.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model.")
