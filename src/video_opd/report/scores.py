"""The scores in the report's first table, led by one that answering without looking cannot win."""

from collections.abc import Sequence
from typing import Any

from video_opd.evaluation.summary import difference, overall
from video_opd.evaluation.verdict import (
    balanced_interval,
    balanced_score,
    baselines,
    has_both_kinds,
)
from video_opd.grounding.metrics import METRICS
from video_opd.inference.prediction import Prediction

# The last of these that a table has is its headline.
SCORE_TITLES = METRICS | {"balanced_iou": "balanced IoU"}
_ROUNDING = 1e-6

Row = dict[str, Any]


def scores(predictions: Sequence[Prediction], sets: bool) -> Row:
    """Return a model's scores, with the balanced IoU where some queries are absent."""
    row = overall(predictions, sets=sets)
    if _is_balanced(predictions):
        row["balanced_iou"] = balanced_score(predictions)
        row["intervals"]["balanced_iou"] = balanced_interval(predictions)
    return row


def change(first: Sequence[Prediction], second: Sequence[Prediction], sets: bool) -> Row:
    """Return the second model's scores minus the first's."""
    row = difference(first, second, sets=sets)
    if _is_balanced(first):
        row["balanced_iou"] = balanced_score(second) - balanced_score(first)
        row["intervals"]["balanced_iou"] = balanced_interval(second, minus=first)
    return row


def baseline_rows(predictions: Sequence[Prediction], sets: bool) -> list[Row]:
    """Return the scores of always none and of always the same span, on these predictions' samples."""
    samples = [prediction.sample for prediction in predictions]
    if any(sample.choice for sample in samples):
        return []

    blind = baselines(samples)
    answers = {"always “none”": blind.always_none}
    if blind.span:
        answers[f"always {blind.span.start:g} - {blind.span.end:g} s"] = blind.same_span
    return [
        {"name": name, "role": "baseline", **scores(answered, sets)}
        for name, answered in answers.items()
    ]


def beats_baselines(predictions: Sequence[Prediction], sets: bool) -> bool:
    """Return whether a model's headline score is above both baselines'."""
    row = scores(predictions, sets)
    headline = next(name for name in reversed(SCORE_TITLES) if name in row)
    return all(
        row[headline] > baseline[headline] + _ROUNDING
        for baseline in baseline_rows(predictions, sets)
    )


def _is_balanced(predictions: Sequence[Prediction]) -> bool:
    return has_both_kinds([prediction.sample for prediction in predictions])
