"""Reading the frames of a clip that are worth embedding: those that show a change. No torch."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from PIL import Image

from video_opd.grounding.spans import Span
from video_opd.retrieval.manifest import Embedding
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import frame_count, open_clip
from video_opd.video.scaling import Scaler

# Frames are compared as the mean colours of a grid's cells, in which a sensor's noise averages out.
_GRID_SIDE = 56
_MIN_CELL_CHANGE = 10  # of 255 levels, in some channel
# This is 0.4% of the picture. A burned-in clock changes less, and an encoder would hardly notice.
_MIN_CHANGED_CELLS = 12


class Stretch(NamedTuple):
    """A part of a clip that one embedded frame stands for."""

    frame_index: int  # among the frames that were given out
    span: Span


class ChangedFrames:
    """The frames of one clip that differ from the one given before, and the time each stands for.

    The clip is divided into steps of 1/fps, and each step is judged by the frame at its middle.
    """

    def __init__(self, clip: ClipRef, embedding: Embedding, size: tuple[int, int]) -> None:
        self.reader = open_clip(clip)
        self._size = size
        self._skips_unchanged = embedding.skip_unchanged

        duration = self.reader.duration
        step_count = frame_count(duration, embedding.fps)
        self._edges = np.append(np.arange(step_count) / embedding.fps, duration)
        self._middles = (self._edges[:-1] + self._edges[1:]) / 2
        self._frame_of_step: list[int] = []

    def __iter__(self) -> Iterator[np.ndarray]:
        """Decode the clip, and yield each frame to embed as (height, width, 3)."""
        scaler = Scaler(self.reader, self._size)
        frame_index = -1
        reference = None

        for shown in self.reader.frames_at(self._middles.tolist()):
            pixels = scaler.to_rgb(shown.frame)
            cells = _cell_colours(pixels)

            # The reference is the last frame given, so that a slow change adds up until it counts.
            is_new = reference is None or _has_changed(reference, cells)
            if is_new or not self._skips_unchanged:
                frame_index += 1
                reference = cells
                yield pixels
            self._frame_of_step.append(frame_index)

    def stretches(self) -> list[Stretch]:
        """Return what each frame stands for, once all are read. None stands for unread footage."""
        frame_of_step = np.array(self._frame_of_step)
        no_frame = -1
        for start, end in self.reader.unread:
            is_unread = (start <= self._middles) & (self._middles < end)
            frame_of_step[is_unread] = no_frame

        stretches = []
        first_step = 0
        for frame_index, steps in groupby(frame_of_step.tolist()):
            next_step = first_step + len(list(steps))
            if frame_index != no_frame:
                span = Span(float(self._edges[first_step]), float(self._edges[next_step]))
                stretches.append(Stretch(frame_index, span))
            first_step = next_step
        return stretches


def _cell_colours(pixels: np.ndarray) -> np.ndarray:
    """Return the mean colour of each cell, as (side, side, 3)."""
    grid = Image.fromarray(pixels).resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BOX)
    return np.asarray(grid, dtype=np.int16)


def _has_changed(reference: np.ndarray, cells: np.ndarray) -> bool:
    change = np.abs(cells - reference).max(axis=-1)
    changed_count = int(np.count_nonzero(change >= _MIN_CELL_CHANGE))
    return changed_count >= _MIN_CHANGED_CELLS
