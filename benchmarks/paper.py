"""`python -m benchmarks.paper OUT` compares the paper's methods in short runs on tiny models.

It writes OUT/study.md, and a `compare` folder for each table. It takes about an hour on one core,
and what has finished is not run again. docs/benchmarks.md has the figures.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

from benchmarks.study.runs import Settings, best_rate
from benchmarks.study.tables import write_sections
from benchmarks.study.task import ONE_CORE, train_on_labels
from benchmarks.study.videos import VIDEOS_PER_SPLIT, make_video, random_span, video_rng
from video_opd import compare, evaluate, load_samples
from video_opd.comparison.summary import markdown_table, with_margin
from video_opd.data.samples import group_by_video
from video_opd.demo.build import with_sloppy_span
from video_opd.demo.run import MODELS
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import load_model_set
from video_opd.models.files import ModelFiles
from video_opd.models.tuning import make_trainable
from video_opd.training.config import RunConfig
from video_opd.training.step import forward_backward
from video_opd.utils.files import JsonObject, write_json, write_jsonl

Variants = dict[str, Settings]
Summaries = Mapping[str, Any]  # what `compare` reports of each variant

UNRELIABLE_COLOURS = ("purple", "white")  # the teachers learn random spans for these
LEARNING_RATES = (1.5e-4, 5e-4, 1.5e-3)
STEPS = 40
SELECTED_SAMPLES = 200
METHODS: Variants = {
    "opd exact": {"method": "opd"},
    "opd sampled": {"method": "opd", "estimator": "sampled"},
    "grpo": {"method": "grpo"},
    "sft": {"method": "sft"},
    "op-rkd": {"method": "op-rkd"},
    "op-fkd": {"method": "op-fkd"},
}

# As in the paper, this trains on the selected samples, and not on their videos' other queries.
_TVDF: Settings = {"select": SELECTED_SAMPLES, "other_queries": False}
_VARIANCE_VIDEOS = 8
_VARIANCE_DRAWS = 24


class Experiment:
    """The data and models in one folder, and the comparisons that are run on them."""

    def __init__(self, out: Path, seeds: int) -> None:
        self.out = out
        self.seeds = seeds
        self.test_data = out / "test.jsonl"

        # Both teachers learn the same labels. The weak one is smaller, and gets fewer steps.
        make_data(out)
        self.strong_teacher = make_model(out, "strong-teacher", "teacher", "teach", steps=500)
        self.weak_teacher = make_model(out, "weak-teacher", "student", "teach", steps=150)
        self.student = make_model(out, "student", "student", "sloppy", steps=300)

        self.shared: Settings = ONE_CORE | {
            "student": self.student,
            "teacher": self.strong_teacher,
            "steps": STEPS,
            "data": out / "pool.jsonl",
            "val_data": out / "val.jsonl",
        }

    def compare(self, name: str, variants: Variants, **changes: Any) -> Summaries:
        """Train and test each variant with every seed, in the folder of this name."""
        settings: Settings = self.shared | {"out": self.out / name} | changes
        report = compare(variants=variants, seeds=self.seeds, test_data=self.test_data, **settings)
        return report["variants"]

    def try_learning_rates(self) -> dict[str, dict[float, float]]:
        """Return each method's final validation mIoU at each learning rate, with one seed."""
        # A variant's name becomes a folder's, so it has the rate's index and not its value.
        grid = {}
        for name, method in METHODS.items():
            for index, rate in enumerate(LEARNING_RATES):
                grid[f"{name} {index}"] = method | {"learning_rate": rate}

        # The choice never sees the test.
        settings: Settings = self.shared | {"out": self.out / "search", "val_every": STEPS}
        summaries = compare(variants=grid, seeds=1, **settings)["variants"]

        scores: dict[str, dict[float, float]] = {name: {} for name in METHODS}
        for name in METHODS:
            for index, rate in enumerate(LEARNING_RATES):
                scores[name][rate] = summaries[f"{name} {index}"]["final"]["miou"]["mean"]
        return scores

    def starting_models_table(self) -> str:
        """Return the test mIoU of the untrained student and of the teachers."""
        models = {
            "student": self.student,
            "strong teacher": self.strong_teacher,
            "weak teacher": self.weak_teacher,
        }

        rows = []
        for name, model in models.items():
            scores = evaluate(model, self.test_data, out=self.out / "eval" / name, **ONE_CORE)
            row = {"": name, "test mIoU": f"{scores['miou']:.1f}"}
            for source, source_scores in scores["by"]["source"].items():
                row[source] = f"{source_scores['miou']:.1f}"
            rows.append(row)
        return markdown_table(rows)

    def variance_table(self) -> str:
        """Return how noisy each method's gradient is, at the start of training."""
        path = self.out / "variance.json"
        if not path.exists():
            methods = {name: METHODS[name] for name in ("opd exact", "opd sampled", "grpo")}
            methods["opd sampled, 8 rollouts"] = METHODS["opd sampled"] | {"rollouts": 8}

            # The weights never change here, so the rollouts are the only source of noise.
            ratios = {}
            for name, method in methods.items():
                config = RunConfig.from_flat(**self.shared, **method, out=self.out)
                ratios[name] = relative_variance(_draw_gradients(config))
            write_json(path, ratios)

        rows = []
        for name, ratio in json.loads(path.read_text()).items():
            rows.append({"": name, "variance ÷ squared mean": f"{ratio:.2f}"})
        return markdown_table(rows)


def main(out: Path, seeds: int = 3) -> None:
    """Write OUT/study.md."""
    # `compare` logs each run that it starts, which shows the progress.
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("video_opd.comparison").setLevel(logging.INFO)
    torch.set_num_threads(1)

    experiment = Experiment(out, seeds)
    sections = {"start": experiment.starting_models_table()}
    print(sections["start"], flush=True)

    tuning_scores = experiment.try_learning_rates()
    sections["search"] = _rates_table(tuning_scores)
    print(sections["search"], flush=True)

    # Every method is compared at its own best learning rate.
    tuned = {}
    for name, method in METHODS.items():
        tuned[name] = method | {"learning_rate": best_rate(tuning_scores[name])}

    sections |= _compare_selections(experiment, tuned["opd exact"] | _TVDF)
    sections["variance"] = experiment.variance_table()
    sections |= _compare_methods(experiment, tuned)
    write_sections(out / "study.md", sections)


def make_data(out: Path) -> None:
    """Write the videos and the samples of each split that the folder lacks."""
    for split, video_count in VIDEOS_PER_SPLIT.items():
        path = out / f"{split}.jsonl"
        if path.exists():
            continue

        rows = []
        for index in range(video_count):
            rows += _make_labelled_video(out, split, index)
        write_jsonl(path, rows)


def make_model(out: Path, name: str, demo_model: str, split: str, steps: int) -> Path:
    """Train one of the demo's models on the labels of a split, and return the trained model."""
    folder = out / name
    if not (folder / "summary.json").exists():
        # A run that was stopped starts over.
        if (folder / "config.yaml").exists():
            shutil.rmtree(folder)
        train_on_labels(MODELS / demo_model, out / f"{split}.jsonl", folder, steps)
    return folder / "model"


def relative_variance(gradients: torch.Tensor) -> float:
    """Return the variance of draws × weights gradients, divided by their squared mean.

    The methods' gradients have different scales, and Adam ignores scale. So only a ratio compares.
    """
    variance = gradients.var(0).sum()

    # The square of a mean of n draws is too large by variance / n.
    squared_mean = gradients.mean(0).square().sum() - variance / len(gradients)
    return (variance / squared_mean).item()


def time_table(summaries: Summaries) -> str:
    """Return how soon each variant matches GRPO, and how far it gets in the paper's time."""
    goal = summaries["grpo"]["final"]["miou"]["mean"]
    deadline = summaries["as in the paper"]["final"]["seconds"]["mean"]

    rows = []
    for name, summary in summaries.items():
        seconds = [point["seconds"]["mean"] for point in summary["curve"]]
        miou = [point["miou"]["mean"] for point in summary["curve"]]

        # The mean validation curve is read along straight lines between its points. The tolerance
        # lets GRPO reach its own final score.
        times = np.linspace(0, seconds[-1], 1000)
        times_at_goal = times[np.interp(times, seconds, miou) >= goal - 1e-9]
        time_to_goal = f"{times_at_goal[0]:.1f}" if len(times_at_goal) else "never"
        miou_at_deadline = np.interp(deadline, seconds, miou)

        rows.append(
            {
                "": name,
                f"seconds to GRPO's final {goal:.1f}": time_to_goal,
                f"mIoU within the paper's {deadline:.1f} s": f"{miou_at_deadline:.1f}",
            }
        )
    return markdown_table(rows)


def _make_labelled_video(out: Path, split: str, index: int) -> list[JsonObject]:
    """Write one video, and return its samples with the faults that the split's labels have."""
    rng = video_rng(split, index)

    rows = []
    for event in make_video(out, split, index, rng):
        is_unreliable = event.colour in UNRELIABLE_COLOURS
        row = event.to_row("unreliable" if is_unreliable else "reliable")
        if split == "teach" and is_unreliable:
            row |= random_span(rng)
        elif split == "sloppy":
            row = with_sloppy_span(row, rng)
        rows.append(row)
    return rows


def _compare_selections(experiment: Experiment, tvdf: Settings) -> dict[str, str]:
    """Return the tables that change one part of TVDF at a time, by their titles."""
    # These runs share the teacher's scores, so their costs say nothing and are not shown.
    untimed = {"score_cache": experiment.out / "scores", "val_every": STEPS}

    ablations = {
        "TRPV and DBTP, top-k": tvdf,
        "TRPV only": tvdf | {"dbtp": False},
        "DBTP only": tvdf | {"trpv": False},
        "neither": tvdf | {"trpv": False, "dbtp": False},
        "dsus": tvdf | {"sampler": "dsus"},
        "bbds": tvdf | {"sampler": "bbds"},
        "gwds": tvdf | {"sampler": "gwds"},
        "disagreement by KL": tvdf | {"disagreement": "kl"},
        "weak teacher": tvdf | {"teacher": experiment.weak_teacher},
    }
    selections = experiment.compare("selection", ablations, **untimed)

    # Both get the same steps in all, so that only selecting again can make a difference.
    schedules = {"3 rounds": tvdf | {"rounds": 3}, "1 round as long": tvdf}
    rounds = experiment.compare("rounds", schedules, steps=3 * STEPS, **untimed)

    return {
        "selection": _scores_table(selections, with_costs=False),
        "rounds": _scores_table(rounds, with_costs=False),
        "rounds, on validation": _curves_table(rounds),
    }


def _compare_methods(experiment: Experiment, tuned: Variants) -> dict[str, str]:
    """Return the tables of what each method achieves and costs, by their titles."""
    exact = tuned["opd exact"]
    variants = tuned | {
        "opd exact, TVDF and other queries": exact | {"select": SELECTED_SAMPLES},
        "opd exact, TVDF": exact | _TVDF,
        "opd exact, coupling": exact | _TVDF | {"coupling": True},
        "as in the paper": tuned["opd sampled"] | _TVDF | {"queries_per_video": 1},
    }

    summaries = experiment.compare("methods", variants)
    return {"methods": _scores_table(summaries, with_costs=True), "time": time_table(summaries)}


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
            forward_backward(video, video_samples, method, seed=f"0 {draw}")

        # The embedding's gradient is sparse.
        parts = [weight.grad.to_dense().flatten() for weight in weights if weight.grad is not None]
        gradients.append(torch.cat(parts))
    return torch.stack(gradients)


def _rates_table(tuning_scores: dict[str, dict[float, float]]) -> str:
    rows = []
    for name, scores in tuning_scores.items():
        row = {"": name}
        for rate, miou in scores.items():
            row[f"{rate:g}"] = f"{miou:.1f}"
        rows.append(row)
    return markdown_table(rows)


def _scores_table(summaries: Summaries, *, with_costs: bool) -> str:
    rows = []
    for name, summary in summaries.items():
        row = {"": name, "test mIoU": with_margin(summary["test"]["miou"])}
        for source, miou in summary["test_by_source"].items():
            row[source] = with_margin(miou)

        if with_costs:
            row["prompt passes"] = f"{summary['final']['passes']['mean']:.0f}"
            row["seconds"] = with_margin(summary["final"]["seconds"])
        rows.append(row)
    return markdown_table(rows)


def _curves_table(summaries: Summaries) -> str:
    rows = []
    for name, summary in summaries.items():
        row = {"": name}
        for point in summary["curve"]:
            row[f"step {point['steps']['mean']:.0f}"] = with_margin(point["miou"])
        rows.append(row)
    return markdown_table(rows)


if __name__ == "__main__":
    typer.run(main)
