"""Reading a video into upright RGB frames, each with its true time."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError, VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import Container, TimedFrame
from video_opd.video.frame_folder import FrameFolder
from video_opd.video.scaling import Scaler
from video_opd.video.track import TIME_TOLERANCE
from video_opd.video.unread import describe_unread

log = logging.getLogger(__name__)

_MAX_FPS = 1000.0  # no container tells frames apart more finely
_MAX_FRAME_COUNT = 1e15  # keeps the count finite, whatever length a file claims
_MAX_UNCHECKED_BYTES = 1e8  # frames up to this size are not worth asking for the free memory


@dataclass(frozen=True)
class Video:
    """Decoded frames, with their times."""

    frames: np.ndarray  # (frames, height, width, 3), uint8, upright
    times: list[float]  # the time that each frame stands for, in seconds from the first frame
    duration: float
    unread: tuple[Span, ...] = ()  # the stretches that the file should hold and that were not read
    remarks: tuple[str, ...] = ()  # what had to be chosen or guessed in order to read it


@dataclass(frozen=True)
class FramePlan:
    """The frames that one model wants of one video."""

    times: tuple[float, ...]
    size: tuple[int, int]  # width, height

    # A model that knows only the rate needs a frame at every planned time, even a repeated one.
    even: bool = False


VideoReader = Container | FrameFolder

# A function from a video's duration and size to the frames that are wanted of it.
FramePlanner = Callable[[float, tuple[int, int]], FramePlan]


def read_video(
    path: str | os.PathLike[str],
    fps: float = 2.0,
    *,
    clip: tuple[float, float] | None = None,
    frame_rate: float | None = None,
) -> Video:
    """Return the frames on screen `fps` times a second, at their full size. No frame comes twice.

    With `clip`, only that part is read, and times count from its start. A folder of pictures needs
    the `frame_rate` at which they were taken, and so does a raw stream that states none.
    """
    if clip and not 0 <= clip[0] < clip[1]:
        raise UserError(f"A clip needs a start of 0 or more and a later end, not {clip}.")
    if not 0 < fps < math.inf:
        raise UserError(f"fps must be above 0, not {fps}.")

    def plan_frames(duration: float, size: tuple[int, int]) -> FramePlan:
        rate = min(fps, _MAX_FPS)
        count = frame_count(duration, rate)

        # This comes first, since even the list of times could be too large.
        check_free_memory(count, size, path)
        times = tuple(index / rate for index in range(count))
        return FramePlan(times, size)

    span = Span(*clip) if clip else None
    footage = ClipRef(Path(path), span, frame_rate)
    (video,) = decode(footage, [plan_frames], repeats_stills=False)
    return video


def frame_count(duration: float, fps: float) -> int:
    """Return how many of the times 0, 1/fps, 2/fps... lie inside a video. It is at least one."""
    # A duration that was rounded up to 3.001 s must not gain a frame at 3 s.
    inner_duration = max(duration - TIME_TOLERANCE, 0)
    count = math.ceil(min(inner_duration * fps, _MAX_FRAME_COUNT))
    return max(1, count)


def open_clip(footage: ClipRef, *, repeats_stills: bool = True) -> VideoReader:
    """Open a video file or a folder of frames. The caller closes it."""
    path, clip, frame_rate = footage
    if path.is_dir():
        return FrameFolder(path, clip, frame_rate, repeats_stills=repeats_stills)
    if not path.is_file():
        raise VideoError(f"There is no video file at {path}. Only local files are read.")
    return Container(path, clip, frame_rate, repeats_stills=repeats_stills)


def duration_of(footage: ClipRef) -> float:
    """Return the true length of a video or a clip, in seconds."""
    with closing(open_clip(footage)) as reader:
        return reader.duration


def decode(
    footage: ClipRef, planners: Sequence[FramePlanner], *, repeats_stills: bool = True
) -> list[Video]:
    """Decode a video once, and return each planner's frames. No others are held in memory.

    A model must see that a still picture stays, so that is given at every planned time.
    """
    with closing(open_clip(footage, repeats_stills=repeats_stills)) as reader:
        plans = [planner(reader.duration, reader.size) for planner in planners]

        # Equal plans, as a student's and a teacher's often are, share their frames.
        collectors = {}
        all_times: set[float] = set()
        for plan in dict.fromkeys(plans):
            collectors[plan] = _FrameCollector(plan, reader)
            all_times.update(plan.times)

        planned_times = sorted(all_times)
        shown_frames = reader.frames_at(planned_times)
        for planned_time, shown in zip(planned_times, shown_frames, strict=True):
            for collector in collectors.values():
                collector.offer(planned_time, shown)
    warn_of_damage(reader)

    videos = {}
    for plan, collector in collectors.items():
        videos[plan] = collector.to_video()
    return [videos[plan] for plan in plans]


def warn_of_damage(source: VideoReader) -> None:
    """Log a warning of what could not be read, and of what had to be chosen or guessed."""
    damage = describe_unread(source.unread)
    if damage:
        log.warning("%s is damaged or cut off: %s. Using the rest.", source.path, damage)
    for remark in source.remarks:
        log.warning("%s: %s", source.path, remark)


def check_free_memory(count: int, size: tuple[int, int], path: object) -> None:
    """Raise if `count` RGB frames of this size would not fit in memory. The error names `path`."""
    width, height = size
    needed_bytes = 3 * count * width * height
    if needed_bytes <= _MAX_UNCHECKED_BYTES:
        return

    free_bytes = psutil.virtual_memory().available
    if needed_bytes > free_bytes:
        needed_gb = needed_bytes / 1e9
        free_gb = free_bytes / 1e9
        raise VideoError(
            f"{count:,} frames of {path} at {width}×{height} would take "
            f"{needed_gb:,.0f} GB, and {free_gb:.0f} GB are free. "
            "Take fewer frames a second, or a clip."
        )


class _FrameCollector:
    """Keeps the frames of one plan, out of those that are decoded for all the plans."""

    def __init__(self, plan: FramePlan, reader: VideoReader) -> None:
        count = len(plan.times)
        check_free_memory(count, plan.size, reader.path)
        width, height = plan.size
        self._frames = np.empty((count, height, width, 3), np.uint8)
        self._times: list[float] = []

        self._planned_times = set(plan.times)
        self._is_even = plan.even
        self._reader = reader
        self._scaler = Scaler(reader, plan.size)

    def offer(self, planned_time: float, shown: TimedFrame) -> None:
        """Keep the frame that is shown at `planned_time`, if the plan wants it."""
        if planned_time not in self._planned_times:
            return

        # If the plan is denser than the video's own frames, each is kept once, unless it is even.
        time = planned_time if self._is_even else shown.time
        if self._times and time <= self._times[-1]:
            return

        index = len(self._times)
        self._frames[index] = self._scaler.to_rgb(shown.frame)
        self._times.append(time)

    def to_video(self) -> Video:
        """Return the frames that were kept."""
        frames = self._frames[: len(self._times)]
        reader = self._reader
        return Video(
            frames=frames,
            times=self._times,
            duration=reader.duration,
            unread=reader.unread,
            remarks=reader.remarks,
        )
