"""These benchmarks measure search, confidence and unlabelled videos, on generated footage.

Start one with `python -m benchmarks.footage COMMAND FOLDER`. Long videos that are in FOLDER already
are used again. docs/benchmarks.md has the figures.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer

from video_opd import evaluate, load_samples, train
from video_opd.comparison.summary import markdown_table
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, SECONDS, make_footage, make_videos
from video_opd.utils.files import JsonObject, read_log, write_jsonl

SEARCHER = MODELS / "searcher"
QUERIES = [f"the {colour} square" for colour in COLOURS]

# Of the six colours, this many occur in a long video. So a third of its queries are absent.
_COLOURS_PER_VIDEO = 4
_MAX_OCCURRENCES_IN_30_MINUTES = 20
_MAX_OCCURRENCES_IN_TRAINING_VIDEOS = 12

app = typer.Typer()


@app.callback()
def use_one_thread() -> None:
    """Measure search, confidence and unlabelled videos on generated footage, with one core."""
    torch.set_num_threads(1)


@app.command()
def search(folder: Path, videos: int = 5) -> None:
    """Search videos of 30 minutes, in which each of six queries occurs 0 to 20 times."""
    data = _make_long_videos(folder, "search", videos, minutes=30)
    for name in ("searcher", "teacher"):
        # A window is as long as the videos that the demo's models were trained on.
        _print_search_scores(name, evaluate(MODELS / name, data, window=SECONDS))

    samples = load_samples(data)
    event_count = sum(len(sample.spans) for sample in samples)
    absent_count = sum(sample.absent for sample in samples)
    print(f"{event_count} events, and {absent_count} absent queries")


@app.command()
def growth(folder: Path) -> None:
    """Print the CPU time and the peak memory of `ground`, on longer and longer videos."""
    rows = []
    # The first video lasts six seconds, and shows what starting up costs.
    for minutes in (0.1, 3, 30, 300):
        data = _make_long_videos(folder, f"growth-{minutes}", 1, minutes)
        video = load_samples(data)[0].clip_ref.path
        rows.append({"minutes of video": str(minutes)} | _cost_of_grounding(video))
    print(markdown_table(rows))


@app.command()
def confidence(folder: Path) -> None:
    """Print how well each consistency check ranks spans, and what it costs."""
    # Neither model can answer "none", so its spans for absent queries should rank low.
    present = make_videos(folder, "ranked", 60, seed=0)
    write_jsonl(folder / "present.jsonl", present)
    write_jsonl(folder / "ranked.jsonl", present + _absent_queries(present))

    rows = []
    for model, data_name in (("teacher", "ranked"), ("student", "ranked"), ("student", "present")):
        data = folder / f"{data_name}.jsonl"
        # This one only warms up.
        evaluate(MODELS / model, data, confidence="none")

        for check in ("none", "agreement", "shift", "both"):
            started = time.process_time()
            scores = evaluate(MODELS / model, data, confidence=check)
            seconds = time.process_time() - started

            # Without a check, spans have no confidence to be ranked by.
            roc_area = scores["confidence"]["auc"] if "confidence" in scores else ""
            row = {"model": model, "queries": data_name, "confidence": check}
            rows.append(row | {"ROC area": str(roc_area), "CPU seconds": f"{seconds:.1f}"})
    print(markdown_table(rows))


@app.command()
def bare(folder: Path, videos: int = 240, seed: int = 0) -> None:
    """Train with no data at all, for as many steps on as many videos as the demo."""
    video_folder = folder / f"bare-{seed}"
    make_videos(video_folder, "bare", videos, seed)
    test_data = folder / "test.jsonl"
    write_jsonl(test_data, make_videos(folder, "test", 60, seed))

    # Given only videos, `train` has the teacher write the queries and their spans.
    student = MODELS / "student"
    run = folder / f"run-{seed}"
    train(student=student, teacher=SEARCHER, videos=video_folder, out=run, epochs=2, seed=seed)
    row_count = len(list(read_log(run / "labels.jsonl")))

    before = evaluate(student, test_data, confidence="none")["miou"]
    after = evaluate(run, test_data, confidence="none")["miou"]
    teacher = evaluate(SEARCHER, test_data, confidence="none")["miou"]
    print(f"{row_count} rows; mIoU {before:.1f} to {after:.1f}, the teacher {teacher:.1f}")
    print(f"{100 * (after - before) / (teacher - before):.0f}% of the gap")


@app.command()
def windows(folder: Path, steps: int = 800) -> None:
    """Train the demo's teacher on videos of ten minutes, with a row for each occurrence."""
    write_jsonl(folder / "occurrences.jsonl", _make_occurrences(folder))
    _train_and_search(folder, MODELS / "teacher", "occurrences", steps)


@app.command()
def partial(folder: Path, steps: int = 30) -> None:
    """Train the demo's searcher on the same videos, with only a third of their events labelled."""
    rows = _make_occurrences(folder)
    write_jsonl(folder / "third.jsonl", Random(0).sample(rows, len(rows) // 3))
    _train_and_search(folder, SEARCHER, "third", steps)


def _cost_of_grounding(video: Path) -> dict[str, str]:
    """Run `ground` with every query on one core, and return its cost as a table's cells."""
    command = [sys.executable, "-m", "video_opd", "ground", str(video), *QUERIES]
    command += ["--model", str(SEARCHER)]
    process = subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )

    # Unlike `process.wait`, this tells what the one process used. Linux counts memory in KiB.
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    seconds = usage.ru_utime + usage.ru_stime
    return {"CPU seconds": f"{seconds:.1f}", "peak MB": f"{usage.ru_maxrss / 1024:.0f}"}


def _absent_queries(rows: list[JsonObject]) -> list[JsonObject]:
    """Return a row that says "none" for each query that does not occur in a video."""
    present = {(row["video"], row["query"]) for row in rows}
    videos = {video for video, _ in present}

    absent_rows = []
    for video in sorted(videos):
        for query in sorted(QUERIES):
            if (video, query) not in present:
                absent_rows.append({"video": video, "query": query, "spans": []})
    return absent_rows


def _make_occurrences(folder: Path) -> list[JsonObject]:
    """Return a row for each event in six videos of ten minutes. No row says "none"."""
    data = _make_long_videos(folder, "long", 6, 10, _MAX_OCCURRENCES_IN_TRAINING_VIDEOS)

    rows = []
    for row in read_log(data):
        for start, end in row["spans"]:
            rows.append({"video": row["video"], "query": row["query"], "start": start, "end": end})
    return rows


def _train_and_search(folder: Path, model: Path, data_name: str, steps: int) -> None:
    """Train a model with `sft`, and print its scores on four other videos, before and after."""
    test_data = _make_long_videos(folder, "held-out", 4, 10, _MAX_OCCURRENCES_IN_TRAINING_VIDEOS)
    run = folder / f"run-{data_name}"
    train(student=model, method="sft", data=folder / f"{data_name}.jsonl", steps=steps, out=run)

    _print_search_scores("before", evaluate(model, test_data, window=SECONDS))
    # The trained model has stored the window that its run chose.
    _print_search_scores("after", evaluate(run, test_data))


def _print_search_scores(name: str, scores: Mapping[str, Any]) -> None:
    search_scores = {key: scores[key] for key in ("events", "absent", "set_iou")}
    print(name, json.dumps(search_scores), flush=True)


def _make_long_videos(
    folder: Path, name: str, video_count: int, minutes: float, max_occurrences: int | None = None
) -> Path:
    """Write videos with a sample for each colour, unless they exist. Return the samples' file."""
    data = folder / f"{name}.jsonl"
    if data.exists():
        return data
    if max_occurrences is None:
        max_occurrences = int(minutes * _MAX_OCCURRENCES_IN_30_MINUTES / 30)

    rows = []
    for index in range(video_count):
        # Each video has a generator of its own, so it does not depend on how many there are.
        rng = Random(f"{name} {index}")

        # A very short video has no room for any event.
        occurrences = {}
        if max_occurrences:
            for colour in rng.sample(list(COLOURS), _COLOURS_PER_VIDEO):
                occurrences[colour] = rng.randint(1, max_occurrences)

        video = f"videos/{name}-{index}.mp4"
        rows += make_footage(folder, video, 60 * minutes, occurrences, seed=1)

    write_jsonl(data, rows)
    return data


if __name__ == "__main__":
    app()
