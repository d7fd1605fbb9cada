"""This module trains and scores the study's runs. A run that has finished is not run again."""

import gc
import json
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.study.task import ONE_CORE
from video_opd import evaluate, train
from video_opd.curriculum.check_report import CheckReport
from video_opd.utils.files import JsonObject, read_log, write_json

Settings = dict[str, Any]  # keywords of `train`
TuningScores = dict[float, float]  # validation mIoU by learning rate

SHARED: Settings = {
    "student": "student",
    "val_data": "val",
    "batch_size": 4,
    "random_windows": 0.75,
}
LEARNING_RATES = (9e-5, 1.8e-4, 3.5e-4, 7e-4, 1.5e-3, 3e-3, 6e-3)
VALIDATIONS_PER_RUN = 4

# Tuning starts from these two neighbours in the middle of the grid.
_FIRST_RATES = (7e-4, 1.5e-3)
_TUNING_SEED = 100  # which no reported run has
_TUNING_STEPS = 320


@dataclass(frozen=True)
class Run:
    """One call of `train`. Its settings name models and data within the task's folder."""

    task_folder: Path
    settings: Settings
    seed: int
    is_tested: bool = True  # a run for tuning never sees the test

    @property
    def out(self) -> Path:
        """The run's folder. It is named after the settings, so experiments share equal runs."""
        parts = [f"{name}={value}" for name, value in sorted(self.settings.items())]
        return self.task_folder / "runs" / ",".join(parts) / f"seed-{self.seed}"


@dataclass(frozen=True)
class RunResult:
    """What one run achieved and cost."""

    curve: list[float]  # validation mIoU after each quarter of the steps
    seconds: float  # of the steps, the checks and the selections
    check: CheckReport | None
    test_miou: dict[str, float]  # of the last step, for "all" samples and for each source
    selection_seconds: float = 0.0

    @classmethod
    def from_json(cls, stored: JsonObject) -> "RunResult":
        """Return the result that `to_json` stored."""
        test_miou = dict(stored)
        curve = test_miou.pop("curve")
        seconds = test_miou.pop("seconds")
        check = test_miou.pop("check")
        selection_seconds = test_miou.pop("selection_seconds", 0.0)
        return cls(curve, seconds, check, test_miou, selection_seconds)

    def to_json(self) -> JsonObject:
        """Return the result as result.json holds it, with the test's scores at the top level."""
        costs = {"seconds": self.seconds, "selection_seconds": self.selection_seconds}
        return {"curve": self.curve, "check": self.check, **costs, **self.test_miou}


ResultsByVariant = dict[str, list[RunResult]]  # in the order of the seeds


def use_one_core() -> None:
    """Make this process train on one thread, and measure its seconds as CPU time."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    gc.freeze()  # or every full collection walks all that torch and transformers have imported

    # The trainer reads this clock. With CPU time, other work on the machine does not count.
    time.perf_counter = time.process_time


def worker_pool(processes: int) -> Executor:
    """Return a pool of processes that each use one core."""
    return ProcessPoolExecutor(processes, get_context("spawn"), initializer=use_one_core)


def run_variants(
    task_folder: Path,
    variants: Mapping[str, Settings],
    seeds: int,
    pool: Executor,
    *,
    ablations: Collection[str] = (),
    ablation_seeds: int = 0,
) -> ResultsByVariant:
    """Return each variant's results. Those among `ablations` get at most `ablation_seeds`."""
    # The variants alternate, so that a drift in the machine's speed falls on all alike.
    names = []
    runs = []
    for seed in range(seeds):
        for name, settings in variants.items():
            if name not in ablations or seed < ablation_seeds:
                names.append(name)
                runs.append(Run(task_folder, settings, seed))

    results: ResultsByVariant = {name: [] for name in variants}
    for name, result in zip(names, pool.map(result_of, runs), strict=True):
        results[name].append(result)
    return results


def result_of(run: Run) -> RunResult:
    """Return a run's stored result. If it has none, train it, or resume it, and store one."""
    path = run.out / "result.json"
    if path.exists():
        return RunResult.from_json(json.loads(path.read_text()))

    summary = train(**_train_settings(run))
    check = summary.get("teacher_check")
    steps = list(read_log(run.out / "metrics.jsonl"))
    selections = [metrics["selection"] for metrics in steps if "selection" in metrics]
    selection_seconds = sum(selection["seconds"] for selection in selections)

    result = RunResult(
        curve=[metrics["val_miou"] for metrics in steps if "val_miou" in metrics],
        seconds=_seconds(run, steps, check) + selection_seconds,
        check=check,
        test_miou=_test(run, summary["steps"]) if run.is_tested else {},
        selection_seconds=selection_seconds,
    )
    write_json(path, result.to_json())

    print(run.out.parent.name, run.seed, result.curve, result.test_miou, flush=True)
    return result


def tune(task_folder: Path, settings: Settings, steps: int = _TUNING_STEPS) -> TuningScores:
    """Try learning rates in short runs, until the best has a worse one on either side."""
    scores: TuningScores = {}
    untried = list(_FIRST_RATES)
    while untried:
        for rate in untried:
            short = settings | {"learning_rate": rate, "steps": steps}
            run = Run(task_folder, short, _TUNING_SEED, is_tested=False)
            scores[rate] = result_of(run).curve[-1]

        # If the best rate is at the edge of those tried, the next one beyond it is tried too.
        best_index = LEARNING_RATES.index(best_rate(scores))
        neighbours = LEARNING_RATES[max(0, best_index - 1) : best_index + 2]
        untried = [rate for rate in neighbours if rate not in scores]
    return scores


def best_rate(scores: TuningScores) -> float:
    """Return the learning rate with the highest score. Of equal ones, it is the first tried."""
    return max(scores, key=lambda rate: scores[rate])


def teacher_check_seconds(task_folder: Path, teacher: str) -> float:
    """Return what checking this teacher on the pool costs. The first call fills the score cache.

    The check does not depend on the seed. So it is made once, and every run is charged for it.
    """
    summary = train(
        student=task_folder / "student",
        teacher=task_folder / teacher,
        data=task_folder / "none.jsonl",
        out=task_folder / "checks" / teacher,
        score_cache=task_folder / "scores",
        teacher_check="both",
        steps=1,
        **ONE_CORE,
    )
    return summary["teacher_check"]["seconds"]


def _train_settings(run: Run) -> Settings:
    """Return the run's settings as `train` takes them, with paths in the place of names."""
    settings: Settings = run.settings | ONE_CORE | {"seed": run.seed, "out": run.out}
    for name in ("student", "teacher"):
        if name in settings:
            settings[name] = run.task_folder / settings[name]
    for name in ("data", "val_data"):
        if name in settings:
            settings[name] = run.task_folder / f"{settings[name]}.jsonl"

    if "val_data" in settings:
        settings["val_metric"] = "miou"
        settings["val_every"] = settings["steps"] // VALIDATIONS_PER_RUN

    # `train` refuses a score cache in a run that checks no teacher.
    default_check = "both" if settings["method"] == "mixed" else "none"
    if "teacher" in settings and settings.get("teacher_check", default_check) != "none":
        settings["score_cache"] = run.task_folder / "scores"

    # By default the seeds would share their scores, and only the first would pay for selecting.
    if "select" in settings:
        settings["score_cache"] = run.out.with_name(f"scores-{run.seed}")
    return settings


def _seconds(run: Run, steps: list[JsonObject], check: CheckReport | None) -> float:
    """Return the seconds of a run's steps and checks. Validation does not count."""
    seconds = 0.0
    # A step's own seconds leave out a check of the student that came before it.
    for metrics in steps:
        seconds += metrics["seconds"] + metrics.get("student_check", {}).get("seconds", 0)
    if not check:
        return seconds

    # Vetting may fine-tune the teacher, and such a run makes its own check. Any other run finds the
    # check in the cache, and is charged what it cost to put there.
    if "vetting" in check:
        return seconds + check["seconds"] + check["vetting"]["seconds"]
    return seconds + teacher_check_seconds(run.task_folder, run.settings["teacher"])


def _test(run: Run, step_count: int) -> dict[str, float]:
    """Return the test mIoU of the run's last step, for "all" samples and for each source."""
    # A validated run's own model is its best step, and its last is the final checkpoint.
    last_checkpoint = run.out / "checkpoints" / f"step-{step_count}"
    model = last_checkpoint if last_checkpoint.exists() else run.out

    scores = evaluate(model, run.task_folder / "test.jsonl", confidence="none", **ONE_CORE)
    return miou_by_source(scores)


def miou_by_source(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return an evaluation's mIoU for "all" samples, and for each source."""
    miou = {"all": scores["miou"]}
    for source, source_scores in scores["by"].get("source", {}).items():
        miou[source] = source_scores["miou"]
    return miou
