"""Scores for labels and answers that are sets of spans."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

import numpy as np

from video_opd.grounding.spans import Span, iou

Spans = Sequence[Span]

# A query's predicted spans, the likeliest first, and its labelled ones. No spans means that the
# event is absent. None means that there is no answer, or no readable label.
Pair = tuple[Spans | None, Spans | None]

_MATCH_IOU = 0.5  # from this IoU on, a span counts as right

# These follow the benchmarks' own scripts.
_VUE_TR_THRESHOLDS = np.linspace(0, 1, 101)
_MAP_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]
_MAP_MAX_SPANS = 10


class DetectionScores(TypedDict):
    """How well something is detected, in percent. A share of nothing is None."""

    precision: float | None
    recall: float | None
    f1: float | None


class VueTrScores(TypedDict):
    """The three areas that the VUE-TR benchmark reports, in percent."""

    precision: float
    recall: float
    iou: float


class SetScores(TypedDict):
    """All the scores for sets, in percent, under the keys that they are stored with."""

    absent: DetectionScores  # of the queries whose event does not occur
    events: DetectionScores  # of the single spans
    vue_tr: VueTrScores
    map: float | None  # QVHighlights' mean average precision


def set_scores(pairs: Sequence[Pair], *, by_confidence: bool = False) -> SetScores:
    """Return the scores of many queries. `by_confidence` says that spans are not in time order."""
    pairs_in_time_order = _sort_predictions(pairs) if by_confidence else pairs
    return SetScores(
        absent=_absence_scores(pairs),
        events=_event_scores(pairs),
        vue_tr=vue_tr(pairs_in_time_order),
        map=_mean_average_precision(pairs),
    )


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in time order, with those that overlap or touch joined into one."""
    merged: list[Span] = []
    for span in sorted(spans):
        if span.start >= span.end:
            continue

        if merged and span.start <= merged[-1].end:
            previous = merged.pop()
            end = max(previous.end, span.end)
            merged.append(Span(previous.start, end))
        else:
            merged.append(span)
    return merged


def subtract_spans(span: Span, others: Iterable[Span]) -> list[Span]:
    """Return the pieces of a span that none of the others covers, in time order."""
    pieces = []
    start = span.start
    for other in merge_spans(others):
        pieces.append(Span(start, min(other.start, span.end)))
        start = max(start, other.end)
    pieces.append(Span(start, span.end))
    return [piece for piece in pieces if piece.length > 0]


def set_iou(predicted: Spans | None, labelled: Spans | None) -> float:
    """Return the time that both sets cover, over the time that either does."""
    if predicted is None or labelled is None:
        return 0.0

    # Both say that the event is absent, so they agree.
    if not predicted and not labelled:
        return 1.0

    union_seconds = _total_length(merge_spans([*predicted, *labelled]))
    if not union_seconds:
        return 0.0
    shared_seconds = _shared_length(merge_spans(predicted), merge_spans(labelled))
    return shared_seconds / union_seconds


def mean_match(predicted: Spans, labelled: Spans, fit: Callable[[Span, Span], float]) -> float:
    """Return the mean, over the spans of both sets, of each one's best `fit` with the other set."""
    fits = _score_all_pairs(predicted, labelled, fit)  # (predicted, labelled)
    best_by_prediction = [max(row) for row in fits]
    best_by_label = [max(column) for column in zip(*fits, strict=True)]
    return float(np.mean(best_by_prediction + best_by_label))


def match_spans(predicted: Spans, labelled: Spans) -> list[bool]:
    """Return, for each predicted span, whether it matches a label that no earlier span has."""
    unmatched_labels = list(labelled)

    matches = []
    for span in predicted:
        ious = [iou(span, label) for label in unmatched_labels]
        best_iou = max(ious, default=0.0)

        is_match = bool(best_iou >= _MATCH_IOU)
        if is_match:
            del unmatched_labels[ious.index(best_iou)]
        matches.append(is_match)
    return matches


def vue_tr(pairs: Sequence[Pair]) -> VueTrScores:
    """Return VUE-TR's areas under the share of queries that pass each threshold from 0 to 1."""
    precisions = []
    recalls = []
    ious = []
    for exact_spans, labelled in pairs:
        predicted = _widen_to_whole_seconds(exact_spans)
        overlap = set_iou(predicted, labelled)
        ious.append(overlap)

        # For precision and recall, its script turns reversed spans round, and takes both lists as
        # they stand: unsorted and unmerged.
        forward_spans = []
        for span in predicted or ():
            start, end = sorted(span)
            forward_spans.append(Span(start, end))
        shared_seconds = _shared_length(forward_spans, labelled or ())
        predicted_seconds = _total_length(forward_spans)
        labelled_seconds = _total_length(labelled or ())

        if predicted_seconds:
            precisions.append(shared_seconds / predicted_seconds)
        elif not predicted and overlap:
            # A right "none" counts. A wrong one is left out of the precision.
            precisions.append(1.0)
        if labelled_seconds:
            recalls.append(shared_seconds / labelled_seconds)

    return VueTrScores(
        precision=_area_under_pass_rate(precisions),
        recall=_area_under_pass_rate(recalls),
        iou=_area_under_pass_rate(ious, must_exceed=True),
    )


def average_precision(predicted: Spans, labelled: Spans) -> float:
    """Return QVHighlights' average precision: of the first ten spans, at IoUs from 0.5 to 0.95."""
    if not labelled:
        return 0.0
    ious = _score_all_pairs(predicted[:_MAP_MAX_SPANS], labelled, iou)

    total = 0.0
    for threshold in _MAP_THRESHOLDS:
        precisions = _precisions_at_hits(ious, len(labelled), threshold)

        # The precision is interpolated: each hit takes the best from there on.
        interpolated = []
        for hit in range(len(precisions)):
            interpolated.append(max(precisions[hit:]))
        total += sum(interpolated) / len(labelled)
    return total / len(_MAP_THRESHOLDS)


def _precisions_at_hits(ious: list[list[float]], label_count: int, threshold: float) -> list[float]:
    """Return the precision so far at each ranked span that matches a new label."""
    unmatched_labels = list(range(label_count))

    precisions: list[float] = []
    for rank, iou_by_label in enumerate(ious, start=1):
        if not unmatched_labels:
            break

        best_label = max(unmatched_labels, key=iou_by_label.__getitem__)
        if iou_by_label[best_label] >= threshold:
            unmatched_labels.remove(best_label)
            hit_count = len(precisions) + 1
            precisions.append(hit_count / rank)
    return precisions


def _mean_average_precision(pairs: Sequence[Pair]) -> float | None:
    precisions = []
    for predicted, labelled in pairs:
        # An absent event has nothing to rank.
        if not _says_absent(labelled):
            precisions.append(average_precision(predicted or (), labelled or ()))

    if not precisions:
        return None
    return 100 * float(np.mean(precisions))


def _absence_scores(pairs: Sequence[Pair]) -> DetectionScores:
    """Return how well the answer "none" detects the queries whose event is absent."""
    right_count = 0
    predicted_count = 0
    labelled_count = 0
    for predicted, labelled in pairs:
        if _says_absent(predicted):
            predicted_count += 1
        if _says_absent(labelled):
            labelled_count += 1
        if _says_absent(predicted) and _says_absent(labelled):
            right_count += 1
    return _detection_scores(right_count, predicted_count, labelled_count)


def _event_scores(pairs: Sequence[Pair]) -> DetectionScores:
    """Return how well the predicted spans detect the labelled ones."""
    right_count = 0
    predicted_count = 0
    labelled_count = 0
    for predicted, labelled in pairs:
        right_count += sum(match_spans(predicted or (), labelled or ()))
        predicted_count += len(predicted or ())
        labelled_count += len(labelled or ())
    return _detection_scores(right_count, predicted_count, labelled_count)


def _detection_scores(
    right_count: int, predicted_count: int, labelled_count: int
) -> DetectionScores:
    return DetectionScores(
        precision=_percent(right_count, predicted_count),
        recall=_percent(right_count, labelled_count),
        f1=_percent(2 * right_count, predicted_count + labelled_count),
    )


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def _says_absent(spans: Spans | None) -> bool:
    return spans is not None and not spans


def _sort_predictions(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs with their predicted spans in time order, as VUE-TR's script expects."""
    sorted_pairs: list[Pair] = []
    for predicted, labelled in pairs:
        if predicted:
            predicted = sorted(predicted)
        sorted_pairs.append((predicted, labelled))
    return sorted_pairs


def _widen_to_whole_seconds(spans: Spans | None) -> Spans | None:
    if spans is None:
        return None

    widened = []
    for start, end in spans:
        widened.append(Span(math.floor(start), math.ceil(end)))
    return widened


def _score_all_pairs(
    predicted: Spans, labelled: Spans, score: Callable[[Span, Span], float]
) -> list[list[float]]:
    """Return a row for each predicted span, with its score against each label."""
    rows = []
    for span in predicted:
        rows.append([score(span, label) for label in labelled])
    return rows


def _total_length(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def _shared_length(predicted: Spans, labelled: Spans) -> float:
    """Return the time that two lists share, if each is in time order and has no overlaps."""
    total = 0.0
    span_index = 0
    label_index = 0
    while span_index < len(predicted) and label_index < len(labelled):
        span = predicted[span_index]
        label = labelled[label_index]
        overlap = min(span.end, label.end) - max(span.start, label.start)
        total += max(0.0, overlap)

        # Whichever ends first can overlap nothing further in the other list.
        if label.end < span.end:
            label_index += 1
        else:
            span_index += 1
    return total


def _area_under_pass_rate(values: Sequence[float], *, must_exceed: bool = False) -> float:
    """Return the area, in percent, under the share of the values that reach each threshold."""
    if not values:
        return 0.0

    # In sorted values, a threshold's position is the number of those that fail it.
    ordered = np.sort(values)
    if must_exceed:
        failing_counts = ordered.searchsorted(_VUE_TR_THRESHOLDS, side="right")
    else:
        failing_counts = ordered.searchsorted(_VUE_TR_THRESHOLDS, side="left")
    pass_rates = 1 - failing_counts / len(values)

    # This is the trapezoid rule, for evenly spaced thresholds from 0 to 1.
    neighbour_sums = pass_rates[1:] + pass_rates[:-1]
    area = neighbour_sums.mean() / 2
    return 100 * float(area)
