"""Scores for labels and answers that are sets of spans."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from video_opd.grounding.spans import Span, iou

Spans = Sequence[Span]
# A query's predicted spans, the likeliest first, and its labelled ones. None is no answer, or no readable label.
Pair = tuple[Spans | None, Spans | None]

FOUND = 0.5  # the IoU from which a span counts as right

_VUE_TR_THRESHOLDS = np.linspace(0, 1, 101)
_MAP_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
_MAP_SPANS = 10


def set_scores(pairs: Sequence[Pair], by_confidence: bool = False) -> dict[str, Any]:
    """In percent. A share of nothing is None. Spans that stand `by_confidence` are put back in time for VUE-TR."""
    nones = [
        (predicted is not None and not predicted, labelled is not None and not labelled)
        for predicted, labelled in pairs
    ]
    lists = [(predicted or (), labelled or ()) for predicted, labelled in pairs]
    precisions = [
        average_precision(*pair)
        for pair, (_, absent) in zip(lists, nones, strict=True)
        if not absent
    ]
    found = sum(sum(match_spans(*pair)) for pair in lists)
    return {
        "absent": _rates(sum(map(all, nones)), *map(sum, zip(*nones, strict=True))),
        "events": _rates(found, *(sum(map(len, side)) for side in zip(*lists, strict=True))),
        "vue_tr": vue_tr(
            [(spans and sorted(spans), labels) for spans, labels in pairs]
            if by_confidence
            else pairs
        ),
        "map": 100 * float(np.mean(precisions)) if precisions else None,
    }


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap or touch made one."""
    joined: list[Span] = []
    for span in sorted(span for span in spans if span.start < span.end):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined


def set_iou(predicted: Spans | None, labelled: Spans | None) -> float:
    """The time that both cover, over the time that either does. Two that say "none" agree."""
    if predicted is None or labelled is None or not (predicted or labelled):
        return float(predicted is not None and labelled is not None)
    either = _summed(merge_spans([*predicted, *labelled]))
    return (
        _shared_in_order(merge_spans(predicted), merge_spans(labelled)) / either if either else 0.0
    )


def mean_match(predicted: Spans, labelled: Spans, fit: Callable[[Span, Span], float]) -> float:
    """The mean, over the spans of both, of each one's best `fit` with the other's."""
    fits = [[fit(span, label) for label in labelled] for span in predicted]
    return float(np.mean([*map(max, fits), *map(max, zip(*fits, strict=True))]))


def match_spans(predicted: Spans, labelled: Spans) -> list[bool]:
    """For each predicted span, whether it is right about a labelled one that no earlier span has found."""
    free, found = list(labelled), []
    for span in predicted:
        best = max(free, key=lambda label: iou(span, label), default=None)
        found.append(bool(best and iou(span, best) >= FOUND))
        if best and found[-1]:
            free.remove(best)
    return found


def vue_tr(pairs: Sequence[Pair]) -> dict[str, float]:
    """VUE-TR's areas under the share of queries that pass each threshold. Predictions are widened to whole seconds."""
    whole = [
        (spans and [Span(math.floor(a), math.ceil(b)) for a, b in spans], labels)
        for spans, labels in pairs
    ]
    # For these two, its script turns reversed spans round and takes both lists as they stand, unsorted and unmerged.
    listed = [
        ([Span(*sorted(span)) for span in spans or ()], labels or ()) for spans, labels in whole
    ]
    precisions = [
        _shared_in_order(*pair) / length for pair in listed if (length := _summed(pair[0]))
    ]
    precisions += [1.0 for spans, labels in whole if not spans and set_iou(spans, labels)]
    recalls = [_shared_in_order(*pair) / length for pair in listed if (length := _summed(pair[1]))]
    ious = [set_iou(*pair) for pair in whole]
    return {
        "precision": _area(precisions),
        "recall": _area(recalls),
        "iou": _area(ious, strictly=True),
    }


def average_precision(predicted: Spans, labelled: Spans) -> float:
    """QVHighlights': of the first ten spans, interpolated, and averaged over IoUs from 0.5 to 0.95."""
    fits = [[iou(span, label) for label in labelled] for span in predicted[:_MAP_SPANS]]
    total = 0.0
    for threshold in _MAP_THRESHOLDS if labelled else ():
        free, precisions = set(range(len(labelled))), list[float]()
        for rank, its in enumerate(fits, 1):
            if free and its[best := max(free, key=its.__getitem__)] >= threshold:
                free.remove(best)
                precisions.append((len(precisions) + 1) / rank)
        total += sum(max(precisions[hit:]) for hit in range(len(precisions))) / len(labelled)
    return total / len(_MAP_THRESHOLDS)


def _rates(right: int, said: int, true: int) -> dict[str, float | None]:
    shares = {"precision": (right, said), "recall": (right, true), "f1": (2 * right, said + true)}
    return {name: 100 * part / whole if whole else None for name, (part, whole) in shares.items()}


def _summed(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def _shared_in_order(predicted: Spans, labelled: Spans) -> float:
    """The time that two lists share, if each is in order and has no overlaps."""
    total, ours, theirs = 0.0, 0, 0
    while ours < len(predicted) and theirs < len(labelled):
        span, label = predicted[ours], labelled[theirs]
        total += max(0.0, min(span.end, label.end) - max(span.start, label.start))
        ours, theirs = (ours, theirs + 1) if label.end < span.end else (ours + 1, theirs)
    return total


def _area(values: Sequence[float], strictly: bool = False) -> float:
    """By trapezoids."""
    if not values:
        return 0.0
    failing = np.searchsorted(np.sort(values), _VUE_TR_THRESHOLDS, "right" if strictly else "left")
    shares = 1 - failing / len(values)
    return 100 * float((shares[1:] + shares[:-1]).mean() / 2)
