"""The configuration of `select`."""

from pydantic import Field

from video_opd.config.groups import (
    CheckOptions,
    LabelOptions,
    RowOptions,
    SamplingOptions,
    SelectionOptions,
    StudentOptions,
    TeacherOptions,
    is_url,
)
from video_opd.config.model import InputOptions, ModelOptions, ServedOptions
from video_opd.config.settings import Part, Settings, UserPath, composed


@composed
class SelectConfig(Settings):
    out: UserPath = Field(description="The JSON Lines file to write.")
    count: int = Field(2500, gt=0, description="Samples to choose.")

    basics = Part(StudentOptions)
    rows = Part(RowOptions)
    labels = Part(LabelOptions)
    selection = Part(SelectionOptions)
    check = Part(CheckOptions)
    teachers = Part(TeacherOptions)
    sampling = Part(SamplingOptions)
    model = Part(ModelOptions)
    served = Part(ServedOptions)

    @property
    def check_kind(self) -> str:
        return self.check.teacher_check or "none"

    def unused_settings(self) -> list[str]:
        """Those that were given and that this selection has no use for."""
        measures, checks = self.selection.measures, self.check_kind != "none"
        idle = ["answer_format", "describe_prompt"]
        idle += [] if "teacher_iou" in measures else ["teacher_predictions"]
        idle += [] if measures else ["temperature"]
        if not (measures or checks):  # no model is asked anything
            idle += [
                *TeacherOptions.model_fields,
                *(n for n in InputOptions.model_fields if n not in ("window", "sets")),
                "score_cache",
                "feature_cache",
            ]
        return self.changed(" ".join(dict.fromkeys(idle))) + self.model.unused_settings()

    def _check_fit(self) -> None:
        self.selection.check_switches(self.check_kind != "none")
        self.selection.check_teachers(self.teachers, self.sampling.temperature)
        if is_url(self.basics.student) and "kl" in self.selection.measures:
            raise ValueError(
                "--disagreement kl needs the whole vocabulary, which a served student does not send"
            )
        self.refuse_changes("teacher_hint teacher_average", "in select")
        if self.check_kind == "none":
            self.refuse_changes("check_threshold", "without --teacher-check")
        elif not self.teachers.names:
            raise ValueError("--teacher-check needs a teacher: give --teacher")
