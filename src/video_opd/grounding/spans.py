"""Stretches of time, and how much two of them overlap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """A start and an end, in seconds."""

    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start

    def shifted(self, seconds: float) -> "Span":
        return Span(round(self.start + seconds, 6), round(self.end + seconds, 6))


class ScoredSpan(NamedTuple):
    """A span, and how sure a model is of it."""

    span: Span
    confidence: float | None  # from 0 to 1, or None if it was not measured


def spans_from_json(stored: Sequence[Sequence[float]] | None) -> tuple[Span, ...] | None:
    """As they come back from JSON."""
    return None if stored is None else tuple(Span(*pair) for pair in stored)


def hull(spans: Sequence[Span]) -> Span:
    return Span(min(span.start for span in spans), max(span.end for span in spans))


def intersection(a: Span, b: Span) -> Span | None:
    both = Span(max(a.start, b.start), min(a.end, b.end))
    return both if both.start < both.end else None


def overlaps_any(span: Span, others: Sequence[Span]) -> bool:
    """Return whether the span shares some time with one of the others."""
    return any(intersection(span, other) for other in others)


def iou(a: Span, b: Span) -> float:
    """Intersection over union. An empty or reversed span overlaps nothing."""
    overlap = min(a.end, b.end) - max(a.start, b.start)
    return overlap / (max(a.end, b.end) - min(a.start, b.start)) if overlap > 0 else 0.0


def best_match(
    predicted: Sequence[Span],
    labelled: Sequence[Span],
    best_of: int = 1,
    fit: Callable[[Span, Span], float] = iou,
) -> float:
    """The first predicted span against the labelled window that suits it best, as QVHighlights counts.

    DiDeMo's windows are its labellers' opinions of one moment, and it takes the mean of the best three.
    """
    best = sorted(fit(span, window) for span in predicted[:1] for window in labelled)[-best_of:]
    return sum(best) / len(best) if best else 0.0
