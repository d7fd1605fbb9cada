"""These functions take the rows and frames that a program holds in memory.

Frames are written to a lossless file, and are from then on a video like any other.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic

if TYPE_CHECKING:
    import numpy as np

_TICKS_PER_SECOND = 90_000  # MPEG's clock, on which the usual frame rates fall exactly
_MIN_FRAME_SECONDS = 1e-3
_MAX_SECONDS = 1e6
_HASH_LENGTH = 16  # hexadecimal digits in a file's name

# pandas' missing values are known by name, so that pandas need not be imported.
_MISSING_VALUE_TYPES = ("NAType", "NaTType")


def plain_rows(rows: Sequence[Any]) -> tuple[list[Any], dict[str, Path]]:
    """Return the rows as JSON would hold them, and the files of the videos that were in memory.

    In the rows, such a video is replaced with its file's name, by which the files are keyed.
    """
    converter = _JsonConverter()
    converted_rows = [converter.convert(row) for row in rows]
    return converted_rows, converter.files_by_name


class _JsonConverter:
    """Turns the values of numpy, pandas and `datasets` into those of JSON."""

    def __init__(self) -> None:
        self.files_by_name: dict[str, Path] = {}

        # By the video's identity, so that one that many rows share is hashed and written once.
        self._file_names: dict[int, str] = {}

    def convert(self, value: Any) -> Any:
        """Return the value as JSON would hold it, at every depth."""
        if isinstance(value, str | int | float | None):
            return value
        if are_frames(value) or _is_encoded_video(value):
            return self._file_name(value)
        if isinstance(value, Mapping):
            return self._convert_mapping(value)
        if isinstance(value, list | tuple):
            return [self.convert(item) for item in value]
        if isinstance(value, Sample):
            return self.convert(value.to_row())
        return self._convert_library_value(value)

    def _convert_mapping(self, mapping: Mapping[Any, Any]) -> Any:
        # A Hugging Face dataset holds a video as {"bytes": ..., "path": ...}, with one of them set.
        if mapping.keys() == {"bytes", "path"}:
            return mapping["path"]

        # A DataFrame's columns can be numbers, and JSON's keys cannot.
        converted = {}
        for name, value in mapping.items():
            converted[str(name)] = self.convert(value)
        return converted

    def _convert_library_value(self, value: Any) -> Any:
        if type(value).__name__ in _MISSING_VALUE_TYPES:
            return None
        if _is_array_of_pixels(value):
            raise UserError(
                "Frames need their times. Give (frames, times), or what read_video returns."
            )
        if isinstance(value, os.PathLike):
            return os.fspath(value)

        # The arrays and scalars of numpy and torch all have this method.
        if hasattr(value, "tolist"):
            return self.convert(value.tolist())
        return value

    def _file_name(self, video: Any) -> str:
        """Return the name of the video's file, which is written when it is first met."""
        if id(video) not in self._file_names:
            path = video_file(video, Path(_scratch_folder().name))
            self.files_by_name[path.name] = path
            self._file_names[id(video)] = path.name
        return self._file_names[id(video)]


def are_frames(video: Any) -> bool:
    """Return whether this is what `read_video` returns, or a pair of frames and their times."""
    is_pair = isinstance(video, tuple | list) and len(video) == 2
    if not is_pair:
        return hasattr(video, "frames") and hasattr(video, "times")

    # The frames are one array, or a list of arrays or of PIL images.
    pixels = video[0]
    if isinstance(pixels, list | tuple) and pixels:
        pixels = pixels[0]
    return _is_array_of_pixels(pixels) or hasattr(pixels, "getpixel")


def video_file(video: Any, folder: Path) -> Path:
    """Write frames, or a dataset's encoded video, into the folder, and return the file.

    The file is named for its content, so that a run that resumes meets the same video.
    """
    if isinstance(video, Mapping):
        content_hash = hashlib.sha256(video["bytes"]).hexdigest()
        path = folder / f"video-{content_hash[:_HASH_LENGTH]}"
        with atomic(path) as scratch:
            scratch.write_bytes(video["bytes"])
        return path

    frames, times = _as_arrays(video)
    frames = _checked_frames(frames)
    _check_times(times, len(frames))
    ticks = _frame_boundaries(times, getattr(video, "duration", None))

    # The same pixels at other times are another video.
    shape_and_times = ascii((frames.shape, ticks))
    digest = hashlib.sha256(shape_and_times.encode())
    digest.update(frames.data)
    content_hash = digest.hexdigest()
    path = folder / f"frames-{content_hash[:_HASH_LENGTH]}.mov"
    if not path.exists():
        _write_lossless(path, frames, ticks)
    return path


def _is_encoded_video(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes)


def _is_array_of_pixels(value: Any) -> bool:
    # A list of spans has two dimensions, and a single frame three.
    return getattr(value, "ndim", 0) > 2


def _as_arrays(video: Any) -> tuple["np.ndarray", "np.ndarray"]:
    """Return a video's frames and their times."""
    import numpy as np

    if isinstance(video, tuple | list):
        frames, times = video
    else:
        frames = video.frames
        times = video.times

    try:
        return np.asarray(frames), np.asarray(times, float)
    except (ValueError, TypeError):
        raise UserError(
            "Frames must be of one size and on the CPU, and their times must be numbers."
        ) from None


def _checked_frames(frames: "np.ndarray") -> "np.ndarray":
    """Return the frames as one contiguous [N, height, width, 3] array of uint8, or raise."""
    import numpy as np

    # torch has them as [N, 3, height, width].
    shape = frames.shape
    if frames.ndim == 4 and shape[1] == 3 and shape[3] != 3:
        frames = frames.transpose(0, 2, 3, 1)

    is_rgb = frames.ndim == 4 and frames.shape[3] == 3
    if not is_rgb or frames.dtype != np.uint8 or not frames.size:
        raise UserError(
            "Frames are N × height × width × 3, RGB in uint8, "
            f"and not {frames.shape} in {frames.dtype}."
        )
    return np.ascontiguousarray(frames)


def _check_times(times: "np.ndarray", frame_count: int) -> None:
    import numpy as np

    # NaN fails both comparisons, and so is out of range.
    are_in_range = ((times >= 0) & (times < _MAX_SECONDS)).all()
    is_one_per_frame = times.shape == (frame_count,)
    if not (is_one_per_frame and are_in_range and (np.diff(times) >= _MIN_FRAME_SECONDS).all()):
        raise UserError(
            f"{frame_count} frames need as many times, in seconds from 0, each later than the last."
        )

    # A late start suggests the times of a longer video that these frames were cut from.
    if times[0] > _frame_gaps(times).max():
        raise UserError(
            f"Times count from the first frame, and these start at {times[0]:g} s. Subtract that."
        )


def _frame_gaps(times: "np.ndarray") -> "np.ndarray":
    """Return the seconds from each frame to the next. A single frame is taken to last a second."""
    import numpy as np

    if len(times) > 1:
        return np.diff(times)
    return np.array([1.0])


def _frame_boundaries(times: "np.ndarray", duration: float | None) -> list[int]:
    """Return the tick at which each frame appears, and then the one at which the last ends."""
    # With no duration stated, the last frame lasts as long as the one before it.
    last_time = times[-1]
    end = duration or last_time + _frame_gaps(times)[-1]
    end = max(end, last_time + _MIN_FRAME_SECONDS)

    ticks = [0]  # the first frame is shown from the start, whatever its time
    for seconds in [*times[1:], end]:
        ticks.append(round(seconds * _TICKS_PER_SECOND))
    return ticks


def _write_lossless(path: Path, frames: "np.ndarray", ticks: Sequence[int]) -> None:
    """Write the frames as PNG images in a QuickTime file, each shown between two ticks."""
    import av

    _, height, width, _ = frames.shape
    time_base = Fraction(1, _TICKS_PER_SECOND)
    layout = {"width": width, "height": height, "pix_fmt": "rgb24", "time_base": time_base}

    with atomic(path) as scratch, av.open(str(scratch), "w", format="mov") as file:
        # The file is temporary, so speed matters more than size.
        stream: Any = file.add_stream("png", None, {"compression_level": "1"}, **layout)
        for pixels, (start, end) in zip(frames, pairwise(ticks), strict=True):
            # PNG encodes each frame by itself, so its one packet comes out at once.
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
            packet.pts = start
            packet.dts = start
            packet.duration = end - start
            packet.time_base = time_base
            file.mux(packet)


@cache
def _scratch_folder() -> TemporaryDirectory[str]:
    """Return a temporary folder. The cache keeps it alive until the process ends."""
    return TemporaryDirectory(prefix="video-opd-")
