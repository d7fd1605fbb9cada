"""Correcting a teacher that cannot be fine-tuned, if its edges are off by a steady amount."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span

# With fewer pairs of an answer and a label than this, one outlier could move the median.
_MIN_PAIRS = 3


@dataclass(frozen=True)
class Offsets:
    """The seconds to add to a teacher's starts and to its ends."""

    start: float = 0.0
    end: float = 0.0

    def corrected(self, span: Span, duration: float | None) -> Span:
        """Return the span with its edges moved, unless that would leave nothing of it."""
        video_end = duration or math.inf

        # An edge at the video's own start or end stays, since it was cut off there.
        start, end = span
        if start > 0:
            start += self.start
        if end < video_end:
            end += self.end

        start = max(start, 0.0)
        end = min(end, video_end)

        # Rounding removes float noise, as in 0.1 + 0.2, before the span is written as an answer.
        moved = Span(round(start, 6), round(end, 6))
        return moved if moved.length > 0 else span


def fit_offsets(answers: Sequence[tuple[Sample, Sequence[Span]]]) -> Offsets:
    """Return the median distances from the answered edges to those of the nearest labels."""
    start_errors = []
    end_errors = []
    for sample, spans in answers:
        if not spans:
            continue
        for label in sample.spans:
            nearest = _nearest(label, spans)
            # An edge that the video cut off says nothing of the teacher's habit.
            if nearest.start > 0:
                start_errors.append(label.start - nearest.start)
            if nearest.end < (sample.duration or math.inf):
                end_errors.append(label.end - nearest.end)

    return Offsets(_steady_error(start_errors), _steady_error(end_errors))


def _nearest(label: Span, spans: Sequence[Span]) -> Span:
    """Return the span whose two edges are, together, nearest to the label's."""

    def distance(span: Span) -> float:
        start_distance = abs(span.start - label.start)
        end_distance = abs(span.end - label.end)
        return start_distance + end_distance

    return min(spans, key=distance)


def _steady_error(errors: Sequence[float]) -> float:
    """Return the median error, or 0 if there are too few to tell."""
    if len(errors) < _MIN_PAIRS:
        return 0.0
    return round(median(errors), 3)
