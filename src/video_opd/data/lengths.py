"""This module estimates how long the data's videos and events are, and opens few videos for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from video_opd.data.samples import Sample, group_by_video

_MAX_VIDEOS_OPENED = 100

# The very shortest event may be a slip of the labeller's, so a percentile stands for it.
_SHORT_EVENT_PERCENTILE = 10


@dataclass(frozen=True)
class Lengths:
    """The lengths, in seconds, of the data's videos and of its labelled events."""

    videos: list[float]
    events: list[float]

    @property
    def longest_video(self) -> float:
        """The longest video's length, or 0 if none is known."""
        return max(self.videos, default=0.0)

    @property
    def typical_video(self) -> float:
        """The videos' median length. Some length must be known."""
        return float(np.median(self.videos))

    @property
    def short_event(self) -> float | None:
        """The length that nine in ten events exceed, if any is labelled."""
        if not self.events:
            return None
        return float(np.percentile(self.events, _SHORT_EVENT_PERCENTILE))

    @property
    def typical_event(self) -> float | None:
        """The events' median length, if any is labelled."""
        if not self.events:
            return None
        return float(np.median(self.events))


def measure_lengths(samples: Sequence[Sample]) -> Lengths:
    """Return the lengths of the samples' videos and of their labelled events."""
    event_lengths = []
    for sample in samples:
        for span in sample.spans:
            if span.length > 0:
                event_lengths.append(span.length)
    return Lengths(_video_lengths(samples), event_lengths)


def _video_lengths(samples: Sequence[Sample]) -> list[float]:
    """Return the videos' lengths, after opening some of those whose length no row states."""
    # FFmpeg loads only when there is something to measure.
    from video_opd.data.loading import measure_durations

    groups = group_by_video(samples)
    video_lengths = []
    unmeasured = []
    for group in groups:
        first = group[0]
        if first.duration:
            video_lengths.append(first.duration)
        elif first.path:
            unmeasured.append(first)

    # Each video that is opened stands for the `stride` videos around it.
    stride = max(1, math.ceil(len(unmeasured) / _MAX_VIDEOS_OPENED))
    if unmeasured:
        durations = measure_durations(unmeasured[::stride])
        video_lengths += list(durations.values()) * stride

    # A video lasts at least until its last label ends, which shows a long one that was not opened.
    if not video_lengths:
        for group in groups:
            if _has_spans(group):
                video_lengths.append(_last_label_end(group))
    elif stride > 1 and _has_spans(samples):
        video_lengths.append(_last_label_end(samples))
    return video_lengths


def _has_spans(samples: Sequence[Sample]) -> bool:
    return any(sample.spans for sample in samples)


def _last_label_end(samples: Sequence[Sample]) -> float:
    ends = []
    for sample in samples:
        for span in sample.spans:
            ends.append(span.end)
    return max(ends)
