"""Stretches of time, and how much two of them overlap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """A start and an end, in seconds."""

    start: float
    end: float


def iou(a: Span, b: Span) -> float:
    """Intersection over union. An empty or reversed span overlaps nothing."""
    overlap = min(a.end, b.end) - max(a.start, b.start)
    return overlap / (max(a.end, b.end) - min(a.start, b.start)) if overlap > 0 else 0.0


def best_match(
    predicted: Sequence[Span], labelled: Sequence[Span], best_of: int = 1, fit: Callable[[Span, Span], float] = iou
) -> float:
    """The first predicted span against the labelled window that suits it best, as QVHighlights counts.

    DiDeMo's windows are its labellers' opinions of one moment, and it takes the mean of the best three.
    """
    best = sorted(fit(span, window) for span in predicted[:1] for window in labelled)[-best_of:]
    return sum(best) / len(best) if best else 0.0
