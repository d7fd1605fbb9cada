"""`make gpu-check`: each shortcut against the plain path, and steps at real size. It needs no network."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Annotated

import torch
import typer

from benchmarks.speed.driver import FLOOR, OURS, ROOT, Contender, Timing
from benchmarks.speed.job import Job, now
from benchmarks.speed.shapes import SHAPES, save_model
from video_opd.comparison.summary import markdown_table
from video_opd.models.repairs import embed_patches_linearly

# Student, teacher, LoRA rank, and the GB that weights and optimizer take with 10 more for the work.
_REAL = [("2B", "8B", 0, 60), ("8B", "32B", 32, 95)]
_TOY = [("toy", "toy", 4, 0)]


def main(
    toy: Annotated[
        bool, typer.Option(help="Tiny models, on the CPU if there is no GPU, to try this script.")
    ] = False,
    parity: bool = True,
    turns: int = 3,
) -> None:
    if not (toy or torch.cuda.is_available()):
        raise SystemExit("There is no GPU here. --toy tries the check itself on the CPU.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}\n",
        flush=True,
    )
    failed = []
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/engine",
        "tests/distributed",
        "-k",
        device,
    ]
    tests += ["--numprocesses", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
    if (
        parity
        and subprocess.run(
            tests, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False
        ).returncode
    ):
        failed.append("parity")
    if parity and device == "cuda" and torch.cuda.device_count() < 2:
        print("With one GPU, NCCL and sharding stay untried.\n")
    stock, ours, linear = _patch_embedding(device, 64 if toy else 32768)
    print(
        f"Patch embedding, ms: Conv3d {stock:.2f}, ours {ours:.2f}, the equal linear layer {linear:.2f}\n",
        flush=True,
    )
    if ours > 1.2 * linear + 0.1:  # the margin is for noise
        failed.append("the patch embedding")
    for student, teacher, rank, gigabytes in _TOY if toy else _REAL:
        if gigabytes and gigabytes > torch.cuda.get_device_properties(0).total_memory / 1e9:
            print(f"{student} from {teacher} needs about {gigabytes} GB, and is left out.\n")
            continue
        with tempfile.TemporaryDirectory() as folder:
            job = Job(
                folder, "opd", video_tokens=132 if toy else 8192, device=device, lora_rank=rank
            )
            for role, name in {"student": student, "teacher": teacher}.items():
                save_model(Path(folder) / role, SHAPES[name], seed=0, weights=False)
            works = {"distillation, 1 query": job}
            if not toy:
                works["distillation, 5 queries"] = replace(job, queries=5)
                works["GRPO, 8 rollouts"] = replace(job, work="grpo", rollouts=8)
                works["evaluation, 4 queries"] = replace(job, work="eval", queries=4)
            print(
                f"{student} from {teacher}, LoRA rank {rank}, {job.video_tokens} video tokens",
                flush=True,
            )
            print(
                markdown_table([_row(name, work, turns) for name, work in works.items()]),
                end="\n\n",
                flush=True,
            )
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


def _row(name: str, job: Job, turns: int) -> dict[str, str]:
    """One after the other, since two would not fit on the device."""
    (ours, busy), (floor, _) = _alone(OURS, job, turns), _alone(FLOOR, job, turns)
    row = {
        "work": name,
        "ours, s": str(ours),
        "floor, s": str(floor),
        "ours ÷ floor": f"{ours.median / floor.median:.2f}",
    }
    return row | {"peak GB": f"{ours.gb:.1f}", "GPU busy": f"{fmean(busy):.0f}%" if busy else "-"}


def _alone(command: list[str], job: Job, turns: int) -> tuple[Timing, list[int]]:
    busy: list[int] = []
    done = threading.Event()

    def sample() -> None:
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while job.device == "cuda" and not done.is_set():
            busy.append(max(map(int, subprocess.check_output(query).split())))
            time.sleep(0.1)

    with closing(Contender(command, job)) as contender:
        threading.Thread(target=sample, daemon=True).start()
        for _ in range(turns):
            contender.take_turn()
        done.set()
    return contender.timing, busy


@torch.no_grad()
def _patch_embedding(device: str, patches: int) -> list[float]:
    kind = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    stock, ours = (torch.nn.Conv3d(3, 1152, (2, 16, 16), (2, 16, 16), **kind) for _ in range(2))
    embed_patches_linearly(ours)
    pixels = torch.randn(patches, 3, 2, 16, 16, **kind)
    linear = partial(torch.nn.Linear(pixels[0].numel(), 1152, **kind), pixels.flatten(1))
    return [
        median(map(_milliseconds, [work] * 9))
        for work in (partial(stock, pixels), partial(ours, pixels), linear)
    ]


def _milliseconds(work: Callable[[], object]) -> float:
    started = now()
    work()
    return 1000 * (now() - started)


if __name__ == "__main__":
    typer.run(main)
