"""The settings of TVDF, the curriculum that selects the samples to train on."""

from typing import Annotated, Literal

from pydantic import Field

from video_opd.config.plugins import Choice, built_in_or_plugin
from video_opd.config.settings import Settings
from video_opd.config.teachers import TeacherOptions
from video_opd.config.values import UserPath

Measure = Literal["teacher_iou", "student_iou", "kl"]

_SAMPLERS = ("top-k", "dsus", "bbds", "gwds")
# The OpenAI API, which vLLM follows, takes no higher one.
_MAX_SERVER_TEMPERATURE = 2


class SelectionOptions(Settings, title="Selection"):
    """How samples are scored, and chosen by their scores."""

    # TVDF has two parts, which keep the paper's names: TRPV drops the samples on which the teacher
    # is unreliable, and DBTP ranks the rest by how much the student disagrees with it.
    trpv: bool = Field(
        default=True, description="Keep only samples that the teacher gets right. Default: on."
    )
    teacher_predictions: int = Field(
        default=4,
        gt=0,
        le=10**4,
        description="Answers that the teacher samples. Its IoU is their mean.",
    )
    teacher_threshold: float = Field(
        default=0.5, ge=0, le=1, description="The IoU at which the teacher counts as right."
    )
    dbtp: bool = Field(
        default=True,
        description="Choose by disagreement with the teacher, not at random. Default: on.",
    )
    disagreement: Literal["iou", "kl"] = Field(
        default="iou",
        description="The teacher's IoU minus the student's, "
        "or the reverse KL over the student's answer.",
    )
    sampler: Annotated[Choice, built_in_or_plugin(_SAMPLERS)] = Field(
        default="top-k",
        description="top-k takes the largest disagreements, dsus takes evenly along their order, "
        "bbds by buckets, and gwds around 0.9. Or give your own, as package.module:function.",
    )
    coupling: bool = Field(
        default=False,
        description="Choose 90% that the student fails and 10% that it solves, "
        "and skip rollouts that are good already.",
    )
    score_cache: UserPath | None = Field(
        default=None,
        description="Where scores are kept for reuse. Default: video-opd-scores, beside --out.",
    )

    @property
    def measures(self) -> set[Measure]:
        """What selection must find out about a sample."""
        measures: set[Measure] = set()
        if self.trpv:
            measures.add("teacher_iou")
        if self.coupling or (self.dbtp and self.disagreement == "iou"):
            measures.update(("teacher_iou", "student_iou"))
        elif self.dbtp:
            measures.add("kl")
        return measures

    def validate_teachers(self, teachers: TeacherOptions, temperature: float) -> None:
        """Raise a `ValueError` if these teachers cannot give the scores that selection needs."""
        if self.measures and not teachers.names:
            raise ValueError(
                "Selection needs a teacher: "
                "give --teacher, or --no-trpv --no-dbtp to choose at random"
            )
        if not teachers.served:
            return

        if "kl" in self.measures:
            raise ValueError(
                "--disagreement kl needs the whole vocabulary, which a served teacher does not send"
            )
        if "teacher_iou" in self.measures and temperature > _MAX_SERVER_TEMPERATURE:
            raise ValueError("A server samples at a --temperature of at most 2")

    def validate_switches(self, *, checks_teacher: bool) -> None:
        """Raise if a setting belongs to a part of TVDF that is switched off."""
        if self.coupling:
            # Coupling has its own rule for both parts.
            replaced = ("trpv", "teacher_threshold", "dbtp", "disagreement", "sampler")
            self.refuse_non_default(*replaced, when="with --coupling")
        if not self.dbtp:
            self.refuse_non_default("disagreement", "sampler", when="with --no-dbtp")
        # The teacher check uses the same threshold on labelled samples.
        if not self.trpv and not checks_teacher:
            self.refuse_non_default("teacher_threshold", when="with --no-trpv")


class RoundOptions(Settings, title="Selection"):
    """How many samples a run selects, and how often."""

    select: int | None = Field(
        default=None, gt=0, description="Train on this many samples, chosen by TVDF. Default: all."
    )
    rounds: int = Field(
        default=1,
        gt=0,
        le=10**4,
        description="Times to select and train, each with the student as it then is.",
    )
    other_queries: bool = Field(
        default=True,
        description="Also train on a chosen video's other queries that the teacher gets right. "
        "Default: on.",
    )
