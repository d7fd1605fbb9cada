"""Rebuilds the demo's two starting models from nothing: `python -m video_opd.demo.build FOLDER`.

Both start from random weights and learn to see by the ordinary `train --method sft`, on true spans.
The smaller one, the student, is then retrained on sloppy spans, so it sees the video and answers badly.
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

from video_opd.api import train
from video_opd.demo.blank import ANSWER, PROMPT, save_blank
from video_opd.demo.videos import SECONDS, make_videos
from video_opd.utils.files import atomic, write_jsonl

SIZES = {"teacher": {"width": 96, "layers": 3}, "student": {"width": 64, "layers": 2}}


def build(out: Path, videos: int = 2000, steps: int = 2400) -> None:
    """Writes OUT/teacher and OUT/student."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = make_videos(folder, "build", videos, seed=0)
        rng = Random(0)
        write_jsonl(folder / "true.jsonl", rows)
        write_jsonl(folder / "sloppy.jsonl", (sloppy(row, rng) for row in rows))
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            for job in [pool.submit(_build_one, role, folder, out, steps) for role in SIZES]:
                job.result()


def sloppy(row: dict[str, Any], rng: Random) -> dict[str, Any]:
    """A label that starts up to 2 seconds early and ends up to 2 seconds late."""
    early, late = rng.choices([0, 1, 2], weights=[3, 5, 2], k=2)
    return row | {"start": max(0, row["start"] - early), "end": min(SECONDS, row["end"] + late)}


def _build_one(role: str, folder: Path, out: Path, steps: int) -> None:
    torch.set_num_threads(1)  # models this small gain nothing from a second thread
    model = folder / f"{role}-blank"
    save_blank(model, **SIZES[role], seed=0)
    lessons = {"true": steps} | ({"sloppy": 1 + steps // 12} if role == "student" else {})
    for labels, count in lessons.items():
        model = train(
            student=model,
            data=folder / f"{labels}.jsonl",
            out=folder / f"{role}-{labels}",
            method="sft",
            prompt=PROMPT,
            answer_format=ANSWER,
            max_new_tokens=8,
            steps=count,
            learning_rate=1.5e-3,
            weight_decay=0.05,
            device="cpu",
            workers=0,
        )["model"]
    with atomic(out / role) as scratch:
        shutil.copytree(model, scratch, ignore=shutil.ignore_patterns("README.md"))


if __name__ == "__main__":
    typer.run(build)
