"""The samples that TVDF chooses among, and the reasons for which it drops some. No torch."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

from video_opd.config.selection import Measure, SelectionOptions
from video_opd.curriculum.check_report import CheckReport
from video_opd.data.samples import Sample
from video_opd.grounding.rewards import SOLVED_IOU
from video_opd.utils.errors import UserError

Scores = dict[Measure, float]

# Each text completes a sentence that begins with a count, as in "3 are faulty".
DROP_REASONS = {
    "faulty": "are faulty",
    "unlabelled": "have no label to check the teacher by",
    "bad_video": "have a missing or unreadable video",
    "unreliable": "are ones that the teacher gets wrong, or that fail its check",
    "skipped": "could not be chosen whatever their other score, which was skipped",
    "passed_over": "were passed over for others",
}


class SelectionReport(TypedDict):
    """What one selection chose and dropped, and what that cost."""

    pool: int
    chosen: int
    videos: int
    dropped: dict[str, int]  # by the keys of `DROP_REASONS`
    student_passes: int
    teacher_passes: int
    seconds: float
    other_queries: NotRequired[int]  # in a run, the chosen videos' further queries
    out: NotRequired[str]  # from `select`
    teacher_check: NotRequired[CheckReport]


@dataclass(slots=True, eq=False)
class Candidate:
    """A sample with its scores. A custom sampler is given a list of these."""

    sample: Sample
    options: SelectionOptions = field(repr=False)
    tie_breaker: float = 0.0  # a random number, which is the whole order if nothing is measured
    scores: Scores = field(default_factory=dict)
    is_readable: bool = True
    status: str = "passed_over"  # or "chosen", or another key of `DROP_REASONS`

    @property
    def teacher_iou(self) -> float | None:
        """The mean IoU of the teacher's sampled answers, if it was measured."""
        return self.scores.get("teacher_iou")

    @property
    def student_iou(self) -> float | None:
        """The IoU of the student's greedy answer, if it was measured."""
        return self.scores.get("student_iou")

    @property
    def disagreement(self) -> float:
        """The paper's δ. Until both models have answered, it is the most that δ can be."""
        # With no disagreement to rank by, the tie breaker alone makes the order random.
        if not self.options.dbtp or self.options.coupling:
            return 0.0
        if self.options.disagreement == "kl":
            return self.scores.get("kl", math.inf)
        # δ = τ − σ, the teacher's IoU less the student's.
        teacher_iou = self.scores.get("teacher_iou", 1.0)
        student_iou = self.scores.get("student_iou", 0.0)
        return teacher_iou - student_iou

    @property
    def rank(self) -> tuple[float, float]:
        """A key by which the best candidate sorts highest."""
        return self.disagreement, self.tie_breaker

    @property
    def is_eligible(self) -> bool:
        """Whether its video can be read, and the teacher is not known to get it wrong."""
        return self.is_readable and is_teacher_reliable(self.sample, self.scores, self.options)

    def lacks(self, measures: Collection[Measure]) -> bool:
        """Return whether it still needs any of these scores. One that is dropped needs no more."""
        return self.is_eligible and not self.scores.keys() >= set(measures)


def is_teacher_reliable(sample: Sample, scores: Scores, options: SelectionOptions) -> bool:
    """Return whether the teacher passed its check, and is right as far as the scores tell."""
    if not sample.verdict.passed:
        return False

    # Without a label, the check that it has passed is all the evidence there is.
    if not sample.labelled:
        return True

    threshold = 0.0
    if options.coupling:
        threshold = SOLVED_IOU
    elif options.trpv:
        threshold = options.teacher_threshold

    # A teacher that has not been scored yet gets the benefit of the doubt.
    return scores.get("teacher_iou", 1.0) >= threshold


@dataclass(frozen=True)
class Pool:
    """The samples that could be chosen, as far as can be told without a model."""

    samples: list[Sample]
    dropped: Counter[str]


def make_pool(
    samples: Sequence[Sample], count: int, options: SelectionOptions, *, will_check: bool = False
) -> Pool:
    """Drop the samples that cannot be chosen, and raise if fewer than `count` are left.

    `will_check` says that a consistency check has yet to score the unlabelled samples.
    """
    # Every reason is listed from the start, so that a report has all the keys in one order.
    pool = Pool([], Counter(dict.fromkeys(DROP_REASONS, 0)))
    for sample in samples:
        can_be_judged = sample.labelled or will_check or sample.verdict.score is not None
        if sample.problem:
            pool.dropped["faulty"] += 1
        elif "teacher_iou" in options.measures and not can_be_judged:
            pool.dropped["unlabelled"] += 1
        elif not sample.path:
            pool.dropped["bad_video"] += 1
        else:
            pool.samples.append(sample)

    if len(pool.samples) < count:
        reasons = ""
        if pool.dropped.total():
            reasons = f": {explain_drops(pool.dropped)}"
        remedy = "Ask for fewer." if pool.samples else "Without labels, give --teacher-check both."
        raise UserError(
            f"{count} samples are asked for, and the data has {len(pool.samples)} to choose "
            f"from{reasons}. {remedy}"
        )
    return pool


def explain_drops(dropped: Mapping[str, int]) -> str:
    """Return how many samples were dropped for each reason, in words."""
    phrases = []
    for reason, count in dropped.items():
        if count:
            phrases.append(f"{count} {DROP_REASONS[reason]}")
    return "; ".join(phrases)
