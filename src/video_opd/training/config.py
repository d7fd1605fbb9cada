"""The configuration of a training run, from Python, a YAML file or the command line."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from video_opd.config.data import JobOptions, LabelOptions, RowOptions
from video_opd.config.model import ModelOptions
from video_opd.config.plugins import Function, is_plugin, load_plugin
from video_opd.config.selection import RoundOptions, SelectionOptions
from video_opd.config.settings import CommandConfig, flat_model
from video_opd.config.teachers import CheckKind, CheckOptions, TeacherOptions
from video_opd.config.training import (
    BatchOptions,
    MemoryOptions,
    ObjectiveOptions,
    OptimizerOptions,
    OutputOptions,
    SamplingOptions,
    ValidationOptions,
)
from video_opd.config.values import UserPath, is_url
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.data.readers import ReaderOptions
from video_opd.inference.checks import CHECKS
from video_opd.objectives.method import Method
from video_opd.objectives.presets import PRESETS, MethodContext, build_method, settings_of
from video_opd.utils.errors import UserError

_GENERATED_LABELS = "labels.jsonl"
# Without --select, giving one of these is a mistake.
_SELECTION_ONLY_SETTINGS = (
    "trpv",
    "teacher_predictions",
    "dbtp",
    "disagreement",
    "sampler",
    "rounds",
    "other_queries",
)


class TrainJobOptions(JobOptions):
    """What a run trains, how, and where it goes."""

    out: UserPath = Field(
        description="A folder for the run. After a stop, the same command resumes in it."
    )
    method: Literal[*PRESETS] = Field(  # type: ignore[valid-type]
        default="opd",
        description="mixed trains on labels where there are any, and on a checked teacher "
        "elsewhere. opd only distils.",
    )

    @property
    def generated_labels(self) -> Path | None:
        """The file that the teacher writes the data to, if the run was given only videos."""
        path = self.out / _GENERATED_LABELS
        return path if self.videos and self.data == path else None


class RunConfig(CommandConfig):
    """Every setting of `train`, in groups."""

    job: TrainJobOptions
    rows: RowOptions
    labels: LabelOptions
    batches: BatchOptions
    optimizer: OptimizerOptions
    memory: MemoryOptions
    validation: ValidationOptions
    objective: ObjectiveOptions
    sampling: SamplingOptions
    teachers: TeacherOptions
    check: CheckOptions
    curriculum: RoundOptions
    selection: SelectionOptions
    model: ModelOptions
    output: OutputOptions

    @classmethod
    def from_flat(cls, **settings: Any) -> Self:
        """Sort flat settings into groups. With videos and no data, the teacher is to label them."""
        has_only_videos = settings.get("data") is None and settings.get("videos")
        # A missing or mistyped `out` is left for the validation to report.
        if has_only_videos and isinstance(settings.get("out"), str | Path):
            settings["data"] = Path(settings["out"], _GENERATED_LABELS)
            teacher = settings.get("teacher")
            if not teacher or is_url(str(teacher)):
                raise UserError(
                    "Without --data, a --teacher that is a hub name or a folder labels the videos. "
                    "Give one."
                )
        return super().from_flat(**settings)

    @property
    def resolved_method(self) -> Method:
        """The objectives that --method names, as the other settings shape them."""
        return build_method(self.job.method, self.objective, self.method_context)

    @property
    def method_context(self) -> MethodContext:
        """What shapes the method, other than the objective settings."""
        return MethodContext(
            temperature=self.sampling.temperature,
            has_teacher=bool(self.teachers.names),
            teacher_is_served=self.teachers.served,
            teacher_is_chat=bool(self.teachers.teacher_model),
            checks_consistency=self.check.teacher_check not in ("none", "label"),
            coupling=self.selection.coupling,
        )

    @property
    def check_kind(self) -> CheckKind:
        """The teacher check that was asked for, or else the method's default."""
        if self.check.teacher_check:
            return self.check.teacher_check
        return "both" if self.resolved_method.has_checked_teacher else "none"

    @property
    def check_config(self) -> CheckConfig:
        """What it takes to pass the teacher check."""
        return CheckConfig(
            kind=self.check_kind,
            threshold=self.check.check_threshold,
            label_threshold=self.selection.teacher_threshold,
            experts=self.teachers.experts,
            teaches_spans=self.resolved_method.needs_teacher_spans,
        )

    @property
    def vets_teacher(self) -> bool:
        """Whether labels may overrule the teacher. An averaged one only follows the student."""
        return self.resolved_method.has_checked_teacher and not self.teachers.teacher_average

    @property
    def checks_teacher(self) -> bool:
        """Whether the teacher answers before training: for a check, for spans, or for a hint."""
        needs_spans = self.resolved_method.needs_teacher_spans or bool(self.teachers.teacher_hint)
        return self.check_kind != "none" or needs_spans or self.vets_teacher

    @property
    def drops_unlabelled(self) -> bool:
        """Whether the run can use labelled samples only."""
        method = self.resolved_method
        return self.selection.coupling or (method.needs_labels and not method.mixes)

    @property
    def pairs_tokenizers(self) -> bool:
        """Whether a teacher scores the student's tokens, and so must have the same tokenizer."""
        selects_by_kl = bool(self.curriculum.select) and "kl" in self.selection.measures
        return self.resolved_method.needs_teacher_scores or selects_by_kl

    @property
    def reader_options(self) -> ReaderOptions:
        """How the run's annotation files are read."""
        return ReaderOptions(self.rows.columns, self.teachers.route_by)

    def load_plugins(self) -> dict[str, Function]:
        """Import the user's own functions that this run uses, and return them by their flags."""
        choices = {
            "--reward": self.objective.reward,
            "--teacher-loss": self.objective.teacher_loss,
            "--sampler": self.selection.sampler,
        }
        plugins = {}
        for flag, choice in choices.items():
            if choice and is_plugin(choice):
                plugins[flag] = load_plugin(choice, flag)
        return plugins

    def unused_settings(self) -> list[str]:
        """Return the settings that were given and do nothing, as when only --method was changed."""
        is_used = self._use_of_teacher_settings() | self._use_of_objective_settings()
        is_used["epochs"] = not self.batches.steps
        is_used["describe_prompt"] = False  # it is for labelling, which ends before the run begins
        is_used["feature_cache_gb"] = bool(self.model.runtime.feature_cache)

        unused = []
        for name, used in is_used.items():
            if not used:
                unused.append(name)
        return self.non_default(*unused)

    def without_unused_settings(self) -> Self:
        """Return the configuration with the settings that do nothing back at their defaults."""
        return self.without(self.unused_settings())

    @property
    def _scores_samples(self) -> bool:
        """Whether the run selects by what models answer, and not at random."""
        return bool(self.curriculum.select and self.selection.measures)

    def _use_of_teacher_settings(self) -> dict[str, bool]:
        """Return, for each setting of the teachers and their check, whether this run uses it."""
        method = self.resolved_method
        asks_teacher = method.needs_teacher or self._scores_samples

        is_used = dict.fromkeys([*TeacherOptions.model_fields, "teacher_check"], asks_teacher)
        # A hint or an average serves only a teacher that scores the student's tokens.
        is_used["teacher_hint"] = method.needs_teacher_scores
        is_used["teacher_average"] = method.needs_teacher_scores
        is_used["check_threshold"] = asks_teacher and bool(CHECKS[self.check_kind])
        is_used["teacher_predictions"] = "teacher_iou" in self.selection.measures

        if self.check.teacher_check and not (method.needs_teacher or self.curriculum.select):
            is_used |= {"teacher_threshold": False, "score_cache": False}  # they go with the check
        return is_used

    def _use_of_objective_settings(self) -> dict[str, bool]:
        """Return, for each setting that shapes the loss, whether this run uses it."""
        method = self.resolved_method
        preset_settings = settings_of(self.job.method)
        is_reverse_kl = self.objective.teacher_loss in (None, "reverse-kl")
        # Self-teaching puts the student through the teacher's consistency check, unless the run
        # selects.
        checks_student = bool(CHECKS[self.check_kind]) and not self.curriculum.select

        # A setting is used if the method's preset takes it, and no other makes it pointless.
        is_used = {}
        for name in ObjectiveOptions.model_fields:
            is_used[name] = name in preset_settings
        is_used["rollouts"] = method.is_on_policy
        is_used["estimator"] &= method.needs_teacher_scores and is_reverse_kl
        is_used["teacher_loss"] &= method.needs_teacher
        is_used["teacher_weight"] &= bool(self.teachers.names)
        is_used["self_teaching"] &= method.needs_teacher and checks_student
        is_used["label_share"] = method.mixes
        # Selection uses these two as well, whatever the method is.
        is_used["temperature"] = method.is_on_policy or self._scores_samples
        is_used["coupling"] = "coupling" in preset_settings or self._scores_samples
        return is_used

    def _validate(self) -> None:
        method = self.resolved_method
        self._validate_teacher(method)
        self._validate_selection()
        self._validate_hint_and_average()

        name = self.job.method
        if is_url(self.job.student):
            raise ValueError(
                "A served model cannot be trained. Give --student a hub name or a folder"
            )
        # An objective whose own default is several rollouts, as grpo's is, cannot do with one.
        compares_answers = any(objective.rollouts > 1 for objective in method.objectives)
        if compares_answers and method.rollouts < 2:
            raise ValueError(
                f"{name} compares a query's answers with each other: give --rollouts 2 or more"
            )
        if self.validation.val_metric == "kl" and not method.needs_teacher_scores:
            raise ValueError(f"{name} cannot validate by kl. Use --val-metric miou")

        needs_other_path = self.memory.shard_student or self.model.runtime.engine == "plain"
        if self.optimizer.align_features and needs_other_path:
            raise ValueError("--align-features cannot go with --shard-student or --engine plain")

        earlier_run = self.output.continue_from
        if earlier_run and earlier_run.resolve() == self.job.out.resolve():
            raise ValueError(
                "--continue-from is for a new --out. "
                "In its own folder, a run resumes with more --steps"
            )

    def _validate_teacher(self, method: Method) -> None:
        name = self.job.method
        teachers = self.teachers
        # An unset shell variable gives "", which would silently train with no teacher.
        if teachers.teacher == "" and "has_teacher" in settings_of(name):
            raise ValueError(
                "--teacher is empty. Give a model, or leave it out to learn from the labels alone"
            )
        if method.needs_teacher and not teachers.names:
            raise ValueError(
                f"{name} needs a teacher: give --teacher, or learn the labels with --method sft"
            )
        if method.needs_teacher_scores and teachers.teacher_model:
            raise ValueError(
                "A chat API scores no tokens, so only its spans can teach. Use --method mixed"
            )
        if method.needs_teacher_vocabulary and teachers.served:
            remedy = "Leave --teacher-loss out" if self.objective.teacher_loss else "Use op-rkd"
            raise ValueError(
                f"{name} needs the whole vocabulary, which a served teacher does not send. {remedy}"
            )

    def _validate_selection(self) -> None:
        steps = self.batches.steps
        rounds = self.curriculum.rounds
        if steps and steps < rounds:
            raise ValueError(f"{steps} steps cannot be shared among {rounds} rounds. Raise --steps")

        if self.curriculum.select:
            self.selection.validate_teachers(self.teachers, self.sampling.temperature)
        else:
            self.refuse_non_default(*_SELECTION_ONLY_SETTINGS, when="without --select")
        self.selection.validate_switches(checks_teacher=self.check_kind != "none")

        # Selection and the teacher check share these two settings.
        if not (self.curriculum.select or self.checks_teacher):
            self.selection.refuse_non_default(
                "teacher_threshold", "score_cache", when="without --select or --teacher-check"
            )

    def _validate_hint_and_average(self) -> None:
        teachers = self.teachers
        # The zoom is cut from the file at the event's own time, and knows nothing of a shift.
        if teachers.teacher_hint == "zoom" and self.batches.random_windows:
            raise ValueError(
                "A zoom cannot follow --random-windows. "
                "Leave them out, or give --teacher-hint marks"
            )
        if self.validation.val_metric == "kl" and not teachers.is_fixed:
            raise ValueError(
                "The kl to a hinted or averaged teacher says nothing of progress. "
                "Use --val-metric miou"
            )

        if not teachers.teacher_average:
            return

        # The average pairs the two models' weights one to one, so they need the same layout.
        is_own_teacher = teachers.teacher == self.job.student
        if not is_own_teacher or self.curriculum.rounds > 1 or self.memory.shard_student:
            raise ValueError(
                "--teacher-average needs the --student as --teacher, one round, "
                "and no --shard-student"
            )


class TrainConfig(flat_model(RunConfig)):  # type: ignore[misc]
    """Every setting of `train`, flat, as programs use them: `TrainConfig(steps=9).steps`."""

    def __init__(self, /, **settings: Any) -> None:
        # The checks across settings are `RunConfig`'s, so the settings go through one first.
        super().__init__(**RunConfig.from_flat(**settings).to_flat())
