"""Deciding where a teacher helps, from labelled samples that neither model was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from video_opd.data.samples import Sample, normalize_query
from video_opd.grounding.spans import Span
from video_opd.training.completion import MIN_RECALL

MIN_SAMPLES_PER_QUERY = 4
# In IoU. One query's few samples are noisy, so a teacher must be clearly worse to lose that query.
_QUERY_MARGIN = 0.1


@dataclass(frozen=True)
class Answer:
    """A model's greedy answer to a labelled sample."""

    sample: Sample
    spans: tuple[Span, ...] | None  # None if it could not be parsed
    iou: float
    # Whether it passes the teacher check, and so would supervise if its sample had no label.
    is_consistent: bool = True


@dataclass(frozen=True)
class Comparison:
    """A teacher's consistent answers beside the student's answers to the same samples."""

    sample_count: int
    teacher_miou: float
    student_miou: float
    weak_queries: list[str]  # on these it is worse than the student, whatever it is on the whole
    finds_events: bool  # so its none is evidence of absence
    missed_queries: list[str]  # but not for these

    @property
    def helps(self) -> bool:
        """Whether the teacher is at least as good as the student that the labels alone give."""
        return self.sample_count > 0 and self.teacher_miou >= self.student_miou

    def trusts_none(self, query: str) -> bool:
        """Return whether the teacher's answer none is evidence that this query is absent."""
        return self.finds_events and normalize_query(query) not in self.missed_queries


def mean_iou(answers: Sequence[Answer]) -> float:
    """Return the mIoU in percent, or 0 if there is no answer."""
    if not answers:
        return 0.0
    return 100 * fmean(answer.iou for answer in answers)


def compare(teacher_answers: Sequence[Answer], student_answers: Sequence[Answer]) -> Comparison:
    """Compare the two on the samples that the teacher would supervise."""
    student_by_key = {answer.sample.key: answer for answer in student_answers}

    # An answer that fails the check never supervises, so it is not held against the teacher.
    consistent = []
    gains_by_query = defaultdict(list)
    for answer in teacher_answers:
        sample = answer.sample
        if answer.is_consistent and sample.key in student_by_key:
            consistent.append(answer)
            gain = answer.iou - student_by_key[sample.key].iou
            gains_by_query[normalize_query(sample.query)].append(gain)

    weak_queries = []
    for query, gains in sorted(gains_by_query.items()):
        if _is_clear_loss(gains):
            weak_queries.append(query)

    # Nor does it supervise its weak queries. If it is weak on all, it is judged on those.
    kept = []
    for answer in consistent:
        if normalize_query(answer.sample.query) not in weak_queries:
            kept.append(answer)
    kept = kept or consistent

    student_kept = [student_by_key[answer.sample.key] for answer in kept]
    return Comparison(
        sample_count=len(kept),
        teacher_miou=mean_iou(kept),
        student_miou=mean_iou(student_kept),
        weak_queries=weak_queries,
        finds_events=_finds_events(teacher_answers),
        missed_queries=_missed_queries(teacher_answers),
    )


def _missed_queries(answers: Sequence[Answer]) -> list[str]:
    """Return the queries for which the model too often names no span where there is an event."""
    answers_by_query = defaultdict(list)
    for answer in answers:
        if answer.sample.spans:
            answers_by_query[normalize_query(answer.sample.query)].append(answer)

    missed = []
    for query, query_answers in sorted(answers_by_query.items()):
        if not _finds_events(query_answers):
            missed.append(query)
    return missed


def _is_clear_loss(gains: Sequence[float]) -> bool:
    return len(gains) >= MIN_SAMPLES_PER_QUERY and fmean(gains) < -_QUERY_MARGIN


def _finds_events(answers: Sequence[Answer]) -> bool:
    """Return whether the model names some span, right or wrong, for enough labelled events."""
    named_a_span = []
    for answer in answers:
        if answer.sample.spans:
            named_a_span.append(bool(answer.spans))
    return bool(named_a_span) and fmean(named_a_span) >= MIN_RECALL
