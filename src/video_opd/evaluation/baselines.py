"""The balanced IoU is a score that a model cannot win without looking at the video.

This module also has the two baselines that answer without looking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from video_opd.data.samples import Sample
from video_opd.grounding.metrics import resampled_totals
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span, overlaps_any
from video_opd.inference.prediction import Prediction

_MAX_CANDIDATE_TIMES = 200  # for each edge of the best fixed span
_MIN_ABSENT = 5  # with fewer, one answer would swing the whole score
_MIN_DISTINCT_LABELS = 3  # with fewer, one span is simply the right answer
_TERM_COUNT = 4  # the arguments of `balanced_iou`


@dataclass(frozen=True)
class Baselines:
    """The answers of two models that never look at the video."""

    always_none: list[Prediction]
    same_span: list[Prediction]  # empty if the labels are too few or too much alike
    span: Span | None


def balanced_iou(
    iou_sum: float, present_count: float, right_nones: float, absent_count: float
) -> float:
    """Return the harmonic mean of the present queries' mIoU and the absent ones' recall.

    It is in percent. Always none has no IoU, and always a span has no right none, so both score 0.
    """
    if not (iou_sum > 0 and right_nones > 0):
        return 0.0
    miou = iou_sum / present_count
    none_recall = right_nones / absent_count
    return 100 * 2 * miou * none_recall / (miou + none_recall)


def has_both_kinds(samples: Sequence[Sample]) -> bool:
    """Return whether some queries occur and enough are absent, as the balanced IoU needs."""
    absent_count = 0
    some_query_occurs = False
    for sample in samples:
        if sample.absent:
            absent_count += 1
        if sample.spans:
            some_query_occurs = True
    return absent_count >= _MIN_ABSENT and some_query_occurs


def balanced_score(predictions: Sequence[Prediction]) -> float:
    """Return the balanced IoU of these predictions."""
    totals = _terms(predictions).sum(axis=1)
    return balanced_iou(*totals)


def balanced_interval(
    predictions: Sequence[Prediction], minus: Sequence[Prediction] | None = None
) -> list[float] | None:
    """Return the 95% bootstrap interval of the balanced IoU, or None if there is only one video.

    With `minus`, another model's predictions for the same samples, it is that of the difference.
    """
    # Both models' terms are resampled together, so that each draw has the same videos for both.
    own_terms = _terms(predictions)
    other_terms = _terms(minus or predictions)
    terms = np.concatenate([own_terms, other_terms])

    videos = [prediction.sample.video for prediction in predictions]
    totals = resampled_totals(list(terms), videos)  # [draws, 2 * terms]
    if totals is None:
        return None

    scores = []
    for draw in totals:
        score = balanced_iou(*draw[:_TERM_COUNT])
        if minus:
            score -= balanced_iou(*draw[_TERM_COUNT:])
        scores.append(score)
    return np.percentile(scores, [2.5, 97.5]).tolist()


def baselines(samples: Sequence[Sample]) -> Baselines:
    """Return what always none and always the best single span would answer."""
    span = best_fixed_span(samples)

    always_none = []
    same_span = []
    for sample in samples:
        always_none.append(Prediction.from_spans(sample, []))
        if span:
            same_span.append(Prediction.from_spans(sample, [span]))
    return Baselines(always_none, same_span, span)


def best_fixed_span(samples: Sequence[Sample]) -> Span | None:
    """Return the one span with the largest total IoU with the samples' first labelled spans."""
    first_spans = []
    for sample in samples:
        if sample.spans:
            first_spans.append(sample.spans[0])

    labels = np.array(first_spans)  # [labels, 2]
    if len(np.unique(labels, axis=0)) < _MIN_DISTINCT_LABELS:
        return None

    # The best span's edges are among the labels' own, so only those are tried.
    label_starts, label_ends = labels.T
    ends = _candidate_times(label_ends)[:, None]  # [ends, 1]

    best_total = 0.0
    best_span = None
    for start in _candidate_times(label_starts):
        # Both are [ends, labels]. Where two spans overlap, their hull is their union.
        overlaps = np.minimum(ends, label_ends) - np.maximum(start, label_starts)
        hulls = np.maximum(ends, label_ends) - np.minimum(start, label_starts)
        ious = overlaps.clip(min=0) / hulls.clip(min=1e-9)

        totals = ious.sum(axis=1)
        if totals.max() > best_total:
            best_total = totals.max()
            best_end = ends[totals.argmax(), 0]
            best_span = Span(float(start), float(best_end))
    return best_span


def without_unlabelled_detections(prediction: Prediction) -> Prediction:
    """Return the prediction without the spans that a partial label cannot call right or wrong."""
    if not prediction.sample.partial:
        return prediction

    labels = prediction.sample.spans
    judged = []
    for scored in prediction.scored_spans:
        if overlaps_any(scored.span, labels):
            judged.append(scored)

    # A prediction that misses every labelled span stays whole, and counts as the miss that it is.
    if not judged:
        return prediction
    return replace(prediction, scored_spans=judged)


def _candidate_times(times: np.ndarray) -> np.ndarray:
    """Return the distinct times, or evenly spread quantiles of them if there are too many."""
    distinct = np.unique(times)
    if len(distinct) <= _MAX_CANDIDATE_TIMES:
        return distinct

    shares = np.linspace(0, 1, _MAX_CANDIDATE_TIMES)
    return np.quantile(times, shares, method="nearest")


def _terms(predictions: Sequence[Prediction]) -> np.ndarray:
    """Return a row for each argument of `balanced_iou`, with a column for each prediction."""
    terms = np.zeros((_TERM_COUNT, len(predictions)))
    for index, prediction in enumerate(predictions):
        # For an absent query, the set IoU is 1 for the answer "none" and 0 for any other.
        score = set_iou(*prediction.set_pair)
        if prediction.sample.absent:
            terms[:, index] = (0, 0, score, 1)
        else:
            terms[:, index] = (score, 1, 0, 0)
    return terms
