"""The configuration of `select`."""

from pydantic import Field

from video_opd.config.data import JobOptions, LabelOptions, RowOptions
from video_opd.config.inputs import InputOptions
from video_opd.config.model import ModelOptions, ServedOptions
from video_opd.config.selection import SelectionOptions
from video_opd.config.settings import CommandConfig
from video_opd.config.teachers import CheckKind, CheckOptions, TeacherOptions
from video_opd.config.training import SamplingOptions
from video_opd.config.values import UserPath, is_url


class SelectJobOptions(JobOptions):
    """What `select` chooses from, and where its choice goes."""

    out: UserPath = Field(description="The JSON Lines file to write.")
    count: int = Field(default=2500, gt=0, description="The number of samples to choose.")


class SelectConfig(CommandConfig):
    """Every setting of `select`."""

    job: SelectJobOptions
    rows: RowOptions
    labels: LabelOptions
    selection: SelectionOptions
    check: CheckOptions
    teachers: TeacherOptions
    sampling: SamplingOptions
    model: ModelOptions
    served: ServedOptions

    @property
    def check_kind(self) -> CheckKind:
        """The teacher check, which by default is none."""
        return self.check.teacher_check or "none"

    @property
    def asks_a_model(self) -> bool:
        """Whether any model must answer, which none does for an unchecked random choice."""
        return bool(self.selection.measures) or self.check_kind != "none"

    def unused_settings(self) -> list[str]:
        """Return the settings that were given and that this selection has no use for."""
        measures = self.selection.measures

        # Selection writes no label as an answer, and has no video described.
        unused = {"answer_format", "describe_prompt"}
        if "teacher_iou" not in measures:
            unused.add("teacher_predictions")
        if not measures:
            unused.add("temperature")

        if not self.asks_a_model:
            unused |= {*TeacherOptions.model_fields, "score_cache", "feature_cache"}
            # These two still decide how long videos are cut into samples.
            unused |= InputOptions.model_fields.keys() - {"window", "sets"}

        # A set has no stable order, and the warning lists them as they are declared.
        in_order = [name for name in self.flat_fields() if name in unused]
        return self.non_default(*in_order) + self.model.unused_settings()

    def _validate(self) -> None:
        """Raise a `ValueError` if the settings do not fit together."""
        checks_teacher = self.check_kind != "none"
        self.selection.validate_switches(checks_teacher=checks_teacher)
        self.selection.validate_teachers(self.teachers, self.sampling.temperature)
        if is_url(self.job.student) and "kl" in self.selection.measures:
            raise ValueError(
                "--disagreement kl needs the whole vocabulary, which a served student does not send"
            )

        # Hints and averaging shape a teacher during training, which `select` does not do.
        self.teachers.refuse_non_default("teacher_hint", "teacher_average", when="in select")
        if not checks_teacher:
            self.check.refuse_non_default("check_threshold", when="without --teacher-check")
        elif not self.teachers.names:
            raise ValueError("--teacher-check needs a teacher: give --teacher")
