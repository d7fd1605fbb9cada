"""Stretches of time, and how much two of them overlap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """A start and an end, in seconds."""

    start: float
    end: float

    @property
    def length(self) -> float:
        """The seconds from the start to the end."""
        return self.end - self.start

    def shifted(self, seconds: float) -> "Span":
        """Return the span moved later by `seconds`."""
        # Rounding to microseconds keeps float noise, as in 0.1 + 0.2, out of stored times.
        start = round(self.start + seconds, 6)
        end = round(self.end + seconds, 6)
        return Span(start, end)


class ScoredSpan(NamedTuple):
    """A span, and how confident a model is of it."""

    span: Span
    confidence: float | None  # from 0 to 1, or None if it was not measured


def spans_from_json(stored: Sequence[Sequence[float]] | None) -> tuple[Span, ...] | None:
    """Return the spans that JSON holds as [start, end] lists. None stays None."""
    if stored is None:
        return None
    return tuple(Span(*pair) for pair in stored)


def hull(spans: Sequence[Span]) -> Span:
    """Return the shortest span that contains all the spans."""
    start = min(span.start for span in spans)
    end = max(span.end for span in spans)
    return Span(start, end)


def intersection(a: Span, b: Span) -> Span | None:
    """Return the time that two spans share, or None if they are apart or only touch."""
    start = max(a.start, b.start)
    end = min(a.end, b.end)
    if start < end:
        return Span(start, end)
    return None


def overlaps_any(span: Span, others: Sequence[Span]) -> bool:
    """Return whether the span shares some time with one of the others."""
    return any(intersection(span, other) for other in others)


def iou(a: Span, b: Span) -> float:
    """Return the intersection over union. An empty or reversed span overlaps nothing."""
    overlap = min(a.end, b.end) - max(a.start, b.start)
    if overlap > 0:
        union = max(a.end, b.end) - min(a.start, b.start)
        return overlap / union
    return 0.0


def best_match(
    predicted: Sequence[Span],
    labelled: Sequence[Span],
    best_of: int = 1,
    fit: Callable[[Span, Span], float] = iou,
) -> float:
    """Score the first predicted span against the label that suits it best, as QVHighlights does.

    DiDeMo's labels are several people's opinions of one moment, and its score is the mean of the
    `best_of` = 3 best.
    """
    if not predicted or not labelled:
        return 0.0

    first_span = predicted[0]
    scores = [fit(first_span, label) for label in labelled]
    best_scores = sorted(scores)[-best_of:]
    return sum(best_scores) / len(best_scores)
