"""A folder of numbered pictures, read as a video at a stated rate."""

import math
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
from PIL import Image, ImageOps

from video_opd.grounding.spans import Span
from video_opd.grounding.times import NUMBER
from video_opd.utils.errors import VideoError, first_line
from video_opd.video.container import TimedFrame
from video_opd.video.opening import MAX_PIXELS
from video_opd.video.track import Orientation

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp"})
_IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP"]

# In frames. It keeps float noise in time × rate, as in 28.999999999999996, from changing the frame.
_INDEX_TOLERANCE = 1e-6


def frames_in(folder: Path) -> list[Path]:
    """Return a folder's pictures, other than hidden ones, in no particular order."""
    pictures = []
    for file in folder.iterdir():
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith("."):
            pictures.append(file)
    return pictures


class FrameFolder:
    """A folder of frames, or a clip of one, which is read in the same way as a `Container`."""

    # Each picture is turned upright as it is loaded, and one that is damaged raises an error.
    orientation = Orientation()
    is_hdr = False
    damage = None
    unread: tuple[Span, ...] = ()
    remarks: tuple[str, ...] = ()

    def __init__(self, path: Path, clip: Span | None, rate: float | None) -> None:
        files = frames_in(path)
        if not files:
            raise VideoError(f"{path} is a folder, and holds no frames.")
        if not rate:
            raise VideoError(f"{path} is a folder of frames, so its samples need an fps field.")

        self.path = path
        self._files = sorted(files, key=_numeric_sort_key)
        self._rate = rate

        self._start = 0.0
        self._end = len(files) / rate
        if clip:
            self._start = clip.start
            self._end = min(self._end, clip.end)

        self.duration = round(self._end - self._start, 6)
        if self.duration <= 0:
            raise VideoError(f"{path} ends before its clip starts, at {self._start:g} s.")
        self.size = _load_picture(self._files[0]).size

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def frames_at(self, times: Sequence[float]) -> Iterator[TimedFrame]:
        """Yield, for each of the `times`, the frame on screen and when it appeared."""
        frames_before_end = math.ceil(self._end * self._rate - _INDEX_TOLERANCE)
        last_index = max(0, frames_before_end - 1)

        for time in times:
            index = math.floor((self._start + time) * self._rate + _INDEX_TOLERANCE)
            index = min(index, last_index)
            frame = av.VideoFrame.from_image(_load_picture(self._files[index]))

            # A clip's first frame may have appeared before the clip's start.
            time_in_clip = max(index / self._rate - self._start, 0.0)
            yield TimedFrame(round(time_in_clip, 6), frame)


def _numeric_sort_key(file: Path) -> str:
    """Return a key that puts 10.jpg after 9.jpg, and 0.5.jpg after 0.25.jpg."""
    # Once every number is padded to the same width, the order of the texts is that of the numbers.
    return re.sub(NUMBER, lambda number: f"{float(number[0]):030.9f}", file.stem)


# Two threads inside `catch_warnings` at once can leave the process ignoring every warning.
_WARNINGS_LOCK = threading.Lock()


def _load_picture(file: Path) -> Image.Image:
    """Return a picture as upright RGB."""
    try:
        # Pillow warns of its own size limit, which is larger than the one below.
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            picture = Image.open(file, formats=_IMAGE_FORMATS)

        with picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise OSError("the limit is 8192×8192 pixels")
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise VideoError(f"The frame {file} cannot be read: {first_line(error)}.") from None
