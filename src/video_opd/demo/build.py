"""Rebuilds the demo's two starting models from nothing: `python -m video_opd.demo.build FOLDER`.

Both start from random weights and learn by the ordinary `train --method sft`. The teacher gets the
true spans. The student is smaller and gets sloppy ones, so it sees the video and answers badly.
"""

import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer

from video_opd.demo.blank import ANSWER, PROMPT, save_blank
from video_opd.demo.videos import SECONDS, make_videos
from video_opd.files import atomic, write_jsonl
from video_opd.training.run import train

SIZES = {"teacher": {"width": 96, "layers": 3}, "student": {"width": 64, "layers": 2}}


def build(out: Path, videos: int = 2000, steps: int = 2000) -> None:
    """Writes OUT/teacher and OUT/student."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = make_videos(folder, "build", videos, seed=0)
        rng = Random(0)
        write_jsonl(folder / "teacher.jsonl", rows)
        write_jsonl(folder / "student.jsonl", (sloppy(row, rng) for row in rows))
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            for job in [pool.submit(_build_one, role, folder, out, steps) for role in SIZES]:
                job.result()


def sloppy(row: dict[str, Any], rng: Random) -> dict[str, Any]:
    """A label that starts up to 2 seconds early and ends up to 2 seconds late."""
    early, late = rng.choices([0, 1, 2], weights=[3, 5, 2], k=2)
    return row | {"start": max(0, row["start"] - early), "end": min(SECONDS, row["end"] + late)}


def _build_one(role: str, folder: Path, out: Path, steps: int) -> None:
    torch.set_num_threads(1)  # models this small gain nothing from a second thread
    save_blank(folder / f"{role}-blank", **SIZES[role], seed=0)
    summary = train(
        student=folder / f"{role}-blank",
        data=folder / f"{role}.jsonl",
        out=folder / role,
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
    with atomic(out / role) as scratch:
        shutil.copytree(summary["model"], scratch)


if __name__ == "__main__":
    typer.run(build)
