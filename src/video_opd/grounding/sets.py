"""Scores for labels and answers that are sets of spans."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from video_opd.grounding.spans import Span, iou

Spans = Sequence[Span]
Pair = tuple[Spans, Spans]  # a query's predicted spans, the likeliest first, and its labelled ones

_VUE_TR_THRESHOLDS = np.linspace(0, 1, 101)
_MAP_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
_MAP_SPANS = 10


def set_scores(pairs: Sequence[Pair]) -> dict[str, Any]:
    """In percent."""
    return {
        "set_iou": 100 * float(np.mean([set_iou(*pair) for pair in pairs])),
        "vue_tr": vue_tr(pairs),
        "map": 100 * float(np.mean([average_precision(*pair) for pair in pairs])),
    }


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap or touch made one."""
    joined: list[Span] = []
    for span in sorted(span for span in spans if span.start < span.end):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined


def set_iou(predicted: Spans, labelled: Spans) -> float:
    """The time that both cover, over the time that either does."""
    either = _summed(merged([*predicted, *labelled]))
    return _shared_in_order(merged(predicted), merged(labelled)) / either if either else 0.0


def vue_tr(pairs: Sequence[Pair]) -> dict[str, float]:
    """VUE-TR's areas under the share of queries that pass each threshold. Predictions are widened to whole seconds."""
    whole = [([Span(math.floor(start), math.ceil(end)) for start, end in spans], labels) for spans, labels in pairs]
    # For these two, its script turns reversed spans round and takes both lists as they stand, unsorted and unmerged.
    listed = [([Span(*sorted(span)) for span in spans], labels) for spans, labels in whole]
    precisions = [_shared_in_order(*pair) / length for pair in listed if (length := _summed(pair[0]))]
    recalls = [_shared_in_order(*pair) / length for pair in listed if (length := _summed(pair[1]))]
    ious = [set_iou(*pair) for pair in whole]
    return {"precision": _area(precisions), "recall": _area(recalls), "iou": _area(ious, strictly=True)}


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
