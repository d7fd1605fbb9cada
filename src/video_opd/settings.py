"""The settings that commands share, and reading them from a file."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from video_opd.errors import UserError
from video_opd.files import check_version
from video_opd.grounding.prompts import DEFAULT_ANSWER, DEFAULT_PROMPT, check_answer_format, check_prompt

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Prompt = Annotated[str, AfterValidator(check_prompt)]
AnswerFormat = Annotated[str, AfterValidator(check_answer_format)]
ModelName = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]

_THINKING_TOKENS = 1024
_PLAIN_URL = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d{1,5})?(/[\w./~-]*)?", re.ASCII
)  # it is stored, so no secrets


class Checked(BaseModel):
    """Settings whose mistakes come as one readable line."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(" ".join(map(self._explain, error.errors()))) from None

    def changed(self, names: str) -> list[str]:
        """Those of these settings that differ from their defaults."""
        return [name for name in names.split() if getattr(self, name) != type(self).model_fields[name].default]

    def refuse_changes(self, names: str, when: str) -> None:
        if changed := self.changed(names):
            raise ValueError(f"The setting {changed[0]!r} does nothing {when}. Leave it out")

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

    def overridden_by(self, options: "ModelOptions") -> Self:
        room = {"max_new_tokens": _THINKING_TOKENS} if options.thinking and not self.thinking else {}
        return self.model_copy(update=room | options.model_dump(include=set(View.model_fields), exclude_none=True))


def _stored(text: str, name: str, **limits: Any) -> Any:
    default = View.model_fields[name].default
    shown = "TimeLens's" if isinstance(default, str) else f"{default:g}"
    return Field(None, description=f"{text} Default: the model's own, else {shown}.", **limits)


class ModelOptions(Checked):
    """Changes to a model's stored view, and how to run it."""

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
    workers: int = Field(2, ge=0, description="Threads that decode videos ahead of the model.")
    feature_cache: UserPath | None = Field(None, description="A folder that keeps vision features for reuse.")
    feature_cache_gb: float = Field(20.0, gt=0, description="The size at which that cache drops its oldest.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model.")


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _routes(value: Any) -> Any:
    """On the command line, experts are written as value=model,value=model."""
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.split(","))
    if not isinstance(value, dict) or not all(value.values()):
        raise ValueError("It needs the form charades=MODEL,didemo=MODEL")
    return {str(route).strip(): name for route, name in value.items()}


class PairOptions(ModelOptions):
    """A student, its teachers and their data."""

    student: ModelName = Field(description="The model to train: a hub name or a folder.")
    teacher: ModelName | None = Field(
        None, description="The frozen model that scores its answers, or a vLLM server's URL."
    )
    data: UserPath = Field(description="The training samples.")
    videos: UserPath | None = Field(None, description="The videos' folder. Default: beside the data.")
    experts: Annotated[dict[str, ModelName], BeforeValidator(_routes)] = Field(
        {}, description="Teachers for some samples, as charades=MODEL,didemo=MODEL. The teacher takes the rest."
    )
    route_by: str = Field("source", description="The field of a sample that names its expert.")
    teacher_fps: float | None = Field(None, gt=0, description="The teachers' fps, if it is not the student's.")
    teacher_video_tokens: int | None = Field(None, gt=0, description="The same for video_tokens.")
    teacher_max_frames: int | None = Field(None, gt=0, description="The same for max_frames.")
    teacher_bits: Annotated[Literal[4, 8] | None, BeforeValidator(_whole)] = Field(
        None, description="Quantise the teachers' language model to 8 or 4 bits. Needs bitsandbytes."
    )
    shard_teacher: bool = Field(False, description="Under torchrun, give each rank only a part of the teachers.")
    teacher_timeout: float = Field(120.0, gt=0, description="Seconds to wait for a served teacher's reply.")
    teacher_retries: int = Field(
        8, ge=0, description="Further tries, at growing intervals, before a run saves and stops."
    )
    temperature: float = Field(0.9, gt=0, description="For sampling, and for both models in opd's loss.")
    seed: int = Field(0, ge=0, lt=2**63, description="For selection, the data's order, rollouts and LoRA's start.")

    @property
    def teacher_names(self) -> list[str]:
        return [name for name in (self.teacher, *self.experts.values()) if name]

    @property
    def served(self) -> bool:
        return any(map(is_url, self.teacher_names))

    def for_teachers(self) -> Self:
        own = {name: getattr(self, f"teacher_{name}") for name in ("fps", "video_tokens", "max_frames")}
        return self.model_copy(update={name: value for name, value in own.items() if value})

    @model_validator(mode="after")
    def _teachers_fit(self) -> Self:
        if not self.experts:
            self.refuse_changes("route_by", "without --experts")
        if self.teacher_names and not self.served:
            self.refuse_changes("teacher_timeout teacher_retries", "without a served teacher")
        if self.served and all(map(is_url, self.teacher_names)):
            self.refuse_changes("teacher_bits shard_teacher", "to a served teacher")
        if self.teacher_bits and self.shard_teacher:
            raise ValueError("A quantised teacher cannot be sharded. Give --teacher-bits or --shard-teacher")
        if is_url(self.student):
            raise ValueError("Only a teacher can be served. Give --student a hub name or a folder")
        if any(is_url(name) and not _PLAIN_URL.fullmatch(name) for name in self.teacher_names):
            raise ValueError("A teacher's URL is like http://host:8000. Put a key in the variable VLLM_API_KEY")
        return self


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, such as a recipe or a run's config.yaml."""
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one setting a line, such as 'steps: 100'.")
    values = {str(name).replace("-", "_"): value for name, value in values.items()}
    check_version(values, path)
    values.pop("resolved", None)  # a run's record of what its defaults came to
    return values
