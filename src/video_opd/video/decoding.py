"""Reading a video: upright RGB frames, each with its true time."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from av.video.reformatter import VideoReformatter

from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError, VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import Container
from video_opd.video.frame_folder import FrameFolder

log = logging.getLogger(__name__)

_BT709 = 1  # FFmpeg's number for it


@dataclass(frozen=True)
class Video:
    frames: np.ndarray  # N × height × width × 3, uint8, upright
    times: list[float]  # when each frame appears, in seconds from the first frame
    duration: float


@dataclass(frozen=True)
class FramePlan:
    """The frames that one model wants of one video."""

    times: tuple[float, ...]
    size: tuple[int, int]  # width, height
    # A model that knows only the rate needs a frame at every planned time, even if that repeats one.
    even: bool = False


VideoReader = Container | FrameFolder
FramePlanner = Callable[[float, tuple[int, int]], FramePlan]  # from the video's duration and size


def read_video(
    path: str | os.PathLike[str],
    fps: float = 2.0,
    *,
    clip: tuple[float, float] | None = None,
    frame_rate: float | None = None,
) -> Video:
    """The frames on screen `fps` times a second, at their full size. No frame comes twice.

    With `clip`, only that part is read, and times count from its start. A folder of pictures needs
    the `frame_rate` at which they were taken.
    """
    if clip and not 0 <= clip[0] < clip[1]:
        raise UserError(f"A clip needs a start of 0 or more and a later end, not {clip}.")
    if not 0 < fps < math.inf:
        raise UserError(f"fps must be above 0, not {fps}.")

    def plan(duration: float, size: tuple[int, int]) -> FramePlan:
        rate = min(fps, 1000.0)  # no container tells frames apart more finely
        check_room(frame_count(duration, rate), size, path)
        return FramePlan(tuple(index / rate for index in range(frame_count(duration, rate))), size)

    return decode(ClipRef(Path(path), Span(*clip) if clip else None, frame_rate), [plan])[0]


def frame_count(duration: float, fps: float) -> int:
    """How many of the times 0, 1/fps, 2/fps... lie inside the video."""
    return max(1, math.ceil(min(max(duration - 1e-3, 0) * fps, 1e15)))


def open_clip(footage: ClipRef) -> VideoReader:
    path, clip, frame_rate = footage
    if path.is_dir():
        return FrameFolder(path, clip, frame_rate)
    if not path.is_file():
        raise VideoError(f"There is no video file at {path}. Only local files are read.")
    return Container(path, clip)


def duration_of(footage: ClipRef) -> float:
    with closing(open_clip(footage)) as source:
        return source.duration


def decode(footage: ClipRef, planners: Sequence[FramePlanner]) -> list[Video]:
    """Decodes once, and gives each planner its own frames. Only those frames are held in memory."""
    with closing(open_clip(footage)) as source:
        plans = [planner(source.duration, source.size) for planner in planners]
        reels = {plan: _Reel(plan, source) for plan in plans}
        times = sorted({time for plan in plans for time in plan.times})
        for wanted, (shown, frame) in zip(times, source.frames_at(times), strict=True):
            for reel in reels.values():
                reel.offer(wanted, shown, frame)
    warn_of_damage(source)
    videos = {
        plan: Video(reel.frames[: len(reel.times)], reel.times, source.duration)
        for plan, reel in reels.items()
    }
    return [videos[plan] for plan in plans]


def warn_of_damage(source: VideoReader) -> None:
    if source.damage:
        log.warning(
            "%s is damaged or cut off: %s. Using what can be read.", source.path, source.damage
        )


def check_room(count: int, size: tuple[int, int], path: object) -> None:
    if (needed := 3 * count * size[0] * size[1]) > 1e8 and needed > (
        free := psutil.virtual_memory().available
    ):
        raise VideoError(
            f"{count:,} frames of {path} at {size[0]}×{size[1]} would take {needed / 1e9:,.0f} GB, and "
            f"{free / 1e9:.0f} GB are free. Take fewer frames a second, or a clip."
        )


class Scaler:
    """Makes a source's frames upright RGB of one size. It scales them while they are still in the decoder's format."""

    def __init__(self, source: VideoReader, size: tuple[int, int]) -> None:
        self._path, self._turns = source.path, source.quarter_turns
        self._stored_size = size[::-1] if source.quarter_turns % 2 else size
        self._scaler, self._across = VideoReformatter(), -1 if source.mirrored else 1
        self._colours: dict[str, Any] = (
            {"dst_color_trc": _BT709, "dst_color_primaries": _BT709} if source.is_hdr else {}
        )

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        try:
            rgb = self._scaler.reformat(
                frame,
                *self._stored_size,
                "rgb24",
                interpolation="BICUBIC",
                threads=1,
                **self._colours,
            )
        except av.FFmpegError as error:
            raise VideoError(
                f"{self._path} has a frame that cannot be made RGB ({error.strerror})."
            ) from None
        return np.rot90(rgb.to_ndarray(), self._turns)[:, :: self._across]


class _Reel:
    """Collects one plan's frames."""

    def __init__(self, plan: FramePlan, source: VideoReader) -> None:
        check_room(len(plan.times), plan.size, source.path)
        self.frames = np.empty((len(plan.times), *plan.size[::-1], 3), np.uint8)
        self.times: list[float] = []
        self._wanted, self._even, self._scale = (
            set(plan.times),
            plan.even,
            Scaler(source, plan.size),
        )

    def offer(self, wanted: float, shown: float, frame: av.VideoFrame) -> None:
        time = wanted if self._even else shown
        if wanted in self._wanted and not (self.times and time <= self.times[-1]):
            self.frames[len(self.times)] = self._scale(frame)
            self.times.append(time)
