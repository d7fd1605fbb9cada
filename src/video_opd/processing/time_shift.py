"""Other views of a decoded video: shifted in time, zoomed in on an event, or with events marked."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import Span, intersection
from video_opd.video.decoding import FramePlan, FramePlanner, Video

_TOLERANCE = 0.06  # seconds; a frame may stand for a time that is 50 ms before it
_DECIMALS = 6  # rounding to these removes the noise that subtracting times leaves
_MIN_ZOOM_MARGIN = 1.0  # seconds
_BLANK_GREY = 120  # of 255; models take darker frames for a part of a dark scene
_RED = (255, 0, 0)
_BORDERS_PER_SIDE = 16  # a mark's border takes this part of a frame's shorter side


class TimeShift(NamedTuple):
    """A window of a video, whose times count from its own start.

    A window that runs past the video's end wraps around to its start. So a shift can move every
    moment, and lose none.
    """

    start: float
    length: float
    duration: float  # of the whole video

    def cut(self, video: Video, group: int = 1) -> Video:
        """Return the window's frames, at least one, for a model that takes `group` at a time."""
        frame_count = len(video.times)

        # A short last group repeats its last frame, so that no group lies across the seam.
        padding = 0
        if self.start + self.length > self.duration + _TOLERANCE:
            padding = -frame_count % group
        frame_indices = np.minimum(np.arange(frame_count + padding), frame_count - 1)

        # Frames from before the window's start come after the video's end.
        times = np.array(video.times)[frame_indices] - self.start
        is_wrapped = times < -_TOLERANCE
        times[is_wrapped] += self.duration
        order = np.argsort(is_wrapped, kind="stable")

        # A window as long as the video keeps every frame, even one at the very end.
        if self.length < self.duration:
            count_inside = int((times < self.length - _TOLERANCE).sum())
            order = order[: max(1, count_inside)]

        local_times = times[order].clip(0, self.length).round(_DECIMALS)
        frames = video.frames[frame_indices[order]]
        return Video(frames, local_times.tolist(), self.length)

    def to_local_time(self, span: Span) -> Span | None:
        """Return a span in the window's time, or None unless the window holds it in one piece."""
        # With the tolerance, a span that starts just before the window does not wrap around.
        start = (span.start - self.start + _TOLERANCE) % self.duration - _TOLERANCE
        # A label may end after its video.
        end = start + min(span.end, self.duration) - span.start
        if not start < end <= self.length + _TOLERANCE:
            return None

        start = max(start, 0.0)
        end = min(end, self.length)
        return Span(round(start, _DECIMALS), round(end, _DECIMALS))

    def spans_in_local_time(self, spans: Sequence[Span]) -> tuple[Span, ...]:
        """Return those of the spans that the window holds, in its own time."""
        local_spans = []
        for span in spans:
            local_span = self.to_local_time(span)
            if local_span is not None:
                local_spans.append(local_span)
        return tuple(local_spans)

    def holds(self, spans: Sequence[Span]) -> bool:
        """Return whether the window holds each of the spans in one piece."""
        return all(self.to_local_time(span) is not None for span in spans)


class HalfShift(NamedTuple):
    """One half of a video, moved to the other half's place. Blank frames fill its own place.

    This moves the edges of an event that is too long for a cyclic shift, even one that fills the
    video. It also keeps the order of what it shows.
    """

    shown: Span  # in the video's own time; it begins or ends with the video
    duration: float  # of the whole video

    @property
    def is_first(self) -> bool:
        """Whether it shows the video's first half."""
        return self.shown.start == 0

    @property
    def blank(self) -> Span:
        """The blank stretch, in the shifted video's time."""
        if self.is_first:
            return Span(0, self.duration - self.shown.length)
        return Span(self.shown.length, self.duration)

    def cut(self, video: Video, group: int = 1) -> Video:
        """Return the shifted video, for a model that takes `group` frames at a time."""
        middle = self.shown.end if self.is_first else self.shown.start
        swap = TimeShift(middle, self.duration, self.duration)
        swapped = swap.cut(_with_frame_at(video, middle), group)

        # After the swap, the video's first half comes last.
        seam = self.duration - middle - 10**-_DECIMALS
        is_from_first_half = np.array(swapped.times) >= seam
        is_hidden = is_from_first_half != self.is_first
        swapped.frames[is_hidden] = _BLANK_GREY
        return swapped

    def spans_in_video_time(self, spans: Sequence[Span]) -> list[Span]:
        """Return the parts of the shifted video's spans that show footage, in their own time."""
        offset = -self.blank.length if self.is_first else self.blank.length

        pieces = []
        for span in spans:
            piece = intersection(span.shifted(offset), self.shown)
            if piece:
                pieces.append(piece)
        return pieces


def cyclic_shifts(video: Video, group: int) -> list[TimeShift]:
    """Return the shifts that begin the whole video at each later `group` of frames.

    These leave every group as it was, so its vision features can be reused.
    """
    shifts = []
    for start in video.times[group::group]:
        if start < video.duration - _TOLERANCE:
            shifts.append(TimeShift(start, video.duration, video.duration))
    return shifts


def zoomed_plan(
    plan_frames: FramePlanner, span: Span, duration: float, size: tuple[int, int]
) -> FramePlan:
    """Return a plan that spends the whole token budget near one span.

    Frames keep the video's own times, so that an answer means the same as without the zoom.
    """
    # The zoom shows half the span's length on either side of it.
    margin = max(_MIN_ZOOM_MARGIN, (span.end - span.start) / 2)
    start = max(0.0, min(span.start, duration) - margin)
    end = min(span.end + margin, duration)

    plan = plan_frames(end - start, size)
    video_times = tuple(start + time for time in plan.times)
    return replace(plan, times=video_times)


def marked(video: Video, *spans: Span) -> Video:
    """Return the video with a red border on each span's frames, or else on its nearest frame."""
    times = np.array(video.times)

    is_marked = np.zeros(len(times), bool)
    for span in spans:
        # Each frame's distance from the span, which is negative inside it.
        before_start = span.start - _TOLERANCE - times
        after_end = times - span.end + _TOLERANCE
        distances = np.maximum(before_start, after_end)
        is_marked |= distances <= max(0.0, distances.min())

    frames = video.frames.copy()  # frames × height × width × 3
    shorter_side = min(frames.shape[1:3])
    border = max(1, shorter_side // _BORDERS_PER_SIDE)
    frames[is_marked, :border] = _RED
    frames[is_marked, -border:] = _RED
    frames[is_marked, :, :border] = _RED
    frames[is_marked, :, -border:] = _RED
    return Video(frames, video.times, video.duration)


def _with_frame_at(video: Video, time: float) -> Video:
    """Return the video with a frame that begins at `time`, which repeats the one on screen."""
    index = max(0, bisect_right(video.times, time + _TOLERANCE) - 1)
    if video.times[index] >= time - _TOLERANCE:
        return video

    frames = np.insert(video.frames, index + 1, video.frames[index], axis=0)
    return Video(frames, sorted([*video.times, time]), video.duration)
