"""A window of a video: a part of one decode, with its times counted from its own start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import Span
from video_opd.video.decoding import FramePlan, FramePlanner, Video

_ROUNDING = 0.06  # seconds; a frame may stand for a time that is 50 ms before it
_MARK = (255, 0, 0)


class TimeShift(NamedTuple):
    """One that runs past the video's end goes on from its start. So it can move every moment, and lose none."""

    start: float
    length: float
    duration: float  # of the whole video

    def cut(self, video: Video, group: int = 1) -> Video:
        """It has at least one frame. A last `group` that is short is filled up, so that none lies across the seam."""
        spare = (
            -len(video.times) % group if self.start + self.length > self.duration + _ROUNDING else 0
        )
        sources = np.minimum(np.arange(len(video.times) + spare), len(video.times) - 1)
        times = np.array(video.times)[sources] - self.start
        around = times < -_ROUNDING
        times[around] += self.duration
        order = np.argsort(around, kind="stable")
        end = np.inf if self.length >= self.duration else self.length - _ROUNDING
        kept = order[: max(1, int((times < end).sum()))]
        return Video(
            video.frames[sources[kept]],
            times[kept].clip(0, self.length).round(6).tolist(),
            self.length,
        )

    def to_local_time(self, span: Span) -> Span | None:
        """A span of the video in the window's time, or None if the window does not hold it in one piece."""
        start = (span.start - self.start + _ROUNDING) % self.duration - _ROUNDING
        end = start + min(span.end, self.duration) - span.start
        if not start < end <= self.length + _ROUNDING:
            return None
        return Span(round(max(start, 0.0), 6), round(min(end, self.length), 6))

    def spans_in_local_time(self, spans: Sequence[Span]) -> tuple[Span, ...]:
        return tuple(filter(None, map(self.to_local_time, spans)))

    def holds(self, spans: Sequence[Span]) -> bool:
        return all(map(self.to_local_time, spans))


def cyclic_shifts(video: Video, group: int) -> list[TimeShift]:
    """The whole video, begun at each later group of frames. So groups, and their features, stay as they were."""
    starts = video.times[group::group]
    return [
        TimeShift(start, video.duration, video.duration)
        for start in starts
        if start < video.duration - _ROUNDING
    ]


def around(span: Span, duration: float) -> TimeShift:
    """A span with half its length on either side, or at least a second."""
    margin = max(1.0, (span.end - span.start) / 2)
    start = max(0.0, min(span.start, duration) - margin)
    return TimeShift(start, min(span.end + margin, duration) - start, duration)


def zoomed_plan(
    plan_frames: FramePlanner, span: Span, duration: float, size: tuple[int, int]
) -> FramePlan:
    """Return a plan that spends the whole token budget near one span.

    Frames keep the video's own times, so that an answer means the same as without the zoom.
    """
    window = around(span, duration)
    plan = plan_frames(window.length, size)
    return replace(plan, times=tuple(window.start + time for time in plan.times))


def marked(video: Video, *spans: Span) -> Video:
    """With a red border on the frames inside each span, or else on the nearest."""
    frames, times = video.frames.copy(), np.array(video.times)
    aways = (
        np.maximum(span.start - _ROUNDING - times, times - span.end + _ROUNDING) for span in spans
    )
    inside = np.any([away <= max(0.0, away.min()) for away in aways], axis=0)
    width = max(1, min(frames.shape[1:3]) // 16)
    for frame in (frames[place] for place in np.flatnonzero(inside)):
        frame[:width] = frame[-width:] = frame[:, :width] = frame[:, -width:] = _MARK
    return Video(frames, video.times, video.duration)
