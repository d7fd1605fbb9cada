"""A folder of numbered pictures, read as a video at a stated rate."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
from PIL import Image, ImageOps

from video_opd.grounding.spans import Span
from video_opd.grounding.times import NUMBER
from video_opd.utils.errors import VideoError, first_line
from video_opd.video.container import MAX_PIXELS, Timed

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp"})


def frames_in(folder: Path) -> list[Path]:
    """In no order."""
    return [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."
    ]


class FrameFolder:
    """Offers what `Container` does."""

    quarter_turns, mirrored, is_hdr = 0, False, False
    damage = None

    def __init__(self, path: Path, clip: Span | None, rate: float | None) -> None:
        self.path, files = path, frames_in(path)
        if not files:
            raise VideoError(f"{path} is a folder, and holds no frames.")
        if not rate:
            raise VideoError(f"{path} is a folder of frames, so its samples need an fps field.")
        # By number, so that 10.jpg comes after 9.jpg, and 0.5.jpg after 0.25.jpg.
        self._files = sorted(
            files, key=lambda file: re.sub(NUMBER, lambda n: f"{float(n[0]):030.9f}", file.stem)
        )
        self._rate, self._start = rate, clip.start if clip else 0.0
        self._end = min(len(files) / rate, clip.end if clip else math.inf)
        self.duration = round(self._end - self._start, 6)
        if self.duration <= 0:
            raise VideoError(f"{path} ends before its clip starts, at {self._start:g} s.")
        self.size = self._picture(0).size

    def close(self) -> None:
        """Nothing stays open."""

    def frames_at(self, times: Sequence[float]) -> Iterator[Timed]:
        last = max(0, math.ceil(self._end * self._rate - 1e-6) - 1)
        for time in times:
            index = min(math.floor((self._start + time) * self._rate + 1e-6), last)
            frame = av.VideoFrame.from_image(self._picture(index))
            yield round(max(index / self._rate - self._start, 0.0), 6), frame

    def _picture(self, index: int) -> Image.Image:
        file = self._files[index]
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow's own, larger limit
                picture = Image.open(file, formats=["JPEG", "PNG", "BMP", "WEBP"])
            with picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise OSError("the limit is 8192×8192 pixels")
                return ImageOps.exif_transpose(picture).convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise VideoError(f"The frame {file} cannot be read: {first_line(error)}.") from None
