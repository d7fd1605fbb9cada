"""Search, confidence and bare videos, on generated footage: `python -m benchmarks.footage COMMAND FOLDER`.

docs/results.md has the figures. Videos that are in FOLDER already are used again.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer

from video_opd import evaluate, load_samples, train
from video_opd.demo.run import MODELS
from video_opd.demo.videos import COLOURS, make_footage, make_videos
from video_opd.utils.files import read_log, write_jsonl

app = typer.Typer()
torch.set_num_threads(1)
SEARCHER = MODELS / "searcher"


@app.command()
def search(folder: Path, videos: int = 5) -> None:
    """Videos of 30 minutes, in which each of six queries occurs 0 to 20 times."""
    data = _footage(folder, "search", videos, 30)
    for name in ("searcher", "teacher"):
        scores = evaluate(MODELS / name, data, window=8)
        print(
            name,
            json.dumps({key: scores[key] for key in ("events", "absent", "set_iou")}),
            flush=True,
        )
    samples = load_samples(data)
    print(
        f"{sum(len(s.spans) for s in samples)} events, and {sum(s.absent for s in samples)} absent queries"
    )


@app.command()
def growth(folder: Path) -> None:
    """The command's time and peak memory. The first video is of six seconds, and shows what starting takes."""
    for minutes in (0.1, 3, 30, 300):
        video = load_samples(_footage(folder, f"growth-{minutes}", 1, minutes))[0].clip_ref.path
        queries = [f"the {colour} square" for colour in COLOURS]
        command = [
            sys.executable,
            "-m",
            "video_opd",
            "ground",
            str(video),
            *queries,
            "--model",
            str(SEARCHER),
        ]
        quiet = {
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
            "env": os.environ | {"OMP_NUM_THREADS": "1"},
        }
        _, status, usage = os.wait4(subprocess.Popen(command, **quiet).pid, 0)
        if status:
            raise SystemExit(f"Failed: {command}")
        seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{minutes} minutes: {seconds:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB",
            flush=True,
        )


@app.command()
def confidence(folder: Path) -> None:
    """How well each look ranks spans, and what it costs. A third of the queries are absent."""
    rows = make_videos(folder, "ranked", 60, seed=0)
    shown = {(row["video"], row["query"]) for row in rows}
    asked = sorted(
        (video, f"the {colour} square")
        for video in {row["video"] for row in rows}
        for colour in COLOURS
    )
    absent = [
        {"video": video, "query": query, "spans": []}
        for video, query in asked
        if (video, query) not in shown
    ]
    write_jsonl(folder / "ranked.jsonl", rows + absent)
    write_jsonl(folder / "present.jsonl", rows)
    for name, data in (("teacher", "ranked"), ("student", "ranked"), ("student", "present")):
        for looks in ("none", "none", "agreement", "shift", "both"):  # the first warms up
            started = time.process_time()
            scores = evaluate(MODELS / name, folder / f"{data}.jsonl", confidence=looks)
            area = scores.get("confidence", {}).get("auc")
            print(
                f"{name}, {data}, {looks}: ROC area {area}, {time.process_time() - started:.1f} s of CPU",
                flush=True,
            )


@app.command()
def bare(folder: Path, videos: int = 240, seed: int = 0) -> None:
    """One `train` with no data, for as many steps on as many videos as the demo."""
    make_videos(folder / f"bare-{seed}", "bare", videos, seed)
    write_jsonl(test := folder / "test.jsonl", make_videos(folder, "test", 60, seed))
    run = folder / f"run-{seed}"
    train(
        student=MODELS / "student",
        teacher=SEARCHER,
        videos=folder / f"bare-{seed}",
        out=run,
        epochs=2,
        seed=seed,
    )
    before, after, teacher = (
        evaluate(m, test, confidence="none")["miou"] for m in (MODELS / "student", run, SEARCHER)
    )
    print(
        f"{len([*read_log(run / 'labels.jsonl')])} rows; mIoU {before:.1f} to {after:.1f}, the teacher {teacher:.1f}"
    )
    print(f"{100 * (after - before) / (teacher - before):.0f}% of the gap")


@app.command()
def windows(folder: Path, steps: int = 800) -> None:
    """The demo's teacher learns from videos of ten minutes, with a row for each occurrence and no other setting."""
    write_jsonl(folder / "occurrences.jsonl", _occurrences(folder))
    _train_and_search(folder, "teacher", "occurrences", steps)


@app.command()
def partial(folder: Path, steps: int = 30) -> None:
    """The demo's searcher trains on the same videos, with only a third of their events labelled."""
    rows = _occurrences(folder)
    write_jsonl(folder / "third.jsonl", Random(0).sample(rows, len(rows) // 3))
    _train_and_search(folder, "searcher", "third", steps)


def _occurrences(folder: Path) -> list[dict[str, Any]]:
    """Return a row for each event in six videos of ten minutes. No row says none."""
    rows = []
    for row in read_log(_footage(folder, "long", 6, 10, most=12)):
        for start, end in row["spans"]:
            rows.append({"video": row["video"], "query": row["query"], "start": start, "end": end})
    return rows


def _train_and_search(folder: Path, model: str, data: str, steps: int) -> None:
    test = _footage(folder, "held-out", 4, 10, most=12)
    run = folder / f"run-{data}"
    train(student=MODELS / model, method="sft", data=folder / f"{data}.jsonl", steps=steps, out=run)

    for name, scores in (
        ("before", evaluate(MODELS / model, test, window=8)),
        ("after", evaluate(run, test)),
    ):
        print(
            name,
            json.dumps({key: scores[key] for key in ("events", "absent", "set_iou")}),
            flush=True,
        )


def _footage(
    folder: Path, name: str, videos: int, minutes: float, most: float | None = None
) -> Path:
    """A third of the queries are absent, and the others occur up to 20 times in 30 minutes."""
    if not (data := folder / f"{name}.jsonl").exists():
        rows: list[dict[str, Any]] = []
        for index in range(videos):
            rng, limit = Random(f"{name} {index}"), int(most or minutes * 20 / 30)
            counts = {
                colour: rng.randint(1, limit) for colour in rng.sample(list(COLOURS), 4) if limit
            }
            rows += make_footage(folder, f"videos/{name}-{index}.mp4", 60 * minutes, counts, seed=1)
        write_jsonl(data, rows)
    return data


if __name__ == "__main__":
    app()
