"""A score that answering without looking cannot win, and the two baselines that answer so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from video_opd.data.samples import Sample
from video_opd.grounding.metrics import resampled_totals
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span, overlaps_any
from video_opd.inference.prediction import Prediction

_MAX_CANDIDATE_TIMES = 200
_MIN_ABSENT = 5  # with fewer, one answer would swing the whole score
_MIN_DISTINCT_LABELS = 3  # with fewer, one span is simply the right answer


@dataclass(frozen=True)
class Baselines:
    """The answers of two models that never look at the video."""

    always_none: list[Prediction]
    same_span: list[Prediction]  # empty if the labels are too few or too much alike
    span: Span | None


def balanced_iou(
    iou_sum: float, present_count: float, right_nones: float, absent_count: float
) -> float:
    """Return, in percent, the harmonic mean of the mIoU where the event occurs and the share of right nones.

    Always none has no IoU, and always a span has no right none, so both score 0.
    """
    if not (iou_sum > 0 and right_nones > 0):
        return 0.0
    miou = iou_sum / present_count
    none_recall = right_nones / absent_count
    return 100 * 2 * miou * none_recall / (miou + none_recall)


def has_both_kinds(samples: Sequence[Sample]) -> bool:
    """Return whether some queries occur and enough are absent, as the balanced IoU needs."""
    return sum(sample.absent for sample in samples) >= _MIN_ABSENT and any(
        sample.spans for sample in samples
    )


def balanced_score(predictions: Sequence[Prediction]) -> float:
    """Return the balanced IoU of these predictions."""
    return balanced_iou(*_terms(predictions).sum(axis=1))


def balanced_interval(
    predictions: Sequence[Prediction], minus: Sequence[Prediction] | None = None
) -> list[float] | None:
    """Return the 95% bootstrap interval of the balanced IoU, or of its difference from another model's."""
    terms = np.concatenate([_terms(predictions), _terms(minus or predictions)])
    totals = resampled_totals(list(terms), [prediction.sample.video for prediction in predictions])
    if totals is None:
        return None

    scores = np.array([balanced_iou(*draw[:4]) for draw in totals])
    if minus:
        scores -= np.array([balanced_iou(*draw[4:]) for draw in totals])
    return np.percentile(scores, [2.5, 97.5]).tolist()


def baselines(samples: Sequence[Sample]) -> Baselines:
    """Return what always none and always the best single span would answer."""
    always_none = [Prediction.from_spans(sample, []) for sample in samples]
    span = best_fixed_span(samples)
    same_span = [Prediction.from_spans(sample, [span]) for sample in samples] if span else []
    return Baselines(always_none, same_span, span)


def best_fixed_span(samples: Sequence[Sample]) -> Span | None:
    """Return the one span with the largest total IoU with these labels. Its edges are among the labels' own."""
    labels = np.array([sample.spans[0] for sample in samples if sample.spans])
    if len(np.unique(labels, axis=0)) < _MIN_DISTINCT_LABELS:
        return None

    label_starts, label_ends = labels.T
    ends = _candidate_times(label_ends)[:, None]

    best_total, best_span = 0.0, None
    for start in _candidate_times(label_starts):
        intersections = (np.minimum(ends, label_ends) - np.maximum(start, label_starts)).clip(min=0)
        hulls = (np.maximum(ends, label_ends) - np.minimum(start, label_starts)).clip(min=1e-9)
        totals = (intersections / hulls).sum(axis=1)
        if totals.max() > best_total:
            best_total, best_span = (
                totals.max(),
                Span(float(start), float(ends[totals.argmax(), 0])),
            )
    return best_span


def without_unlabelled_detections(prediction: Prediction) -> Prediction:
    """Return the prediction without the spans that a partial label can call neither right nor wrong."""
    if not prediction.sample.partial:
        return prediction

    labels = prediction.sample.spans
    judged = [scored for scored in prediction.scored_spans if overlaps_any(scored.span, labels)]
    return replace(prediction, scored_spans=judged) if judged else prediction


def _candidate_times(times: np.ndarray) -> np.ndarray:
    distinct = np.unique(times)
    if len(distinct) <= _MAX_CANDIDATE_TIMES:
        return distinct
    return np.quantile(times, np.linspace(0, 1, _MAX_CANDIDATE_TIMES), method="nearest")


def _terms(predictions: Sequence[Prediction]) -> np.ndarray:
    """Return a row for each argument of `balanced_iou`, with a column for each prediction."""
    scores = np.array([set_iou(*prediction.set_pair) for prediction in predictions])
    is_absent = np.array([prediction.sample.absent for prediction in predictions])
    return np.stack(
        [np.where(is_absent, 0, scores), ~is_absent, np.where(is_absent, scores, 0), is_absent]
    )
