"""Scoring how well a model repeated its answer when it was asked again."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from video_opd.data.samples import Spans
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span, intersection, iou


@dataclass(frozen=True)
class Retry:
    """The spans that a model should repeat, and what it answered when it was asked again."""

    # In both, None is an answer that could not be parsed. Nothing agrees with one.
    expected: Spans | None
    answers: Sequence[Spans | None]

    def span_score(self, index: int) -> float:
        """Return the mean, over the answers, of how well they match one expected span."""
        assert self.expected
        return fmean(_match(self.expected[index], answer) for answer in self.answers)

    def answer_score(self) -> float:
        """Return the mean set IoU of the answers with all the expected spans."""
        return fmean(set_iou(self.expected, answer) for answer in self.answers)


def _match(span: Span, others: Spans | None) -> float:
    """Return a span's IoU with the nearest of an answer's spans, or with all that it overlaps."""
    if not others:
        return 0.0

    overlapping = [other for other in others if intersection(span, other)]
    if not overlapping:
        return 0.0

    # The answers on two halves give an event in two pieces, which seldom touch exactly.
    best_single = max(iou(span, other) for other in overlapping)
    return max(best_single, set_iou([span], overlapping))
