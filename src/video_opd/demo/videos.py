"""Short MP4 files in which coloured squares take turns, with their true spans."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import av
import numpy as np

from video_opd.files import atomic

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
        frames = (frame for colour, (start, end) in events for frame in _drift(colour, end - start, rate, rng))
        write_video(folder / video, frames, rate)
        rows += [{"video": video, "query": f"the {c} square", "start": s, "end": e} for c, (s, e) in events]
    return rows


def write_video(path: Path, frames: Iterable[np.ndarray], rate: int, crf: int = 23) -> None:
    """RGB frames as H.264, with a keyframe every few seconds."""
    with atomic(path) as scratch, av.open(str(scratch), "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate, {"preset": "veryfast", "crf": str(crf), "threads": "1"})
        assert isinstance(stream, av.VideoStream)
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width, _ = frame.shape
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv420p", threads=1)))
        file.mux(stream.encode())


def _drift(colour: str, seconds: int, rate: int, rng: Random) -> Iterable[np.ndarray]:
    ends = [[rng.randrange(SIDE - _SQUARE + 1) for _ in "xy"] for _ in range(2)]
    background = rng.randrange(10, 50)
    for x, y in np.linspace(ends[0], ends[1], seconds * rate).astype(int):
        frame = np.full((SIDE, SIDE, 3), background, np.uint8)
        frame[y : y + _SQUARE, x : x + _SQUARE] = COLOURS[colour]
        yield frame
