"""Means over samples, with intervals from resampling videos."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

THRESHOLDS = (0.3, 0.5, 0.7)
METRICS = {
    "r@0.3": "R@0.3",
    "r@0.5": "R@0.5",
    "r@0.7": "R@0.7",
    "miou": "mIoU",
    "set_iou": "set IoU",
    "accuracy": "accuracy",
}
FEW_VIDEOS = 10  # below this, resampling them gives intervals that are too narrow
_RESAMPLES = 1000

Columns = dict[str, np.ndarray]  # for each score, a value between 0 and 1 for each sample


def grounding_columns(ious: Sequence[float]) -> Columns:
    # No tolerance at a threshold: the official scripts have none, and one would move their figures.
    values = np.array(ious, dtype=float)
    return {
        "miou": values,
        **{f"r@{threshold}": (values >= threshold).astype(float) for threshold in THRESHOLDS},
    }


def means(columns: Columns) -> dict[str, float]:
    """In percent."""
    return {name: 100 * float(values.mean()) for name, values in columns.items()}


def intervals(columns: Columns, videos: Sequence[Hashable]) -> dict[str, list[float] | None]:
    """The 95% bootstrap interval of each mean, in percent. One video alone gives none.

    Queries about one video stand or fall together, so it is videos that are drawn.
    """
    totals = resampled_totals([np.ones(len(videos)), *columns.values()], videos)
    if totals is None:
        return dict.fromkeys(columns)
    bounds = np.percentile(100 * totals[:, 1:] / totals[:, :1], [2.5, 97.5], axis=0)
    return dict(zip(columns, bounds.T.tolist(), strict=True))


def resampled_totals(
    columns: Sequence[np.ndarray], videos: Sequence[Hashable]
) -> np.ndarray | None:
    """Return each column's total in each bootstrap draw of the videos, or None if there is only one video."""
    numbers = {video: number for number, video in enumerate(dict.fromkeys(videos))}
    count = len(numbers)
    if count < 2:
        return None

    owners = np.array([numbers[video] for video in videos])
    sums = np.stack([np.bincount(owners, values) for values in columns])

    rng = np.random.default_rng(0)
    draws = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
    )
    return np.array([sums @ times_drawn for times_drawn in draws])


def roc_auc(right: ArrayLike, scores: ArrayLike) -> float | None:
    """The chance that a right answer scores above a wrong one. It takes both kinds."""
    if len(np.unique(right)) < 2:
        return None
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(right, scores))
