"""MP4 files in which coloured squares come and go, with their true spans.

The shipped models were trained on these videos, and recorded results depend on them. So the seed
strings, and the order of the random draws, must not change.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple

import av
import numpy as np

from video_opd.utils.files import JsonObject, atomic

SECONDS = 8  # of a short video
SIDE = 64  # of a frame, in pixels
COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (50, 70, 240),
    "yellow": (240, 220, 40),
    "purple": (190, 50, 220),
    "white": (240, 240, 240),
}
_SQUARE_SIDE = 44

# Short videos have many frame rates, so that a model cannot tell time by counting frames.
_RATES = (6, 10, 12, 24, 25, 30)
_SQUARES_PER_VIDEO = 4

_FOOTAGE_RATE = 10
_MIN_EVENT_SECONDS = 2
_PAUSE_SECONDS = 2


class _Scene(NamedTuple):
    """A stretch of a video that shows one square, or none. It is counted in frames."""

    colour: str | None
    start: int
    end: int


def query_for(colour: str) -> str:
    """Return the query that asks for a colour's square."""
    return f"the {colour} square"


def make_videos(folder: Path, name: str, count: int, seed: int) -> list[JsonObject]:
    """Write short videos into `folder`/videos, and return an annotation row for each square.

    In each video, four squares of different colours take turns, for whole seconds.
    """
    rows = []
    for index in range(count):
        # Each video has a seed of its own, so it is the same however many are made.
        rng = Random(f"{name} {seed} {index}")
        cuts = sorted(rng.sample(range(1, SECONDS), _SQUARES_PER_VIDEO - 1))
        colours = rng.sample(list(COLOURS), _SQUARES_PER_VIDEO)
        rate = rng.choice(_RATES)

        video = f"videos/{name}-{index:04}.mp4"
        spans = pairwise([0, *cuts, SECONDS])
        scenes = []
        for colour, (start, end) in zip(colours, spans, strict=True):
            scenes.append(_Scene(colour, start * rate, end * rate))
            rows.append({"video": video, "query": query_for(colour), "start": start, "end": end})
        write_video(folder / video, _draw_scenes(scenes, rng), rate)
    return rows


def make_footage(
    folder: Path,
    video: str,
    seconds: float,
    counts: Mapping[str, int],
    seed: int,
    longest: float = 12.0,
) -> list[JsonObject]:
    """Write one long video, and return an annotation row for every colour, shown or not.

    Each colour comes as often as `counts` says, for between 2 and `longest` seconds at a time.
    """
    rng = Random(f"{video} {seed}")
    frame_count = round(seconds * _FOOTAGE_RATE)
    events = _place_events(counts, frame_count, longest, rng)

    # An empty scene fills each gap. One of no frames stays too, since drawing it uses `rng`.
    scenes = []
    previous_end = 0
    for event in events:
        scenes += [_Scene(None, previous_end, event.start), event]
        previous_end = event.end
    scenes.append(_Scene(None, previous_end, frame_count))
    write_video(folder / video, _draw_scenes(scenes, rng), _FOOTAGE_RATE)

    rows = []
    for colour in COLOURS:
        spans = []
        for event in events:
            if event.colour == colour:
                spans.append([event.start / _FOOTAGE_RATE, event.end / _FOOTAGE_RATE])
        rows.append({"video": video, "query": query_for(colour), "spans": spans})
    return rows


def write_video(path: Path, frames: Iterable[np.ndarray], rate: int, crf: int = 23) -> None:
    """Write RGB frames, each of shape (height, width, 3), as H.264."""
    # With these last two, the file's bytes depend on nothing but the frames. x264's code for
    # AVX-512 would give other bytes from one process to the next.
    encoder_options = {
        "preset": "veryfast",
        "crf": str(crf),
        "threads": "1",
        "x264-params": "cpu-independent=1",
    }

    with atomic(path) as scratch, av.open(str(scratch), "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate, encoder_options)
        assert isinstance(stream, av.VideoStream)

        for index, pixels in enumerate(frames):
            if index == 0:
                height, width, _ = pixels.shape
                stream.codec_context.height = height
                stream.codec_context.width = width

            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            file.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))

        # With no frame, the encoder gives up those that it still holds.
        file.mux(stream.encode())


def _place_events(
    counts: Mapping[str, int], frame_count: int, max_seconds: float, rng: Random
) -> list[_Scene]:
    """Return events of random lengths at random times, in order, and without overlaps."""
    colours = []
    for colour, count in counts.items():
        colours += [colour] * count
    rng.shuffle(colours)

    lengths = []
    pauses = []
    previous_colour = None
    for colour in colours:
        # Lengths are uniform on a log scale, so short events are the more common.
        seconds = _MIN_EVENT_SECONDS * (max_seconds / _MIN_EVENT_SECONDS) ** rng.random()
        lengths.append(round(seconds * _FOOTAGE_RATE))

        # A colour that comes twice in a row has a pause between, or it would be one event.
        pauses.append(_PAUSE_SECONDS * _FOOTAGE_RATE if colour == previous_colour else 0)
        previous_colour = colour

    # The frames that are left over are empty. Each event comes after a random number of them.
    spare_frames = frame_count - sum(lengths) - sum(pauses)
    offsets = []
    for _ in colours:
        offsets.append(rng.randrange(spare_frames + 1))
    offsets.sort()

    events = []
    used_frames = 0
    for colour, length, pause, offset in zip(colours, lengths, pauses, offsets, strict=True):
        start = offset + used_frames + pause
        events.append(_Scene(colour, start, start + length))
        used_frames += pause + length
    return events


def _draw_scenes(scenes: Sequence[_Scene], rng: Random) -> Iterator[np.ndarray]:
    """Yield the frames of the scenes. In each, the square drifts over a dark grey background."""
    for scene in scenes:
        first_corner = _random_corner(rng)
        last_corner = _random_corner(rng)
        background = rng.randrange(10, 50)

        frame_count = scene.end - scene.start
        corners = np.linspace(first_corner, last_corner, frame_count).astype(int)
        for left, top in corners:
            frame = np.full((SIDE, SIDE, 3), background, np.uint8)
            if scene.colour:
                bottom = top + _SQUARE_SIDE
                right = left + _SQUARE_SIDE
                frame[top:bottom, left:right] = COLOURS[scene.colour]
            yield frame


def _random_corner(rng: Random) -> tuple[int, int]:
    """Return a place for a square's top left corner, from which the square fits into the frame."""
    left = rng.randrange(SIDE - _SQUARE_SIDE + 1)
    top = rng.randrange(SIDE - _SQUARE_SIDE + 1)
    return left, top
