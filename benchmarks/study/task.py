"""The study's videos, its teachers and its student. All are made from seeds."""

from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from video_opd import train
from video_opd.demo.build import with_sloppy_span
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, SECONDS, SIDE, write_video
from video_opd.utils.files import write_jsonl

Row = dict[str, Any]

SPLITS = {"teach": 600, "sloppy": 400, "pool": 240, "val": 40, "test": 100}  # videos
# Each colour's source is named for the fault that a teacher has with it.
FAULTS = {"purple": "unsure", "white": "where", "yellow": "what"}
FIXED_SPAN = {"start": 3, "end": 5}
TAKEN_FOR_YELLOW = "green"
ONE_CORE: dict[str, Any] = {"device": "cpu", "workers": 0}


def make_task(out: Path) -> None:
    """Write the videos and their labels, and train each model on the labels that bear its name."""
    if not (out / "tenth.jsonl").exists():
        _make_data(out)

    models = [
        ("student", MODELS / "student", 300),
        ("good", MODELS / "teacher", 500),
        ("wide", out / "good", 200),
        ("late", out / "good", 200),
        ("random", MODELS / "teacher", 100),
        ("fixed", MODELS / "teacher", 100),
        ("confused", MODELS / "teacher", 500),
        ("doubting", MODELS / "teacher", 500),
    ]
    for name, start, steps in models:
        if not (out / name / "summary.json").exists():
            lesson = {
                "method": "sft",
                "data": out / f"{name}.jsonl",
                "steps": steps,
                "learning_rate": 1e-3,
            }
            train(student=start, out=out / name, **lesson, **ONE_CORE)


def _make_data(out: Path) -> None:
    videos = {
        split: [_make_video(out, split, index) for index in range(count)]
        for split, count in SPLITS.items()
    }
    rng, pool = Random("faults"), videos["pool"]
    lessons = list(chain.from_iterable(videos["teach"]))
    random_spans = Random("random spans")
    files = {
        "good": lessons,
        "wide": [_moved(row, start_by=-1, end_by=1) for row in lessons],
        "late": [_moved(row, start_by=1, end_by=1) for row in lessons],
        "random": [row | _random_span(random_spans) for row in lessons],
        "fixed": [row | FIXED_SPAN for row in lessons],
        "doubting": [_doubting(row, rng) for rows in videos["teach"] for row in rows],
        "confused": [_confused(row, rows) for rows in videos["teach"] for row in rows],
        "student": [with_sloppy_span(row, rng) for rows in videos["sloppy"] for row in rows],
        **{split: [row for rows in videos[split] for row in rows] for split in ("val", "test")},
        "all": [row for rows in pool for row in rows],
        "none": [_bare(row) for rows in pool for row in rows],
        "tenth": [
            _bare(row) if index % 10 else row for index, rows in enumerate(pool) for row in rows
        ],
    }
    for name, rows in files.items():
        write_jsonl(out / f"{name}.jsonl", rows)


def _doubting(row: Row, rng: Random) -> Row:
    """Random spans make a teacher unsure. One fixed span makes it sure, and wrong about where."""
    return row | {"unsure": _random_span(rng), "where": FIXED_SPAN}.get(row["source"], {})


def _random_span(rng: Random) -> Row:
    start, end = sorted(rng.sample(range(SECONDS + 1), 2))
    return {"start": start, "end": end}


def _moved(row: Row, start_by: int, end_by: int) -> Row:
    """Return the row with its edges moved by these seconds, as far as the video allows."""
    start = min(max(row["start"] + start_by, 0), SECONDS - 1)
    end = min(row["end"] + end_by, SECONDS)
    return row | {"start": start, "end": end}


def _confused(row: Row, rows: list[Row]) -> Row:
    """Asked for yellow, it points at the green square, if there is one."""
    other = next((each for each in rows if TAKEN_FOR_YELLOW in each["query"]), row)
    return row | {"start": other["start"], "end": other["end"]} if row["source"] == "what" else row


def _bare(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in ("start", "end")}


def _make_video(out: Path, split: str, index: int) -> list[Row]:
    """Harder than the demo's: smaller squares, more of them, and a small one of another colour."""
    rng, video = Random(f"{split} {index}"), f"videos/{split}-{index:04}.mp4"
    cuts = [0, *sorted(rng.sample(range(1, SECONDS), rng.choice([3, 4]))), SECONDS]
    events = list(zip(rng.sample(list(COLOURS), len(cuts) - 1), pairwise(cuts), strict=True))
    rate = rng.choice([4, 6, 10])
    write_video(
        out / video, (f for c, (s, e) in events for f in frames(c, (e - s) * rate, rng)), rate
    )
    return [
        {
            "video": video,
            "query": f"the {colour} square",
            "start": s,
            "end": e,
            "source": FAULTS.get(colour, "sound"),
        }
        for colour, (s, e) in events
    ]


def frames(colour: str, count: int, rng: Random) -> Iterator[np.ndarray]:
    squares = [
        (colour, rng.randint(32, 44)),
        (rng.choice([c for c in COLOURS if c != colour]), rng.randint(12, 18)),
    ]
    paths = [
        np.linspace(*([rng.randint(0, SIDE - side) for _ in "xy"] for _ in "ab"), count)
        for _, side in squares
    ]
    background = rng.randrange(10, 50)
    for index in range(count):
        frame = np.full((SIDE, SIDE, 3), background, np.uint8)
        for (name, side), path in zip(squares, paths, strict=True):
            x, y = path[index].astype(int)
            frame[y : y + side, x : x + side] = COLOURS[name]
        yield frame
