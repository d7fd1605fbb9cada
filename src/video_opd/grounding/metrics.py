"""Means over samples, with intervals from resampling videos."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

# The IoUs at which recall is reported.
THRESHOLDS = (0.3, 0.5, 0.7)

# The heading of each metric, by its stored key.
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

# For each metric, an array that holds each sample's score from 0 to 1.
Columns = dict[str, np.ndarray]


def grounding_columns(ious: Sequence[float]) -> Columns:
    """Return each sample's IoU, and for each threshold a 1 where the sample reaches it."""
    values = np.array(ious, dtype=float)

    columns = {"miou": values}
    for threshold in THRESHOLDS:
        # There is no tolerance: the official scripts have none, and one would move their figures.
        columns[f"r@{threshold}"] = (values >= threshold).astype(float)
    return columns


def means(columns: Columns) -> dict[str, float]:
    """Return the mean of each column, in percent."""
    percentages = {}
    for name, values in columns.items():
        percentages[name] = 100 * float(values.mean())
    return percentages


def intervals(columns: Columns, videos: Sequence[Hashable]) -> dict[str, list[float] | None]:
    """Return the 95% bootstrap interval of each mean, in percent, or None if there is one video.

    `videos` names each sample's video. Queries about one video stand or fall together, so it is
    videos that are resampled.
    """
    # The total of a column of ones is the number of samples in a resample.
    ones = np.ones(len(videos))
    totals = resampled_totals([ones, *columns.values()], videos)
    if totals is None:
        return dict.fromkeys(columns)

    sample_counts = totals[:, :1]  # (resamples, 1)
    resampled_means = 100 * totals[:, 1:] / sample_counts  # (resamples, columns)
    bounds = np.percentile(resampled_means, [2.5, 97.5], axis=0)  # (2, columns)
    return dict(zip(columns, bounds.T.tolist(), strict=True))


def resampled_totals(
    columns: Sequence[np.ndarray], videos: Sequence[Hashable]
) -> np.ndarray | None:
    """Return each column's total in each resample of the videos, or None if there is one video."""
    index_by_video: dict[Hashable, int] = {}
    video_indices = []
    for video in videos:
        if video not in index_by_video:
            index_by_video[video] = len(index_by_video)
        video_indices.append(index_by_video[video])

    video_count = len(index_by_video)
    if video_count < 2:
        return None

    # With weights, `bincount` adds up a column's values for each video.
    column_totals = []
    for column in columns:
        column_totals.append(np.bincount(video_indices, weights=column))
    totals_by_video = np.stack(column_totals)  # (columns, videos)

    # The seed is fixed, so that the same predictions always get the same interval.
    rng = np.random.default_rng(0)
    totals = []
    for _ in range(_RESAMPLES):
        drawn_videos = rng.integers(video_count, size=video_count)
        times_drawn = np.bincount(drawn_videos, minlength=video_count)
        totals.append(totals_by_video @ times_drawn)
    return np.array(totals)  # (resamples, columns)


def roc_auc(right: ArrayLike, scores: ArrayLike) -> float | None:
    """Return the chance that a right answer outscores a wrong one, or None unless both occur."""
    if len(np.unique(right)) < 2:
        return None

    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(right, scores))
