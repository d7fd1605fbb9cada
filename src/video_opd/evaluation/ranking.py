"""How well confidences rank right spans above wrong ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from video_opd.grounding.metrics import roc_auc
from video_opd.grounding.sets import match_spans
from video_opd.inference.prediction import Prediction

_POINTS = 20


def ranking(predictions: Sequence[Prediction]) -> dict[str, Any] | None:
    """`curve` has the precision, and the share kept, of the spans that reach each of some confidences. In percent."""
    pairs = [
        pair
        for p in predictions
        if p.confidences
        for pair in zip(match_spans(p.spans, p.sample.spans), p.confidences, strict=False)
    ]
    if not pairs:
        return None
    right, confidences = map(np.array, zip(*pairs, strict=True))
    levels = np.unique(np.quantile(confidences, np.linspace(0, 1, _POINTS + 1), method="lower"))
    curve = [
        {
            "confidence": float(level),
            "kept": 100 * float(kept.mean()),
            "precision": 100 * float(right[kept].mean()),
        }
        for level, kept in ((level, confidences >= level) for level in levels)
    ]
    return {
        "spans": len(right),
        "right": int(right.sum()),
        "auc": roc_auc(right, confidences),
        "curve": curve,
    }
