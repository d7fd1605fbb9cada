"""Rebuilding the demo's two starting models from nothing: `python -m video_opd.demo.build FOLDER`.

Both start from random weights, and learn to see by the ordinary `train --method sft` on true
spans. The smaller one, the student, is then trained further on sloppy spans. So it sees the video,
and yet answers badly.
"""

import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random

import torch
import typer

from video_opd.api import train
from video_opd.demo.blank import ANSWER, PROMPT, save_blank
from video_opd.demo.videos import SECONDS, make_videos
from video_opd.utils.files import JsonObject, atomic, write_jsonl

_SIZES = {"teacher": {"width": 96, "layers": 3}, "student": {"width": 64, "layers": 2}}
_TRUE_STEPS_PER_SLOPPY_STEP = 12


def build(out: Path, videos: int = 2000, steps: int = 2400) -> None:
    """Write the two models to OUT/teacher and OUT/student."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = make_videos(folder, "build", videos, seed=0)
        write_jsonl(folder / "true.jsonl", rows)

        rng = Random(0)
        sloppy_rows = [with_sloppy_span(row, rng) for row in rows]
        write_jsonl(folder / "sloppy.jsonl", sloppy_rows)

        # The two are trained at the same time, each in a process of its own.
        with ProcessPoolExecutor(len(_SIZES), get_context("spawn")) as pool:
            jobs = []
            for role in _SIZES:
                jobs.append(pool.submit(_build_model, role, folder, out, steps))

            # Asking for a job's result raises its error, if it had one.
            for job in jobs:
                job.result()


def with_sloppy_span(row: JsonObject, rng: Random) -> JsonObject:
    """Return the row with a span that starts up to 2 s early, and ends up to 2 s late."""
    seconds_early, seconds_late = rng.choices([0, 1, 2], weights=[3, 5, 2], k=2)
    start = max(0, row["start"] - seconds_early)
    end = min(SECONDS, row["end"] + seconds_late)
    return row | {"start": start, "end": end}


def _build_model(role: str, folder: Path, out: Path, steps: int) -> None:
    # Models this small gain nothing from a second thread.
    torch.set_num_threads(1)

    blank = folder / f"{role}-blank"
    save_blank(blank, **_SIZES[role], seed=0)
    model = _train_on(folder / "true.jsonl", blank, folder / f"{role}-true", steps)

    if role == "student":
        sloppy_steps = 1 + steps // _TRUE_STEPS_PER_SLOPPY_STEP
        model = _train_on(folder / "sloppy.jsonl", model, folder / f"{role}-sloppy", sloppy_steps)

    # The model card would only tell of this function's temporary files.
    with atomic(out / role) as scratch:
        shutil.copytree(model, scratch, ignore=shutil.ignore_patterns("README.md"))


def _train_on(data: Path, student: Path, out: Path, steps: int) -> Path:
    """Train a model on labels, and return the folder of the result."""
    summary = train(
        student=student,
        data=data,
        out=out,
        method="sft",
        prompt=PROMPT,
        answer_format=ANSWER,
        max_new_tokens=8,
        steps=steps,
        learning_rate=1.5e-3,
        weight_decay=0.05,
        device="cpu",
        workers=0,
    )
    return Path(summary["model"])


if __name__ == "__main__":
    typer.run(build)
