"""A folder of numbered pictures, read as a video at a stated rate."""

import math
import re
import threading
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import av
from PIL import Image, ImageOps

from video_opd.grounding.spans import Span
from video_opd.grounding.times import NUMBER
from video_opd.utils.errors import VideoError, first_line
from video_opd.video.container import MAX_FRAME_SECONDS, TimedFrame
from video_opd.video.opening import MAX_PIXELS
from video_opd.video.orientation import Orientation
from video_opd.video.unread import unread_within

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp"})
_IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP"]

# In frames. It keeps float noise in time × rate, as in 28.999999999999996, from changing the frame.
_INDEX_TOLERANCE = 1e-6

_NUMBERED_NAME = re.compile(r"(.*?)([0-9]+)([^0-9]*)", re.DOTALL)

# Numbers that leave more places than this for each picture are taken not to count frames.
_MAX_PLACES_PER_PICTURE = 10


def frames_in(folder: Path) -> list[Path]:
    """Return a folder's pictures, other than hidden ones, in no particular order."""
    pictures = []
    for file in folder.iterdir():
        is_hidden = file.name.startswith(".")
        if file.suffix.lower() in IMAGE_SUFFIXES and not is_hidden:
            pictures.append(file)
    return pictures


class FrameFolder:
    """A folder of frames, or a clip of one, which is read in the same way as a `Container`."""

    # Each picture is turned upright as it is loaded.
    orientation = Orientation()
    is_hdr = False
    remarks: tuple[str, ...] = ()

    def __init__(
        self, path: Path, clip: Span | None, rate: float | None, *, repeats_stills: bool = True
    ) -> None:
        files = frames_in(path)
        if not files:
            raise VideoError(f"{path} is a folder, and holds no frames.")
        if not rate:
            raise VideoError(f"{path} is a folder of frames, so its samples need an fps field.")

        self.path = path
        self._files = sorted(files, key=_numeric_sort_key)
        self._places = _places_of(self._files)  # each picture's index among the video's frames
        self._rate = rate
        self._has_stills = repeats_stills and 1 / rate > MAX_FRAME_SECONDS

        self._unread: list[Span] = []
        for place, next_place in pairwise(self._places):
            expected_place = place + 1
            if next_place > expected_place:
                gap = Span(expected_place / rate, next_place / rate)
                self._unread.append(gap)

        self._start = 0.0
        self._end = (self._places[-1] + 1) / rate
        if clip:
            self._start = clip.start
            self._end = min(self._end, clip.end)

        self.duration = round(self._end - self._start, 6)
        if self.duration <= 0:
            raise VideoError(f"{path} ends before its clip starts, at {self._start:g} s.")
        self.size = self._first_readable_picture(0).size

    @property
    def unread(self) -> tuple[Span, ...]:
        """The stretches whose pictures are missing, or have so far been found damaged."""
        return unread_within(self._unread, self._start, self._end)

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def frames_at(self, times: Sequence[float]) -> Iterator[TimedFrame]:
        """Yield, for each of the ascending `times`, the frame on screen and when it appeared."""
        frames_before_end = math.ceil(self._end * self._rate - _INDEX_TOLERANCE)
        last_place = max(0, frames_before_end - 1)
        picture = None
        loaded_index = None

        for time in times:
            place = math.floor((self._start + time) * self._rate + _INDEX_TOLERANCE)
            place = min(place, last_place)
            index = bisect_right(self._places, place) - 1
            frame_start = place / self._rate

            # The previous picture stays on screen in place of one that cannot be read.
            try:
                if not picture or index != loaded_index:
                    picture = _load_picture(self._files[index])
                    loaded_index = index
            except VideoError:
                frame_end = (place + 1) / self._rate
                self._unread.append(Span(frame_start, frame_end))
                picture = picture or self._first_readable_picture(index)

            # A clip's first frame may have appeared before the clip's start.
            time_in_clip = max(frame_start - self._start, 0.0)
            if self._has_stills:
                time_in_clip = float(time)
            yield TimedFrame(round(time_in_clip, 6), av.VideoFrame.from_image(picture))

    def _first_readable_picture(self, index: int) -> Image.Image:
        """Return the first picture from `index` on that can be read. If none can, raise."""
        for file in self._files[index:-1]:
            with suppress(VideoError):
                return _load_picture(file)
        return _load_picture(self._files[-1])


def _places_of(files: Sequence[Path]) -> Sequence[int]:
    """Return each of the ordered pictures' index in the video, with room for missing numbers."""
    in_a_row = range(len(files))
    numbers = _numbers_of(files)
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    if not steps or min(steps) <= 0:
        return in_a_row

    # The numbers count frames if most are one step apart, and the others a whole number of steps.
    step = min(steps)
    are_whole_steps = math.gcd(*steps) == step
    are_mostly_one_step = 2 * steps.count(step) > len(steps)
    if not (are_whole_steps and are_mostly_one_step):
        return in_a_row
    if _are_clock_times(numbers, step):
        return in_a_row

    places = [(number - numbers[0]) // step for number in numbers]
    if places[-1] > _MAX_PLACES_PER_PICTURE * len(files):
        return in_a_row
    return places


def _numbers_of(files: Sequence[Path]) -> list[int]:
    """Return the files' numbers, or none unless their names differ in the last number alone."""
    numbers = []
    patterns = set()
    for file in files:
        match = _NUMBERED_NAME.fullmatch(file.stem)
        if not match:
            return []
        prefix, digits, suffix = match.groups()
        numbers.append(int(digits))
        patterns.add((prefix, suffix))
    return numbers if len(patterns) == 1 else []


def _are_clock_times(numbers: Sequence[int], step: int) -> bool:
    """Return whether the numbers leap only as a clock does, from 120059 to 120100."""
    for earlier, later in pairwise(numbers):
        earlier_seconds = earlier % 100
        later_seconds = later % 100
        is_next_minute = later_seconds == earlier_seconds + step - 60
        if later - earlier != step and not is_next_minute:
            return False
    return True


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
