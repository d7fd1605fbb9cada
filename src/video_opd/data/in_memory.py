"""Rows and frames that a program holds. Frames go into a lossless file, and are from then on a video like any other."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic

_TICKS = 90_000  # in a second


def plain_rows(rows: Sequence[Any]) -> tuple[list[Any], dict[str, Path]]:
    """As JSON would hold them; and by the names that they are given, the files of the videos that were in memory."""
    files: dict[int, Path] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if are_frames(value) or (
            isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes)
        ):
            if id(value) not in files:
                files[id(value)] = video_file(value, Path(_scratch().name))
            return files[id(value)].name
        if isinstance(value, Mapping):  # a dataset holds a video as its bytes or its path
            return (
                value["path"]
                if value.keys() == {"bytes", "path"}
                else {str(n): plain(v) for n, v in value.items()}
            )
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Sample):
            return plain(value.to_row())
        if type(value).__name__ in ("NAType", "NaTType"):
            return None
        if getattr(value, "ndim", 0) > 2:
            raise UserError(
                "Frames need their times. Give (frames, times), or what read_video returns."
            )
        return (
            os.fspath(value)
            if isinstance(value, os.PathLike)
            else plain(value.tolist())
            if hasattr(value, "tolist")
            else value
        )

    return list(map(plain, rows)), {path.name: path for path in files.values()}


def are_frames(video: Any) -> bool:
    """What `read_video` returns, or a pair of frames and their times."""
    if isinstance(video, tuple | list) and len(video) == 2:
        first = video[0][0] if isinstance(video[0], list | tuple) and video[0] else video[0]
        return getattr(first, "ndim", 0) > 2 or hasattr(first, "getpixel")
    return hasattr(video, "frames") and hasattr(video, "times")


def video_file(video: Any, folder: Path) -> Path:
    """Named for its content, so that a run that goes on meets the same video."""
    if isinstance(video, Mapping):
        (path := folder / f"video-{hashlib.sha256(video['bytes']).hexdigest()[:16]}").write_bytes(
            video["bytes"]
        )
        return path
    import av

    frames, ticks = _checked(video)
    digest = hashlib.sha256(ascii((frames.shape, ticks)).encode())
    digest.update(frames.data)
    if (path := folder / f"frames-{digest.hexdigest()[:16]}.mov").exists():
        return path
    with atomic(path) as scratch, av.open(str(scratch), "w", format="mov") as file:
        size = {
            "width": frames.shape[2],
            "height": frames.shape[1],
            "pix_fmt": "rgb24",
            "time_base": Fraction(1, _TICKS),
        }
        stream: Any = file.add_stream("png", None, {"compression_level": "1"}, **size)
        for pixels, start, end in zip(frames, ticks, ticks[1:], strict=False):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
            packet.pts, packet.dts, packet.duration, packet.time_base = (
                start,
                start,
                end - start,
                size["time_base"],
            )
            file.mux(packet)
    return path


def _checked(video: Any) -> tuple[Any, list[int]]:
    """The frames, and when each appears and the last goes. The first is shown from 0."""
    import numpy as np

    given, times = video if isinstance(video, tuple | list) else (video.frames, video.times)
    try:
        frames, times = np.asarray(given), np.asarray(times, float)
    except (ValueError, TypeError):
        raise UserError(
            "Frames must be of one size and on the CPU, and their times must be numbers."
        ) from None
    if frames.ndim == 4 and frames.shape[1] == 3 != frames.shape[3]:  # as torch has them
        frames = frames.transpose(0, 2, 3, 1)
    if frames.ndim != 4 or frames.shape[3] != 3 or frames.dtype != np.uint8 or not frames.size:
        raise UserError(
            f"Frames are N × height × width × 3, RGB in uint8, and not {frames.shape} in {frames.dtype}."
        )
    if (
        times.shape != frames.shape[:1]
        or not ((times >= 0) & (times < 1e6)).all()
        or (np.diff(times) < 1e-3).any()
    ):
        raise UserError(
            f"{len(frames)} frames need as many times, in seconds from 0, each later than the last."
        )
    gaps = np.diff(times) if len(times) > 1 else np.array([1.0])
    if times[0] > gaps.max():
        raise UserError(
            f"Times count from the first frame, and these start at {times[0]:g} s. Subtract that."
        )
    end = max(getattr(video, "duration", None) or times[-1] + gaps[-1], times[-1] + 1e-3)
    return np.ascontiguousarray(frames), [0, *(round(time * _TICKS) for time in [*times[1:], end])]


@cache
def _scratch() -> TemporaryDirectory[str]:
    """It lasts as long as the process."""
    return TemporaryDirectory(prefix="video-opd-")
