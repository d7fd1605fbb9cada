"""This module measures how well confidences rank right spans above wrong ones."""

from collections.abc import Sequence

import numpy as np

from video_opd.evaluation.records import ConfidenceScores, CurvePoint
from video_opd.grounding.metrics import roc_auc
from video_opd.grounding.sets import match_spans
from video_opd.inference.prediction import Prediction

_CURVE_STEPS = 20


def confidence_scores(predictions: Sequence[Prediction]) -> ConfidenceScores | None:
    """Return how well the spans' confidences rank them, or None if no span has one."""
    matches = []
    span_confidences = []
    for prediction in predictions:
        if not prediction.confidences:
            continue
        own_matches = match_spans(prediction.spans, prediction.sample.spans)
        for is_match, confidence in zip(own_matches, prediction.confidences, strict=False):
            matches.append(is_match)
            span_confidences.append(confidence)
    if not matches:
        return None

    # Both are [spans].
    is_right = np.array(matches)
    confidences = np.array(span_confidences)
    return ConfidenceScores(
        spans=len(is_right),
        right=int(is_right.sum()),
        auc=roc_auc(is_right, confidences),
        curve=_precision_curve(is_right, confidences),
    )


def _precision_curve(is_right: np.ndarray, confidences: np.ndarray) -> list[CurvePoint]:
    """Return the share of spans that is kept, and their precision, at a range of thresholds."""
    # Each threshold is a confidence that occurs, so it keeps at least one span.
    shares = np.linspace(0, 1, _CURVE_STEPS + 1)
    quantiles = np.quantile(confidences, shares, method="lower")

    curve = []
    for threshold in np.unique(quantiles):
        is_kept = confidences >= threshold
        point = CurvePoint(
            confidence=float(threshold),
            kept=100 * float(is_kept.mean()),
            precision=100 * float(is_right[is_kept].mean()),
        )
        curve.append(point)
    return curve
