"""The settings of the teachers, and of the check that decides where they are trusted."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from video_opd.config.inputs import MAX_FRAME_SIZE, InputOptions, Prompt, SystemPrompt
from video_opd.config.model import ModelOptions
from video_opd.config.settings import Settings
from video_opd.config.urls import split_url
from video_opd.config.values import ModelName, is_url

CheckKind = Literal["agreement", "shift", "both", "label", "none"]


def _parse_bits(bits: Any) -> Any:
    # The command line gives "4", which pydantic does not convert for a `Literal`.
    return int(bits) if isinstance(bits, str) and bits.isdecimal() else bits


def _parse_experts(experts: Any) -> dict[str, Any]:
    """Return each route's model, from a dictionary or from text like "charades=a,didemo=b"."""
    if isinstance(experts, str):
        pairs = experts.split(",")
        experts = {}
        for pair in pairs:
            route, _, model = pair.partition("=")
            route = route.strip()
            if route in experts:
                raise ValueError(f"It names {route!r} twice, and a route can have one expert")
            experts[route] = model

    if not isinstance(experts, dict) or not all(experts.values()):
        raise ValueError("It needs the form charades=MODEL,didemo=MODEL")

    # YAML reads a route such as 2024 as a number.
    models = {}
    for route, model in experts.items():
        models[str(route).strip()] = model
    return models


class TeacherOptions(Settings, title="Teachers"):
    """Who the teachers are, what they are shown, and how they are loaded."""

    teacher: ModelName | None = Field(
        default=None,
        description="The frozen model that scores the student's answers, or a vLLM server's URL.",
    )
    experts: Annotated[dict[str, ModelName], BeforeValidator(_parse_experts)] = Field(
        default={},
        description="Teachers for some samples, as charades=MODEL,didemo=MODEL. "
        "The teacher takes the rest.",
    )
    route_by: str = Field(
        default="source", description="The field of a sample that names its expert."
    )
    teacher_prompt: Prompt | None = Field(
        default=None,
        description="The teachers' prompt. Default: a teacher's own, else the student's.",
    )
    teacher_system_prompt: SystemPrompt | None = Field(
        default=None,
        description="The teachers' system_prompt. Default: a teacher's own, else the student's.",
    )
    teacher_fps: float | None = Field(
        default=None, gt=0, description="The teachers' fps, if it is not the student's."
    )
    teacher_video_tokens: int | None = Field(
        default=None, gt=0, description="The teachers' video_tokens, if it is not the student's."
    )
    teacher_max_frames: int | None = Field(
        default=None, gt=0, description="The teachers' max_frames, if it is not the student's."
    )
    teacher_frame_size: int | None = Field(
        default=None,
        gt=0,
        le=MAX_FRAME_SIZE,
        description="The teachers' frame_size. "
        "Default: a trained teacher's own, else the student's.",
    )
    teacher_model: str | None = Field(
        default=None,
        description="The model's name, if the teacher's URL is an OpenAI-compatible chat API.",
    )
    teacher_hint: Literal["zoom", "marks"] | None = Field(
        default=None,
        description="Spend the teacher's whole token budget near each event, "
        "or mark the frames inside it.",
    )
    teacher_average: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Make the teacher a moving average of the student, "
        "which moves this share towards it in each step.",
    )
    teacher_bits: Annotated[Literal[4, 8] | None, BeforeValidator(_parse_bits)] = Field(
        default=None,
        description="Quantise the teachers' language model to 8 or 4 bits. Needs bitsandbytes.",
    )
    shard_teacher: bool = Field(
        default=False, description="Under torchrun, give each rank only a part of the teachers."
    )
    teacher_timeout: float = Field(
        default=120.0, gt=0, le=10**6, description="Seconds to wait for a served teacher's reply."
    )
    teacher_retries: int = Field(
        default=8,
        ge=0,
        description="Retries of a request, at growing intervals, before a run saves and stops.",
    )

    @property
    def names(self) -> list[str]:
        """The names of the teacher and of the experts."""
        candidates = [self.teacher, *self.experts.values()]
        return [name for name in candidates if name]

    @property
    def by_route(self) -> dict[str, str]:
        """Each expert's name by its route, and under "" that of the teacher who takes the rest."""
        if not self.teacher:
            return dict(self.experts)
        return {"": self.teacher, **self.experts}

    @property
    def urls(self) -> list[str]:
        """The names of those that are servers."""
        return [name for name in self.names if is_url(name)]

    @property
    def served(self) -> bool:
        """Whether any teacher is a server."""
        return bool(self.urls)

    @property
    def is_fixed(self) -> bool:
        """Whether the teacher is neither hinted nor averaged, and so can measure progress."""
        return not (self.teacher_hint or self.teacher_average)

    def applied_to(self, student_options: ModelOptions) -> ModelOptions:
        """Return what teachers are loaded with: the student's options, with their own on top."""
        inputs = self.input_options(student_options.inputs)
        return student_options.with_changes(**inputs.to_flat())

    def input_options(self, student_options: InputOptions) -> InputOptions:
        """Return the user's changes to a teacher's inputs, given those to the student's."""
        own_limits = {
            "fps": self.teacher_fps,
            "video_tokens": self.teacher_video_tokens,
            "max_frames": self.teacher_max_frames,
        }
        changes: dict[str, object] = {}
        for name, limit in own_limits.items():
            if limit:
                changes[name] = limit

        # A prompt is part of a model's interface, so the student's must not replace a teacher's.
        # Only an average of the student learns the student's.
        if not self.teacher_average:
            changes |= {"prompt": None, "system_prompt": None, "answer_format": None}
        if self.teacher_prompt:
            changes["prompt"] = self.teacher_prompt
        if self.teacher_system_prompt is not None:
            changes["system_prompt"] = self.teacher_system_prompt

        # A teacher that was trained at one size is poor at another, so the student's size, pooling
        # and style of timestamps must not override those that it stores.
        changes["frame_size"] = self.teacher_frame_size
        changes["pooled_tokens"] = None
        changes["subsecond_times"] = None
        if self.teacher_frame_size:
            # A frame size cannot be given together with limits on a frame's tokens.
            changes |= {"min_frame_tokens": None, "max_frame_tokens": None}
        return student_options.with_changes(**changes)

    def _validate(self) -> None:
        if not self.experts:
            self.refuse_non_default("route_by", when="without --experts")
        if self.names and not self.served:
            server_settings = ("teacher_timeout", "teacher_retries", "teacher_model")
            self.refuse_non_default(*server_settings, when="without a served teacher")

        # These change how weights are loaded, so one local teacher is enough to give them a use.
        local_settings = ("teacher_bits", "shard_teacher")
        all_are_served = self.served and self.urls == self.names
        if all_are_served:
            self.refuse_non_default(*local_settings, when="to a served teacher")
        if self.teacher_average:
            self.refuse_non_default("experts", *local_settings, when="with --teacher-average")
        if self.teacher_bits and self.shard_teacher:
            raise ValueError(
                "A quantised teacher cannot be sharded. Give --teacher-bits or --shard-teacher"
            )

        for url in self.urls:
            split_url(url)  # which raises if it is malformed


class CheckOptions(Settings, title="Teacher check"):
    """How a teacher's answers are checked before they supervise the student."""

    teacher_check: CheckKind | None = Field(
        default=None,
        description="Distil a query only if the teacher's answers agree, follow a shifted video, "
        "or both. A label decides where there is one. Default: both for mixed, else none.",
    )
    check_threshold: float = Field(
        default=0.6, ge=0, le=1, description="The IoU at which the teacher passes with no label."
    )
