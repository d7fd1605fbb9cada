"""Scoring rankings of an archive, with paired intervals from resampling its recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from video_opd.data.samples import Sample
from video_opd.retrieval.hits import Hit
from video_opd.utils.files import JsonObject

_MIN_IOU = 0.5
_RESAMPLES = 2000


@dataclass(frozen=True)
class HeldOut:
    """The true events, with at most one for a query in a video, and each video's recording."""

    events: Sequence[Sample]
    group_of_video: Mapping[str, str]

    @property
    def groups(self) -> list[str]:
        """The recordings, in the order of the columns of the weights."""
        return sorted(set(self.group_of_video.values()))

    def weights_of(self, videos: Sequence[str], group_weights: np.ndarray) -> np.ndarray:
        """Return how often each of these videos is in each resample: (resamples, videos)."""
        groups = self.groups
        columns = [groups.index(self.group_of_video[video]) for video in videos]
        return group_weights[:, columns]


def compare(
    hits_by_name: Mapping[str, Sequence[Hit]], held_out: HeldOut, rivals: Sequence[str]
) -> JsonObject:
    """Return each ranking's scores in percent, and its lead over each rival, with 95% intervals."""
    # The first row takes every recording once. The others are the same for every ranking.
    group_count = len(held_out.groups)
    chances = np.full(group_count, 1 / group_count)
    resamples = np.random.default_rng(0).multinomial(group_count, chances, _RESAMPLES)
    weights = np.vstack([np.ones(group_count), resamples])

    results: JsonObject = {name: {} for name in hits_by_name}
    for metric, measure in (("ap50", average_precision), ("miou", mean_iou)):
        values = {name: measure(hits, held_out, weights) for name, hits in hits_by_name.items()}
        for name, own_values in values.items():
            leads = {}
            for rival in rivals:
                if rival != name:
                    leads[f"over {rival}"] = _summary(own_values - values[rival])
            results[name][metric] = {"score": _summary(own_values), **leads}
    return results


def average_precision(hits: Sequence[Hit], held_out: HeldOut, weights: np.ndarray) -> np.ndarray:
    """Return, for each resample, the mean over the queries of the average precision at IoU 0.5."""
    precisions = []
    for query in sorted({event.query for event in held_out.events}):
        unfound = {str(event.path): event for event in held_out.events if event.query == query}
        event_counts = held_out.weights_of(list(unfound), weights).sum(axis=1)

        # An event counts once, for its best-ranked hit.
        ranked = [hit for hit in hits if hit.query == query]
        is_right = np.zeros(len(ranked))
        for rank, hit in enumerate(ranked):
            if hit.video in unfound and unfound[hit.video].iou([hit.span]) >= _MIN_IOU:
                is_right[rank] = 1
                del unfound[hit.video]

        counts = held_out.weights_of([hit.video for hit in ranked], weights)  # (resamples, hits)
        right_counts = counts * is_right
        precision_at_rank = right_counts.cumsum(axis=1) / counts.cumsum(axis=1).clip(min=1)
        precisions.append((precision_at_rank * right_counts).sum(axis=1) / event_counts.clip(min=1))
    return np.mean(precisions, axis=0)


def mean_iou(hits: Sequence[Hit], held_out: HeldOut, weights: np.ndarray) -> np.ndarray:
    """Return, for each resample, the events' mean IoU with the best-ranked hit in their videos."""
    ious = []
    for event in held_out.events:
        question = (str(event.path), event.query)
        ious.append(event.iou([hit.span for hit in hits if (hit.video, hit.query) == question]))

    counts = held_out.weights_of([str(event.path) for event in held_out.events], weights)
    return counts @ np.array(ious) / counts.sum(axis=1).clip(min=1)


def _summary(values: np.ndarray) -> str:
    low, high = np.percentile(100 * values[1:], [2.5, 97.5])
    return f"{100 * values[0]:.1f} ({low:.1f} to {high:.1f})"
