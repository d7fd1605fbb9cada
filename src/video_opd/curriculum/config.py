"""The settings of selection, which `select` and `train` share."""

from typing import Literal, Self

from pydantic import Field, model_validator

from video_opd.settings import PairOptions, UserPath


class CurriculumOptions(PairOptions):
    trpv: bool = Field(True, description="Keep only samples that the teacher gets right. Default: on.")
    teacher_predictions: int = Field(4, gt=0, description="Spans that the teacher samples; its IoU is their mean.")
    teacher_threshold: float = Field(0.5, ge=0, le=1, description="The IoU at which the teacher counts as right.")
    dbtp: bool = Field(True, description="Choose by disagreement with the teacher, not at random. Default: on.")
    disagreement: Literal["iou", "kl"] = Field(
        "iou", description="The teacher's IoU minus the student's, or the reverse KL over the student's answer."
    )
    sampler: Literal["top-k", "dsus", "bbds", "gwds"] = Field(
        "top-k", description="The largest disagreements, or evenly along their order, by buckets, or around 0.9."
    )
    coupling: bool = Field(
        False, description="Choose 90% that the student fails and 10% that it solves, and skip good rollouts."
    )
    score_cache: UserPath | None = Field(
        None, description="Where scores are kept for reuse. Default: video-opd-scores, beside --out."
    )

    @property
    def measures(self) -> set[str]:
        """What selection must find out about a sample."""
        by_iou = self.coupling or (self.dbtp and self.disagreement == "iou")
        needed = {"teacher_iou": self.trpv or by_iou, "student_iou": by_iou, "kl": self.dbtp and not by_iou}
        return {measure for measure, is_needed in needed.items() if is_needed}

    @model_validator(mode="after")
    def _selection_fits_together(self) -> Self:
        if self.coupling:
            self.refuse_changes("trpv teacher_threshold dbtp disagreement sampler", "with --coupling")
        if not self.dbtp:
            self.refuse_changes("disagreement sampler", "with --no-dbtp")
        if not self.trpv:
            self.refuse_changes("teacher_threshold", "with --no-trpv")
        return self

    def _require_teacher(self) -> None:
        if self.measures and not self.teacher_names:
            raise ValueError("Selection needs a teacher: give --teacher, or --no-trpv --no-dbtp to choose at random")
        if self.served and "kl" in self.measures:
            raise ValueError("--disagreement kl needs the whole vocabulary, which a served teacher does not send")


class SelectConfig(CurriculumOptions):
    out: UserPath = Field(description="The JSON Lines file to write.")
    count: int = Field(2500, gt=0, description="Samples to choose.")

    @model_validator(mode="after")
    def _has_teacher(self) -> Self:
        self._require_teacher()
        return self
