"""`python -m benchmarks.study.paper OUT` compares the paper's methods in the paper's setting.

The student already answers in the right format, and the teacher is better on every kind of query.
Each method gets its own learning rate, which is chosen on validation.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import typer

from benchmarks.study import tables
from benchmarks.study.runs import (
    ResultsByVariant,
    RunResult,
    Settings,
    best_rate,
    run_variants,
    tune,
    use_one_core,
    worker_pool,
)
from benchmarks.study.task import ONE_CORE, make_task
from video_opd import evaluate, load_samples
from video_opd.comparison.summary import markdown_table
from video_opd.data.samples import group_by_video
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import load_model_set
from video_opd.models.files import ModelFiles
from video_opd.models.tuning import make_trainable
from video_opd.training.config import RunConfig
from video_opd.training.step import forward_backward

_STEPS = 160

# As in the paper, the videos are not augmented.
_RUN: Settings = {"student": "student", "data": "all", "val_data": "val", "batch_size": 4}
_DISTILLED: Settings = _RUN | {"teacher": "good"}
_METHODS = {
    "opd, exact": _DISTILLED | {"method": "opd"},
    "opd, sampled": _DISTILLED | {"method": "opd", "estimator": "sampled"},
    "grpo": _RUN | {"method": "grpo"},
    "op-rkd": _DISTILLED | {"method": "op-rkd"},
    "op-fkd": _DISTILLED | {"method": "op-fkd"},
    "sft": _RUN | {"method": "sft"},
    # These two are not the paper's. They show what holds its loss back.
    "opd, sampled, 8 rollouts": _DISTILLED
    | {"method": "opd", "estimator": "sampled", "rollouts": 8},
    "opd, forward KL": _DISTILLED | {"method": "opd", "teacher_loss": "forward-kl"},
}

# The paper trains on the selected samples, and not on their videos' other queries.
_TVDF: Settings = {"select": 200, "other_queries": False}
_SELECTIONS = {
    "TVDF": _TVDF,
    "a random selection": _TVDF | {"trpv": False, "dbtp": False},
    "TVDF in 4 rounds": _TVDF | {"rounds": 4},
    "TVDF with other queries": _TVDF | {"other_queries": True},
}

_DIFFERENCES = [
    ("opd, exact", "opd, sampled"),
    ("opd, exact", "grpo"),
    ("opd, sampled", "grpo"),
    ("opd, exact", "op-rkd"),
    ("opd, exact", "op-fkd"),
    ("opd, exact", "sft"),
    ("opd, sampled, 8 rollouts", "opd, sampled"),
    ("opd, forward KL", "opd, exact"),
    ("opd, forward KL", "op-fkd"),
    ("TVDF", "a random selection"),
    ("TVDF in 4 rounds", "TVDF"),
    ("TVDF with other queries", "TVDF"),
    ("opd, exact", "TVDF with other queries"),
]

_VARIANCE_METHODS = ("opd, exact", "opd, sampled", "grpo")
_VARIANCE_VIDEOS = 8
_VARIANCE_DRAWS = 24


def main(out: Path, seeds: int = 3, processes: int = 2) -> None:
    """Write OUT/paper.md. What has finished is not run again."""
    make_task(out, ["student", "good"])
    use_one_core()

    tuning_scores = {}
    variants = {}
    for name, method in _METHODS.items():
        tuning_scores[name] = tune(out, method, _STEPS)
        rate = best_rate(tuning_scores[name])
        variants[name] = method | {"learning_rate": rate, "steps": _STEPS}
    for name, selection in _SELECTIONS.items():
        variants[name] = variants["opd, exact"] | selection

    with worker_pool(processes) as pool:
        results = run_variants(out, variants, seeds, pool)

    start = evaluate(out / "student", out / "val.jsonl", confidence="none", **ONE_CORE)["miou"]
    sections = {
        "The starting models": tables.models_table(out, ["student", "good"]),
        "Learning rates": tables.rates_table(tuning_scores),
        "Methods": tables.scores_table(results),
        "Differences": tables.differences_table(results, _DIFFERENCES),
        "Validation by steps": tables.curves_table(results),
        "Validation by seconds": _equal_time_table(results, start),
        "Gradient variance": _variance_table(out),
    }
    tables.write_sections(out / "paper.md", sections)


def miou_at(seconds: float, result: RunResult, start: float) -> float:
    """Return a run's validation mIoU after so many seconds, on a line between its validations."""
    # All selecting counts as done first, while the model stays at its start.
    times = np.linspace(result.selection_seconds, result.seconds, len(result.curve) + 1)
    return float(np.interp(seconds, times, [start, *result.curve]))


def relative_variance(gradients: torch.Tensor) -> float:
    """Return the variance of draws × weights gradients, divided by their squared mean.

    The methods' gradients have different scales, and Adam ignores scale. So only a ratio compares.
    """
    variance = gradients.var(0).sum()

    # The square of a mean of n draws is too large by variance / n.
    squared_mean = gradients.mean(0).square().sum() - variance / len(gradients)
    return (variance / squared_mean).item()


def _equal_time_table(variants: ResultsByVariant, start: float) -> str:
    """Return each variant's validation mIoU at the time when the quickest has finished."""
    deadline = min(_mean_seconds(results) for results in variants.values())

    rows = []
    for name, results in variants.items():
        miou = fmean(miou_at(deadline, result, start) for result in results)
        rows.append({"": name, f"after {deadline:.0f} s": f"{miou:.1f}"})
    return markdown_table(rows)


def _mean_seconds(results: Sequence[RunResult]) -> float:
    return fmean(result.seconds for result in results)


def _variance_table(out: Path) -> str:
    """Return how noisy each method's gradient is, at the start of training."""
    rows = []
    for name in _VARIANCE_METHODS:
        settings = _METHODS[name] | ONE_CORE
        settings |= {"student": out / "student", "data": out / "all.jsonl", "out": out}
        if "teacher" in settings:
            settings["teacher"] = out / "good"
        del settings["val_data"]

        # The weights never change here, so the rollouts are the only source of noise.
        ratio = relative_variance(_draw_gradients(RunConfig.from_flat(**settings)))
        rows.append({"": name, "variance ÷ squared mean": f"{ratio:.2f}"})
    return markdown_table(rows)


def _draw_gradients(config: RunConfig) -> torch.Tensor:
    """Return the gradient of one batch under different rollouts, as draws × weights."""
    samples = load_samples(config.job.data)
    batch = group_by_video(samples)[:_VARIANCE_VIDEOS]
    method = config.resolved_method

    student_files = ModelFiles(config.job.student, config.model)
    models = load_model_set(student_files, config.teachers, config.model, samples)
    student = models.trainable_student
    weights = make_trainable(student, lora_rank=0, lora_alpha=0, checkpointing=False)

    gradients = []
    for draw in range(_VARIANCE_DRAWS):
        student.network.zero_grad()
        for video_samples in batch:
            video = load_video(models, video_samples, train=True)
            # The seed is the one that step `draw` of a run with seed 0 has.
            forward_backward([video], method, seed=f"0 {draw}")

        # The embedding's gradient is sparse.
        parts = [weight.grad.to_dense().flatten() for weight in weights if weight.grad is not None]
        gradients.append(torch.cat(parts))
    return torch.stack(gradients)


if __name__ == "__main__":
    typer.run(main)
