"""This is `make gpu-check`. It needs a GPU, and no network.

It compares each shortcut with the plain path, and then times steps at real size.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import fmean, median
from typing import Annotated, Any

import torch
import typer

from benchmarks.speed.driver import FLOOR, OURS, ROOT, Command, Contender, Timing
from benchmarks.speed.job import TOKENS_PER_FRAME_PAIR, Job, now
from benchmarks.speed.shapes import SHAPES, save_model
from video_opd import doctor
from video_opd.cli.formatting.diagnosis import format_diagnosis
from video_opd.comparison.summary import markdown_table
from video_opd.models.repairs import embed_patches_linearly


@dataclass(frozen=True)
class ModelPair:
    """A student and a teacher to time, by their names in `SHAPES`."""

    student: str
    teacher: str
    lora_rank: int
    video_tokens: int = 8192
    needed_gb: int = 0  # for the weights and the optimizer, and 10 more for the work


_REAL_PAIRS = [
    ModelPair("2B", "8B", lora_rank=0, needed_gb=60),
    ModelPair("8B", "32B", lora_rank=32, needed_gb=95),
]
_TOY_PAIR = ModelPair("toy", "toy", lora_rank=4, video_tokens=2 * TOKENS_PER_FRAME_PAIR)

# Qwen3-VL embeds patches of 2 frames × 16 × 16 pixels. Four patches become one token.
_PATCH_SHAPE = (2, 16, 16)
_TOWER_WIDTH = 1152
_REAL_PATCHES = 4 * 8192
_TOY_PATCHES = 64
_TIMING_REPEATS = 9

_BUSY_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


def main(
    *,
    toy: Annotated[
        bool, typer.Option(help="Tiny models, on the CPU if there is no GPU, to try this script.")
    ] = False,
    parity: bool = True,
    turns: int = 3,
) -> None:
    """Check the fast paths on a GPU, and print their speed."""
    if torch.cuda.is_available():
        device = "cuda"
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    elif toy:
        device = "cpu"
        print(f"CPU, torch {torch.__version__}\n", flush=True)
    else:
        raise SystemExit("There is no GPU here. --toy tries the check itself on the CPU.")

    # A failure stops nothing, so that one run on a rented GPU shows all that it can.
    failures = []
    # This is the first thing that a user's job would do on the device.
    diagnosis = doctor(device=device)
    print(format_diagnosis(diagnosis), end="\n\n", flush=True)
    for name, result in diagnosis["fast_paths"].items():
        if result["status"] == "failed":
            failures.append(name)

    if parity and not _parity_tests_pass(device):
        failures.append("parity")
    if not _patch_embedding_is_fast(device, _TOY_PATCHES if toy else _REAL_PATCHES):
        failures.append("the patch embedding")

    for pair in [_TOY_PAIR] if toy else _REAL_PAIRS:
        _print_timings(pair, device, turns, toy=toy)
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}.")


def _parity_tests_pass(device: str) -> bool:
    """Run the tests that compare the engine with the plain path on this device."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine", "tests/distributed"]
    # The tests that run on a device have its name in their ids.
    command += ["-k", device]
    if find_spec("xdist"):
        command += ["--numprocesses", "auto", "--maxprocesses", "8"]

    # The test workers would otherwise compete for the cores.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    tests = subprocess.run(command, cwd=ROOT, env=environment, check=False)

    if device == "cuda" and torch.cuda.device_count() < 2:
        print("With one GPU, NCCL and sharding stay untried.\n")
    return tests.returncode == 0


@torch.no_grad()
def _patch_embedding_is_fast(device: str, patch_count: int) -> bool:
    """Return whether our patch embedding is as fast as the linear layer that it amounts to."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    placement: dict[str, Any] = {"device": device, "dtype": dtype}
    patches = torch.randn(patch_count, 3, *_PATCH_SHAPE, **placement)
    flat_patches = patches.flatten(1)

    stock = torch.nn.Conv3d(3, _TOWER_WIDTH, _PATCH_SHAPE, stride=_PATCH_SHAPE, **placement)
    repaired = torch.nn.Conv3d(3, _TOWER_WIDTH, _PATCH_SHAPE, stride=_PATCH_SHAPE, **placement)
    embed_patches_linearly(repaired)
    linear = torch.nn.Linear(flat_patches.shape[1], _TOWER_WIDTH, **placement)

    stock_ms = _median_milliseconds(lambda: stock(patches))
    repaired_ms = _median_milliseconds(lambda: repaired(patches))
    linear_ms = _median_milliseconds(lambda: linear(flat_patches))
    print(
        f"Patch embedding, ms: Conv3d {stock_ms:.2f}, ours {repaired_ms:.2f}, "
        f"the equal linear layer {linear_ms:.2f}\n",
        flush=True,
    )

    # The margin is for noise.
    return repaired_ms <= 1.2 * linear_ms + 0.1


def _median_milliseconds(work: Callable[[], object]) -> float:
    milliseconds = []
    for _ in range(_TIMING_REPEATS):
        started = now()
        work()
        milliseconds.append(1000 * (now() - started))
    return median(milliseconds)


def _print_timings(pair: ModelPair, device: str, turns: int, *, toy: bool) -> None:
    """Print a table of our time and the floor's, for each kind of work with these models."""
    title = f"{pair.student} from {pair.teacher}"
    if not toy and pair.needed_gb > torch.cuda.get_device_properties(0).total_memory / 1e9:
        print(f"{title} needs about {pair.needed_gb} GB, and is left out.\n")
        return
    print(f"{title}, LoRA rank {pair.lora_rank}, {pair.video_tokens} video tokens", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        job = Job(
            folder, "opd", video_tokens=pair.video_tokens, device=device, lora_rank=pair.lora_rank
        )
        # The contenders make their random weights on the device, so none are written.
        save_model(job.path / "student", SHAPES[pair.student], seed=0, weights=False)
        save_model(job.path / "teacher", SHAPES[pair.teacher], seed=0, weights=False)

        jobs = {"distillation, 1 query": job}
        if not toy:
            jobs["distillation, 5 queries"] = replace(job, queries=5)
            jobs["GRPO, 8 rollouts"] = replace(job, work="grpo", rollouts=8)
            jobs["evaluation, 4 queries"] = replace(job, work="eval", queries=4)
        rows = [_timing_row(name, work, turns) for name, work in jobs.items()]
    print(markdown_table(rows), end="\n\n", flush=True)


def _timing_row(name: str, job: Job, turns: int) -> dict[str, str]:
    # The contenders do not alternate here, since two would not fit on the device.
    own, busy_percents = _time_alone(OURS, job, turns)
    floor, _ = _time_alone(FLOOR, job, turns)

    return {
        "work": name,
        "ours, s": str(own),
        "floor, s": str(floor),
        "ours ÷ floor": f"{own.median / floor.median:.2f}",
        "peak GB": f"{own.gb:.1f}",
        "GPU busy": f"{fmean(busy_percents):.0f}%" if busy_percents else "-",
    }


def _time_alone(command: Command, job: Job, turns: int) -> tuple[Timing, list[int]]:
    """Return a contender's timing, and samples of how busy the GPU was during its turns."""
    busy_percents: list[int] = []
    done = threading.Event()

    def watch_gpu() -> None:
        while not done.is_set():
            # There is a line for each GPU, and the busiest is taken to be the contender's.
            lines = subprocess.check_output(_BUSY_QUERY).split()
            busy_percents.append(max(int(line) for line in lines))
            time.sleep(0.1)

    with closing(Contender(command, job)) as contender:
        # Sampling starts after the first turn, so that loading the models does not count.
        if job.device == "cuda":
            threading.Thread(target=watch_gpu, daemon=True).start()
        for _ in range(turns):
            contender.take_turn()
        done.set()
    return contender.timing, busy_percents


if __name__ == "__main__":
    typer.run(main)
