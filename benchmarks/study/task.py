"""This module makes the study's labels, its teachers and its student, all from seeds.

A model gets its faults from its labels: the teacher in `late/` is trained on `late.jsonl`.
"""

from collections.abc import Collection
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.study.videos import VIDEOS_PER_SPLIT, make_video, random_span, video_rng
from video_opd import train
from video_opd.demo.build import with_sloppy_span
from video_opd.demo.run import MODELS
from video_opd.demo.videos import SECONDS
from video_opd.utils.files import JsonObject, write_jsonl

VideoRows = list[JsonObject]  # the samples of one video

# With no decoding thread either, a run's seconds are one core's work.
ONE_CORE: dict[str, Any] = {"device": "cpu", "workers": 0}

# A sample's source names the fault that a teacher has with its colour. The rest are "sound".
_SOURCE_OF_COLOUR = {"purple": "unsure", "white": "where", "yellow": "what"}
_FIXED_SPAN = {"start": 3, "end": 5}
_TAKEN_FOR_YELLOW = "green"


def make_task(out: Path, needed: Collection[str] | None = None) -> None:
    """Write the videos and their labels, and train each model on the labels that bear its name.

    `needed` names the models to train. By default they all are.
    """
    # This file is written last, so it shows that the data is whole.
    if not (out / "tenth.jsonl").exists():
        make_data(out)

    # Each is a name, the model that it starts from, and its steps.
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
    # A run writes its summary when it has finished.
    for name, start, steps in models:
        is_needed = needed is None or name in needed
        if is_needed and not (out / name / "summary.json").exists():
            train_on_labels(start, out / f"{name}.jsonl", out / name, steps)


def train_on_labels(start: Path, data: Path, out: Path, steps: int) -> None:
    """Train one of the models that an experiment begins with."""
    train(
        student=start, method="sft", data=data, out=out, steps=steps, learning_rate=1e-3, **ONE_CORE
    )


def make_data(out: Path) -> None:
    """Write the videos, and a file of samples for each model and each use."""
    videos = {split: _make_split(out, split) for split in VIDEOS_PER_SPLIT}

    # The doubting teacher's labels and then the student's draw from this one generator.
    rng = Random("faults")
    files = _teachers_labels(videos["teach"], rng)
    files["student"] = [with_sloppy_span(row, rng) for row in _flattened(videos["sloppy"])]
    files["val"] = _flattened(videos["val"])
    files["test"] = _flattened(videos["test"])

    # Runs train on the pool, with all of its labels, with none, or with those of every tenth video.
    files["all"] = _flattened(videos["pool"])
    files["none"] = [_unlabelled(row) for row in files["all"]]
    files["tenth"] = []
    for index, rows in enumerate(videos["pool"]):
        for row in rows:
            files["tenth"].append(row if index % 10 == 0 else _unlabelled(row))

    for name, rows in files.items():
        write_jsonl(out / f"{name}.jsonl", rows)


def _make_split(out: Path, split: str) -> list[VideoRows]:
    videos = []
    for index in range(VIDEOS_PER_SPLIT[split]):
        rows = []
        for event in make_video(out, split, index, video_rng(split, index)):
            rows.append(event.to_row(_SOURCE_OF_COLOUR.get(event.colour, "sound")))
        videos.append(rows)
    return videos


def _teachers_labels(videos: list[VideoRows], rng: Random) -> dict[str, list[JsonObject]]:
    """Return what each teacher is trained on, by the teacher's name."""
    true_rows = _flattened(videos)
    span_rng = Random("random spans")

    confused_rows = []
    for video_rows in videos:
        for row in video_rows:
            confused_rows.append(_confused(row, video_rows))

    return {
        "good": true_rows,
        "wide": [_shifted(row, start_by=-1, end_by=1) for row in true_rows],
        "late": [_shifted(row, start_by=1, end_by=1) for row in true_rows],
        "random": [row | random_span(span_rng) for row in true_rows],
        "fixed": [row | _FIXED_SPAN for row in true_rows],
        "doubting": [_doubting(row, rng) for row in true_rows],
        "confused": confused_rows,
    }


def _doubting(row: JsonObject, rng: Random) -> JsonObject:
    """Return the row with a random span for one colour, and a fixed span for another."""
    # A span is drawn for every row, used or not. Stored runs depend on that order of draws.
    span = random_span(rng)

    # Random spans make a teacher unsure. One fixed span makes it sure, and wrong about where.
    if row["source"] == "unsure":
        return row | span
    if row["source"] == "where":
        return row | _FIXED_SPAN
    return row


def _confused(row: JsonObject, video_rows: VideoRows) -> JsonObject:
    """Return the row, but for yellow with the span of the video's green square, if it has one."""
    if row["source"] == "what":
        for other in video_rows:
            if _TAKEN_FOR_YELLOW in other["query"]:
                return row | {"start": other["start"], "end": other["end"]}
    return row


def _shifted(row: JsonObject, start_by: int, end_by: int) -> JsonObject:
    """Return the row with its edges moved by these seconds, as far as the video allows."""
    # At least one second of the span stays inside the video.
    start = min(max(row["start"] + start_by, 0), SECONDS - 1)
    end = min(row["end"] + end_by, SECONDS)
    return row | {"start": start, "end": end}


def _unlabelled(row: JsonObject) -> JsonObject:
    return {"video": row["video"], "query": row["query"], "source": row["source"]}


def _flattened(videos: list[VideoRows]) -> list[JsonObject]:
    return list(chain.from_iterable(videos))
