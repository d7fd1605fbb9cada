"""Running the study's variants, each seed in a process of its own. What has finished is not run again."""

import gc
import json
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.study.task import ONE_CORE
from video_opd import evaluate, train
from video_opd.utils.files import read_log, write_json

Settings = dict[str, Any]

SHARED: Settings = {
    "student": "student",
    "val_data": "val",
    "batch_size": 4,
    "random_windows": 0.75,
}
RATES = (9e-5, 1.8e-4, 3.5e-4, 7e-4, 1.5e-3, 3e-3, 6e-3)
_TUNING_SEED, _TUNING_STEPS = 100, 320


class Run(NamedTuple):
    folder: Path  # of the task
    settings: Settings  # of `train`; models and data by their names in the folder
    seed: int
    test: str | None = "test"  # a run for tuning never sees it

    @property
    def out(self) -> Path:
        name = ",".join(f"{name}={value}" for name, value in sorted(self.settings.items()))
        return self.folder / "runs" / name / f"seed-{self.seed}"


def results(runs: Iterable[Run], pool: Executor) -> list[Settings]:
    return list(pool.map(result, runs))


def one_core() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    gc.freeze()
    time.perf_counter = (
        time.process_time
    )  # so that a run's seconds leave out other work on the machine


def result(run: Run) -> Settings:
    """The last step's scores, the validation curve, the seconds of steps and checks, and what the check found."""
    if (stored := run.out / "result.json").exists():
        return json.loads(stored.read_text())
    settings = dict(run.settings)
    settings |= {
        name: run.folder / settings[name] for name in ("student", "teacher") if name in settings
    }
    settings |= {
        name: run.folder / f"{settings[name]}.jsonl"
        for name in ("data", "val_data")
        if name in settings
    }
    if "val_data" in settings:
        settings |= {"val_metric": "miou", "val_every": settings["steps"] // 4}
    summary = train(**settings, **ONE_CORE, seed=run.seed, out=run.out, score_cache=_scores(run))
    rows = list(read_log(run.out / "metrics.jsonl"))
    found: Settings = {"curve": [row["val_miou"] for row in rows if "val_miou" in row]}
    seconds = sum(row["seconds"] + row.get("student_check", {}).get("seconds", 0) for row in rows)
    check = summary.get("teacher_check", {})
    if "vetting" in check:
        seconds += check["seconds"] + check["vetting"]["seconds"]
    elif check:
        seconds += check_seconds(run.folder, run.settings["teacher"])
    found |= {"seconds": seconds, "check": summary.get("teacher_check")}
    if run.test:
        last = run.out / "checkpoints" / f"step-{summary['steps']}"
        scores = evaluate(
            last if last.exists() else run.out,
            run.folder / f"{run.test}.jsonl",
            confidence="none",
            **ONE_CORE,
        )
        found |= {"all": scores["miou"]} | {
            name: part["miou"] for name, part in scores["by"].get("source", {}).items()
        }
    write_json(stored, found)
    print(
        run.out.parent.name, run.seed, {n: v for n, v in found.items() if n != "check"}, flush=True
    )
    return found


def tune(folder: Path, settings: Settings) -> dict[float, float]:
    """Validation mIoU by rate. The grid grows until its best has a worse one on either side."""
    grid: dict[float, float] = {}
    waiting = [RATES[3], RATES[4]]
    while waiting:
        for rate in waiting:
            run = Run(
                folder,
                settings | {"learning_rate": rate, "steps": _TUNING_STEPS},
                _TUNING_SEED,
                test=None,
            )
            grid[rate] = result(run)["curve"][-1]
        best = RATES.index(max(grid, key=grid.__getitem__))
        waiting = [rate for rate in RATES[max(0, best - 1) : best + 2] if rate not in grid]
    return grid


def check_seconds(folder: Path, teacher: str) -> float:
    """The teacher's check does not depend on the seed. So it is made once, here, and every run is charged for it."""
    models = {
        "student": folder / "student",
        "teacher": folder / teacher,
        "score_cache": folder / "scores",
    }
    job = {
        "data": folder / "none.jsonl",
        "out": folder / "checks" / teacher,
        "teacher_check": "both",
        "steps": 1,
    }
    return train(**models, **job, **ONE_CORE)["teacher_check"]["seconds"]


def _scores(run: Run) -> Path | None:
    checked = (
        run.settings.get("teacher_check", "both" if run.settings["method"] == "mixed" else "none")
        != "none"
    )
    return run.folder / "scores" if checked and "teacher" in run.settings else None
