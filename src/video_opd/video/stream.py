"""A long video, decoded once as it goes by. Only the frames of the latest windows are held."""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import Span
from video_opd.video.decoding import (
    FramePlanner,
    Scaler,
    Video,
    VideoReader,
    check_room,
    frame_count,
)


class Grid(NamedTuple):
    """Evenly spaced frames through a whole video, of which any few in a row are a window."""

    length: float  # of a window
    frames: int  # in a window
    step: float
    total: int
    duration: float
    size: tuple[int, int]
    even: bool

    @classmethod
    def of(cls, source: VideoReader, length: float, planner: FramePlanner) -> "Grid":
        """A window gets the frames that a video of its length would."""
        plan = planner(length, source.size)
        step = plan.times[1] if len(plan.times) > 1 else length
        total = frame_count(source.duration, 1 / step)
        return cls(
            length, min(len(plan.times), total), step, total, source.duration, plan.size, plan.even
        )

    @property
    def last(self) -> int:
        """The first frame of the last window, which is as long as the others, since a model may know one length."""
        return self.total - self.frames

    def span(self, first: int) -> Span:
        start = first * self.step
        return Span(
            round(start, 6), self.duration if first == self.last else round(start + self.length, 6)
        )


class Stream:
    def __init__(
        self, source: VideoReader, grids: Sequence[Grid], since: float, held: float
    ) -> None:
        """It begins at `since`, and holds the frames of the last `held` seconds."""
        self._scalers = {grid: Scaler(source, grid.size) for grid in grids}
        self._frames: dict[Grid, dict[int, tuple[float, np.ndarray]]] = {grid: {} for grid in grids}
        self._next, self._held = {grid: max(0, int(since / grid.step) - 1) for grid in grids}, held
        for grid in grids:
            check_room(int(held / grid.step), grid.size, source.path)
        wanted = np.concatenate(
            [np.arange(first, grid.total) * grid.step for grid, first in self._next.items()]
        )
        times = array("d", np.unique(wanted))
        self._decoded = zip(times, source.frames_at(times), strict=True)

    def window(self, grid: Grid, first: int) -> Video:
        while self._next[grid] < first + grid.frames:
            self._decode()
        start, end = grid.span(first)
        shown, frames = zip(
            *(self._frames[grid][index] for index in range(first, first + grid.frames)), strict=True
        )
        times = [round(max(0.0, time - start), 6) for time in shown]
        kept = [0, *(at for at, (earlier, time) in enumerate(pairwise(times), 1) if time > earlier)]
        return Video(
            np.stack([frames[at] for at in kept]), [times[at] for at in kept], round(end - start, 6)
        )

    def _decode(self) -> None:
        wanted, (shown, frame) = next(self._decoded)
        for grid, frames in self._frames.items():
            if (index := self._next[grid]) < grid.total and index * grid.step == wanted:
                frames[index] = wanted if grid.even else shown, self._scalers[grid](frame)
                frames.pop(index - int(self._held / grid.step) - 2, None)
                self._next[grid] += 1
