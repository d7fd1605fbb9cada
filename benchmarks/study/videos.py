"""This module draws the study's videos, in which coloured squares drift across the frame in turn.

They are harder than the demo's: the squares are smaller, there are more of them, and each has a
small square of another colour beside it. Stored runs depend on the order of the random draws.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np

from video_opd.demo.videos import COLOURS, SECONDS, SIDE, write_video
from video_opd.utils.files import JsonObject

VIDEOS_PER_SPLIT = {"teach": 600, "sloppy": 400, "pool": 240, "val": 40, "test": 100}


@dataclass(frozen=True)
class Event:
    """The seconds of one video in which the large square has one colour."""

    video: str
    colour: str
    start: int
    end: int

    def to_row(self, source: str) -> JsonObject:
        """Return the event as a labelled sample. Scores are also reported for each `source`."""
        return {
            "video": self.video,
            "query": f"the {self.colour} square",
            "start": self.start,
            "end": self.end,
            "source": source,
        }


def video_rng(split: str, index: int) -> Random:
    """Return the generator of one video, which depends on no other video."""
    return Random(f"{split} {index}")


def make_video(out: Path, split: str, index: int, rng: Random) -> list[Event]:
    """Write one video under `out`, and return its four or five events."""
    video = f"videos/{split}-{index:04}.mp4"
    # The cuts are at whole seconds, and no colour comes twice.
    cut_count = rng.choice([3, 4])
    cuts = sorted(rng.sample(range(1, SECONDS), cut_count))
    colours = rng.sample(list(COLOURS), cut_count + 1)
    fps = rng.choice([4, 6, 10])

    events = []
    for colour, (start, end) in zip(colours, pairwise([0, *cuts, SECONDS]), strict=True):
        events.append(Event(video, colour, start, end))

    write_video(out / video, _draw_events(events, fps, rng), fps)
    return events


def random_span(rng: Random) -> JsonObject:
    """Return the `start` and `end` of a span of whole seconds, anywhere in a video."""
    start, end = sorted(rng.sample(range(SECONDS + 1), 2))
    return {"start": start, "end": end}


def _draw_events(events: Sequence[Event], fps: int, rng: Random) -> Iterator[np.ndarray]:
    for event in events:
        yield from _draw_event(event.colour, (event.end - event.start) * fps, rng)


def _draw_event(colour: str, frame_count: int, rng: Random) -> Iterator[np.ndarray]:
    """Yield frames in which a large square of this colour moves, and a small one of another."""
    side = rng.randint(32, 44)
    distractor_colour = rng.choice([other for other in COLOURS if other != colour])
    distractor_side = rng.randint(12, 18)

    corners = _straight_path(side, frame_count, rng)
    distractor_corners = _straight_path(distractor_side, frame_count, rng)
    # The background is a dark grey.
    background = rng.randrange(10, 50)

    for corner, distractor_corner in zip(corners, distractor_corners, strict=True):
        frame = np.full((SIDE, SIDE, 3), background, np.uint8)
        # The small square is painted last, so that the large one never hides it.
        _paint_square(frame, corner, side, colour)
        _paint_square(frame, distractor_corner, distractor_side, distractor_colour)
        yield frame


def _straight_path(side: int, frame_count: int, rng: Random) -> np.ndarray:
    """Return a square's top left corner in each frame, as frames × (x, y)."""
    room = SIDE - side
    first_corner = [rng.randint(0, room), rng.randint(0, room)]
    last_corner = [rng.randint(0, room), rng.randint(0, room)]
    return np.linspace(first_corner, last_corner, frame_count).astype(int)


def _paint_square(frame: np.ndarray, corner: np.ndarray, side: int, colour: str) -> None:
    left, top = corner
    frame[top : top + side, left : left + side] = COLOURS[colour]
