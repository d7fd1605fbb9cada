"""A long video, decoded once from front to back. Only the frames of the latest windows are held."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import Span
from video_opd.video.decoding import (
    FramePlanner,
    Video,
    VideoReader,
    check_free_memory,
    frame_count,
)
from video_opd.video.scaling import Scaler
from video_opd.video.unread import unread_within

# Frames that are held beyond the stated time, since dividing that by a grid's step rounds down.
_SPARE_FRAMES = 2


class FrameGrid(NamedTuple):
    """Evenly spaced frames through a whole video. A window is some of them in a row."""

    window_seconds: float
    frames_per_window: int
    step: float  # seconds from one frame to the next
    total: int  # frames in the whole video
    duration: float  # of the whole video
    size: tuple[int, int]  # width, height
    even: bool  # as in `FramePlan`

    @classmethod
    def for_video(cls, source: VideoReader, length: float, planner: FramePlanner) -> "FrameGrid":
        """Return the grid whose windows get the frames that a video of their length would."""
        plan = planner(length, source.size)
        step = plan.times[1] if len(plan.times) > 1 else length
        total = frame_count(source.duration, 1 / step)

        return cls(
            window_seconds=length,
            frames_per_window=min(len(plan.times), total),
            step=step,
            total=total,
            duration=source.duration,
            size=plan.size,
            even=plan.even,
        )

    @property
    def last_start(self) -> int:
        """The index of the last window's first frame."""
        # The last window is as long as the others, since a model may know only one length.
        return self.total - self.frames_per_window

    def span(self, first: int) -> Span:
        """Return the time that a window covers, given the index of its first frame."""
        start = first * self.step
        end = round(start + self.window_seconds, 6)
        if first == self.last_start:
            end = self.duration
        return Span(round(start, 6), end)


class _HeldFrame(NamedTuple):
    """A frame that later windows may still need."""

    time: float  # in the whole video
    pixels: np.ndarray  # (height, width, 3)


class WindowStream:
    """Gives windows on several grids from one pass of the decoder, which never goes back."""

    def __init__(
        self, source: VideoReader, grids: Sequence[FrameGrid], since: float, held_seconds: float
    ) -> None:
        """Begin at the time `since`, and hold the frames of the last `held_seconds` seconds."""
        self._source = source
        self._held_seconds = held_seconds
        self._scalers: dict[FrameGrid, Scaler] = {}
        self._frames: dict[FrameGrid, dict[int, _HeldFrame]] = {}  # by their indices in the grid
        self._next_indices: dict[FrameGrid, int] = {}

        times_by_grid = []
        for grid in grids:
            held_count = int(held_seconds / grid.step)
            check_free_memory(held_count, grid.size, source.path)
            first_index = max(0, int(since / grid.step) - 1)

            self._scalers[grid] = Scaler(source, grid.size)
            self._frames[grid] = {}
            self._next_indices[grid] = first_index
            indices = np.arange(first_index, grid.total)
            times_by_grid.append(indices * grid.step)

        # An array gives Python floats like a list, in a quarter of the memory.
        all_times = np.concatenate(times_by_grid)
        planned_times = array("d", np.unique(all_times))
        self._decoded = zip(planned_times, source.frames_at(planned_times), strict=True)

    def window(self, grid: FrameGrid, first: int) -> Video:
        """Return the window that begins at the grid's frame `first`, with times from its start."""
        end_index = first + grid.frames_per_window
        while self._next_indices[grid] < end_index:
            self._decode_next()

        span = grid.span(first)
        frames = []
        times: list[float] = []
        previous_time = None
        for index in range(first, end_index):
            frame = self._frames[grid][index]
            time = round(max(0.0, frame.time - span.start), 6)

            # If the grid is denser than the video's own frames, each is given once.
            if previous_time is None or time > previous_time:
                frames.append(frame.pixels)
                times.append(time)
            previous_time = time

        # What is missing after the video's end belongs to its last window.
        stop = math.inf if first == grid.last_start else span.end
        unread = unread_within(self._source.unread, span.start, stop)
        return Video(
            frames=np.stack(frames),
            times=times,
            duration=round(span.length, 6),
            unread=unread,
            remarks=self._source.remarks,
        )

    def _decode_next(self) -> None:
        """Decode the frame at the next planned time, and give it to each grid with that time."""
        planned_time, shown = next(self._decoded)

        for grid, frames in self._frames.items():
            # The floats can be compared exactly, since the planned times are the same products.
            index = self._next_indices[grid]
            if index >= grid.total or index * grid.step != planned_time:
                continue

            time = planned_time if grid.even else shown.time
            pixels = self._scalers[grid].to_rgb(shown.frame)
            frames[index] = _HeldFrame(time, pixels)
            self._next_indices[grid] += 1

            held_count = int(self._held_seconds / grid.step) + _SPARE_FRAMES
            frames.pop(index - held_count, None)
