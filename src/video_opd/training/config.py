"""The one configuration of a training run, from Python, a YAML file or the command line."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from video_opd.config import groups
from video_opd.config.model import InputOptions, ModelOptions, RuntimeOptions
from video_opd.config.settings import Part, Settings, UserPath, composed
from video_opd.curriculum.verdicts import Rule
from video_opd.data.readers import ReaderOptions
from video_opd.objectives.method import Method
from video_opd.objectives.presets import PRESETS, preset, settings_of

_METHODS = "mixed learns from labels where there are any, and from a checked teacher elsewhere. opd only distils."
_OWN_LABELS = "labels.jsonl"
_SELECTION = "trpv teacher_predictions dbtp disagreement sampler rounds other_queries"
# How a run is carried out, which may change when it goes on.
_CIRCUMSTANCES = """out videos columns device engine compile workers feature_cache feature_cache_gb score_cache
trust_remote_code videos_at_once shard_student shard_teacher teacher_timeout teacher_retries
activation_checkpointing save_every keep_checkpoints tensorboard wandb"""

if TYPE_CHECKING:  # a type checker cannot follow `composed`

    class _Learning(
        groups.BatchOptions, groups.OptimizerOptions, groups.MemoryOptions, groups.ObjectiveOptions
    ): ...

    class _Choosing(
        groups.TeacherOptions, groups.CheckOptions, groups.SelectionOptions, groups.RoundOptions
    ): ...

    class _Running(
        InputOptions, RuntimeOptions, groups.ValidationOptions, groups.OutputOptions
    ): ...

    class _Data(groups.StudentOptions, groups.RowOptions, groups.LabelOptions): ...

    class _Flat(_Data, groups.SamplingOptions, _Learning, _Choosing, _Running): ...
else:
    _Flat = Settings


@composed
class TrainConfig(_Flat):
    """Every setting of `train`. The command line has a flag for each."""

    out: UserPath = Field(
        description="A folder for the run. After a stop, the same command goes on in it."
    )
    method: Literal[*PRESETS] = Field("opd", description=_METHODS)  # type: ignore[valid-type]

    basics = Part(groups.StudentOptions)
    rows = Part(groups.RowOptions)
    labels = Part(groups.LabelOptions)
    batches = Part(groups.BatchOptions)
    optimizer = Part(groups.OptimizerOptions)
    memory = Part(groups.MemoryOptions)
    validation = Part(groups.ValidationOptions)
    objective = Part(groups.ObjectiveOptions)
    sampling = Part(groups.SamplingOptions)
    teachers = Part(groups.TeacherOptions)
    check = Part(groups.CheckOptions)
    curriculum = Part(groups.RoundOptions)
    selection = Part(groups.SelectionOptions)
    model = Part(ModelOptions)
    output = Part(groups.OutputOptions)

    @model_validator(mode="before")
    @classmethod
    def _data_of_bare_videos(cls, given: dict[str, Any]) -> dict[str, Any]:
        if (
            given.get("data") is not None
            or not given.get("videos")
            or not isinstance(given.get("out"), str | Path)
        ):
            return given
        if not given.get("teacher") or groups.is_url(str(given["teacher"])):
            raise ValueError(
                "Without --data, a --teacher that is a hub name or a folder labels the videos. Give one"
            )
        return given | {"data": Path(given["out"], _OWN_LABELS)}

    @property
    def labels_itself(self) -> bool:
        """Whether it was given bare videos, for which the teacher writes the data."""
        return bool(self.videos) and self.data == self.out / _OWN_LABELS

    @property
    def learning(self) -> Method:
        """The objectives that `method` names, as these settings shape them."""
        return preset(self.method, dict(self), self.teachers.served)

    @property
    def check_kind(self) -> str:
        return self.teacher_check or (
            "both" if any(each.checked for each in self.learning.objectives) else "none"
        )

    @property
    def vets_teacher(self) -> bool:
        """Return whether labels may overrule the teacher. An averaged teacher follows the student, and needs none."""
        return (
            any(objective.checked for objective in self.learning.objectives)
            and not self.teacher_average
        )

    @property
    def rule(self) -> Rule:
        return Rule(self.check_kind, self.check_threshold, self.teacher_threshold, self.experts)

    @property
    def checks_teacher(self) -> bool:
        """Even with no check, an objective or a hint may need the teacher's own answers."""
        needs_answers = (
            self.learning.needs("teacher answers") or bool(self.teacher_hint) or self.vets_teacher
        )
        return self.check_kind != "none" or needs_answers

    # Short ways to what the parts know.
    on_policy = property(lambda self: self.learning.needs("student answers"))
    distils = property(lambda self: self.learning.needs("teacher"))
    answers_per_query = property(lambda self: self.learning.rollouts)
    measures = property(lambda self: self.selection.measures)
    teacher_names = property(lambda self: self.teachers.names)
    served = property(lambda self: self.teachers.served)

    def for_teachers(self) -> Self:
        return self.teachers.applied_to(self)

    def checkpoints_activations(self, device_type: str) -> bool:
        asked = self.memory.activation_checkpointing
        return device_type == "cuda" if asked is None else asked

    def defining(self) -> dict[str, Any]:
        """The settings that make two runs the same run. Files count by what they hold, and a server may move."""
        settings = self.model_dump(
            mode="json", exclude={*_CIRCUMSTANCES.split(), "student", "data", "experts"}
        )
        teachers = {"": self.teacher, **self.experts}
        served = {route: groups.is_url(name) for route, name in teachers.items() if name}
        files = {name: bool(getattr(self, name)) or None for name in ("val_data", "continue_from")}
        return settings | files | {"teacher": served}

    def reading(self) -> ReaderOptions:
        return ReaderOptions(self.columns, self.route_by)

    def unused_settings(self) -> list[str]:
        """Those that were given and that this run has no use for, as when only --method was changed."""
        method, selects = self.learning, bool(self.select and self.selection.measures)
        named, samples = settings_of(self.method), method.needs("student answers")
        distils, scores = method.needs("teacher"), method.needs("teacher's scores")
        used = dict.fromkeys(
            [*groups.TeacherOptions.model_fields, "teacher_check"], distils or selects
        )
        used |= {name: name in named for name in groups.ObjectiveOptions.model_fields}
        used |= {"rollouts": samples, "epochs": not self.steps, "label_share": method.mixes}
        used |= {"temperature": samples or selects, "coupling": "coupling" in named or selects}
        used |= dict.fromkeys(["teacher_hint", "teacher_average"], scores)
        used["check_threshold"] = used["teacher_check"] and self.check_kind not in ("none", "label")
        used["estimator"] &= scores and self.teacher_loss in (None, "reverse-kl")
        used["teacher_loss"] &= distils
        used["describe_prompt"] = False  # only for labelling, which is over when the run begins
        used["teacher_predictions"] = "teacher_iou" in self.selection.measures
        used["feature_cache_gb"] = bool(self.feature_cache)
        used["teacher_weight"] &= bool(self.teacher_names)
        used["self_teaching"] &= (
            distils and self.check_kind not in ("none", "label") and not self.select
        )
        if self.teacher_check and not (distils or self.select):  # they go with the check
            used |= {"teacher_threshold": False, "score_cache": False}
        return self.changed(" ".join(name for name, is_used in used.items() if not is_used))

    def without_unused_settings(self) -> "TrainConfig":
        return TrainConfig(**self.model_dump(exclude=set(self.unused_settings())))

    def _check_fit(self) -> None:
        method, teachers, steps, rounds = (
            self.learning,
            self.teachers,
            self.batches.steps,
            self.curriculum.rounds,
        )
        if self.teacher == "" and "has_teacher" in settings_of(self.method):
            raise ValueError(
                "--teacher is empty. Give a model, or leave it out to learn from the labels alone"
            )
        if method.needs("teacher") and not teachers.names:
            raise ValueError(
                f"{self.method} needs a teacher: give --teacher, or learn the labels with --method sft"
            )
        if method.needs("teacher's vocabulary") and teachers.served and not self.teacher_model:
            remedy = "Leave --teacher-loss out" if self.teacher_loss else "Use op-rkd"
            raise ValueError(
                f"{self.method} needs the whole vocabulary, which a served teacher does not send. {remedy}"
            )
        if groups.is_url(self.student):
            raise ValueError(
                "A served model cannot be trained. Give --student a hub name or a folder"
            )
        if method.rollouts < 2 and any(objective.rollouts > 1 for objective in method.objectives):
            raise ValueError(
                f"{self.method} compares a query's answers with each other: give --rollouts 2 or more"
            )
        if steps and steps < rounds:
            raise ValueError(f"{steps} steps cannot be shared among {rounds} rounds. Raise --steps")
        if self.curriculum.select:
            self.selection.check_teachers(teachers, self.temperature)
        else:
            self.refuse_changes(_SELECTION, "without --select")
        self.selection.check_switches(self.check_kind != "none")
        if self.teacher_hint == "zoom" and self.random_windows:
            raise ValueError(
                "A zoom cannot follow --random-windows. Leave them out, or give --teacher-hint marks"
            )
        if self.val_metric == "kl" and (self.teacher_hint or self.teacher_average):
            raise ValueError(
                "The kl to a hinted or averaged teacher says nothing of progress. Use --val-metric miou"
            )
        if not (self.select or self.checks_teacher):
            self.refuse_changes(
                "teacher_threshold score_cache", "without --select or --teacher-check"
            )
        if self.teacher_model and method.needs("teacher's scores"):
            raise ValueError(
                "A chat API scores no tokens, so only its spans can teach. Use --method mixed"
            )
        if self.teacher_average and (
            self.teacher != self.student or self.rounds > 1 or self.shard_student
        ):
            raise ValueError(
                "--teacher-average needs the --student as --teacher, one round, and no --shard-student"
            )
        if not self.memory.lora_rank:
            self.refuse_changes("lora_alpha", "without --lora-rank")
        if self.continue_from and self.continue_from.resolve() == self.out.resolve():
            raise ValueError(
                "--continue-from is for a new --out. In its own folder, a run goes on with more --steps"
            )
        if self.validation.val_metric == "kl" and not method.needs("teacher's scores"):
            raise ValueError(f"{self.method} cannot validate by kl. Use --val-metric miou")
