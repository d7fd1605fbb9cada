"""Film strips: a row of small frames that shows a whole video at a glance."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from video_opd.utils.data_urls import jpeg_data_url
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode

_FRAME_COUNT = 10
_CELL_WIDTH = 96  # in pixels, of the room for one frame
_MAX_HEIGHT = 64
_BACKGROUND_GREY = 24
_DECODING_THREADS = 4


@dataclass(frozen=True)
class FilmStrip:
    """A video's strip, and the time that it spans."""

    url: str  # a JPEG picture in a data URL
    duration: float


def make_film_strips(clips: Sequence[ClipRef]) -> dict[ClipRef, FilmStrip]:
    """Return a strip for each of the clips that can be read, in their order."""
    strips = {}
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        for clip, strip in zip(clips, pool.map(_film_strip, clips), strict=True):
            if strip:
                strips[clip] = strip
    return strips


def _film_strip(clip: ClipRef) -> FilmStrip | None:
    try:
        (video,) = decode(clip, [_plan_frames])
    except (VideoError, OSError):
        # A report is often written on another machine than the one that has the videos.
        return None

    # Each frame is centred in a cell of one width, so that a time is at the same place in every
    # strip as in the bars under it.
    _, height, width, _ = video.frames.shape
    left = (_CELL_WIDTH - width) // 2
    right = left + width
    cells = np.full((height, _FRAME_COUNT, _CELL_WIDTH, 3), _BACKGROUND_GREY, np.uint8)
    cells[:, :, left:right] = video.frames.swapaxes(0, 1)

    # (height, frames, cell width, 3) -> (height, frames * cell width, 3)
    picture = cells.reshape(height, -1, 3)
    return FilmStrip(jpeg_data_url(picture, quality=80), video.duration)


def _plan_frames(duration: float, size: tuple[int, int]) -> FramePlan:
    # Each frame is from the middle of the stretch that it stands for.
    times = []
    for index in range(_FRAME_COUNT):
        times.append((index + 0.5) * duration / _FRAME_COUNT)

    width, height = size
    scale = min(_CELL_WIDTH / width, _MAX_HEIGHT / height)
    scaled_width = max(2, round(width * scale))
    scaled_height = max(2, round(height * scale))

    # `even` fills every cell, by repeating frames if the video has too few.
    return FramePlan(tuple(times), (scaled_width, scaled_height), even=True)
