"""Many different videos that cost next to nothing, and a way to read a split of them."""

import functools
import tempfile
from pathlib import Path

import helpers


@functools.cache
def _video_bytes(number):
    def draw(index, size):
        return helpers.numbered(number, size)

    with tempfile.TemporaryDirectory() as folder:
        return helpers.steady(Path(folder, "a.mp4"), 2, 1, size=(48, 16), draw=draw).read_bytes()


def write_videos(folder, count, first_number=0):
    """Write v0.mp4, v1.mp4 and so on, and return the names. `first_number` sets their content."""
    folder.mkdir(parents=True, exist_ok=True)

    names = []
    for index in range(count):
        names.append(f"v{index}.mp4")
        (folder / names[-1]).write_bytes(_video_bytes(first_number + index))
    return names


def labelled_row(video, **columns):
    """Return a row with a label."""
    return {"video": video, "query": "x", "start": 0, "end": 1, **columns}


def parts_in(folder):
    """Return the part of each video of a split, by its file's name. Each must have only one."""
    part_of = {}
    for part in ("train", "val", "test"):
        for row in helpers.read_rows(folder / f"{part}.jsonl"):
            assert part_of.setdefault(Path(row["video"]).name, part) == part
    return part_of
