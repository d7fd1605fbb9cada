"""MP4 files in which coloured squares come and go, with their true spans."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np

from video_opd.utils.files import atomic

SECONDS = 8
SIDE = 64
COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (50, 70, 240),
    "yellow": (240, 220, 40),
    "purple": (190, 50, 220),
    "white": (240, 240, 240),
}
_RATES = (6, 10, 12, 24, 25, 30)
_LONG_RATE = 10
_SQUARE = 44


def make_videos(folder: Path, name: str, count: int, seed: int) -> list[dict[str, Any]]:
    """Writes `count` videos into `folder`/videos, and returns their samples: one for each square."""
    rows = []
    for index in range(count):
        rng = Random(f"{name} {seed} {index}")
        video = f"videos/{name}-{index:04}.mp4"
        cuts = [0, *sorted(rng.sample(range(1, SECONDS), 3)), SECONDS]
        events = list(zip(rng.sample(list(COLOURS), 4), pairwise(cuts), strict=True))
        rate = rng.choice(_RATES)
        frames = (
            frame
            for colour, (start, end) in events
            for frame in _drift(colour, (end - start) * rate, rng)
        )
        write_video(folder / video, frames, rate)
        rows += [
            {"video": video, "query": f"the {c} square", "start": s, "end": e}
            for c, (s, e) in events
        ]
    return rows


def make_footage(
    folder: Path,
    video: str,
    seconds: float,
    counts: Mapping[str, int],
    seed: int,
    longest: float = 12.0,
) -> list[dict[str, Any]]:
    """A video in which each colour comes `counts` times, for 2 s or more. Returns a sample for every colour."""
    rng, frames = Random(f"{video} {seed}"), round(seconds * _LONG_RATE)
    colours = [colour for colour, count in counts.items() for _ in range(count)]
    rng.shuffle(colours)
    lengths = [round(2 * (longest / 2) ** rng.random() * _LONG_RATE) for _ in colours]
    # A colour that comes twice in a row has a pause between, or it would be one event.
    pauses = [2 * _LONG_RATE * (one == other) for one, other in pairwise([None, *colours])]
    cuts = sorted(rng.randrange(frames - sum(lengths) - sum(pauses) + 1) for _ in colours)
    events, taken = [], 0
    for colour, length, pause, cut in zip(colours, lengths, pauses, cuts, strict=True):
        taken += pause + length
        events.append((colour, cut + taken - length, cut + taken))

    def pictures() -> Iterator[np.ndarray]:
        for (_, _, since), (colour, start, end) in pairwise(
            [(None, 0, 0), *events, (None, frames, frames)]
        ):
            yield from _drift(None, start - since, rng)
            yield from _drift(colour, end - start, rng)

    write_video(folder / video, pictures(), _LONG_RATE)
    spans = {
        c: [[start / _LONG_RATE, end / _LONG_RATE] for its, start, end in events if its == c]
        for c in COLOURS
    }
    return [
        {"video": video, "query": f"the {colour} square", "spans": its}
        for colour, its in spans.items()
    ]


def write_video(path: Path, frames: Iterable[np.ndarray], rate: int, crf: int = 23) -> None:
    """RGB frames as H.264, with a keyframe every few seconds."""
    with atomic(path) as scratch, av.open(str(scratch), "w", format="mp4") as file:
        stream = file.add_stream(
            "libx264", rate, {"preset": "veryfast", "crf": str(crf), "threads": "1"}
        )
        assert isinstance(stream, av.VideoStream)
        for index, frame in enumerate(frames):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width, _ = frame.shape
            file.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv420p", threads=1)
                )
            )
        file.mux(stream.encode())


def _drift(colour: str | None, frames: int, rng: Random) -> Iterable[np.ndarray]:
    ends = [[rng.randrange(SIDE - _SQUARE + 1) for _ in "xy"] for _ in range(2)]
    background = rng.randrange(10, 50)
    for x, y in np.linspace(ends[0], ends[1], frames).astype(int):
        frame = np.full((SIDE, SIDE, 3), background, np.uint8)
        frame[y : y + _SQUARE, x : x + _SQUARE] = COLOURS[colour] if colour else background
        yield frame
