"""The entries that are language models.

Each is one `train` command, with its learning rate chosen on validation.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.real.datasets import Dataset
from benchmarks.real.results import Result
from video_opd import evaluate, train
from video_opd.config.yaml_files import read_config
from video_opd.utils.files import read_log

Settings = dict[str, Any]

RECIPE = "short-clips"
LARGER_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_VALIDATIONS = 2


@dataclass(frozen=True)
class Run:
    """The settings in which an entry differs from the recipe.

    A student or a teacher may be another `Run`, which is then trained first.
    """

    name: str
    data: str  # train, quarter or unlabelled
    video_passes: int
    changes: Settings = field(default_factory=dict)
    learning_rates: tuple[float, ...] = ()  # to choose among; by default only the recipe's


def run_entry(dataset: Dataset, run: Run, shared: Settings) -> Result:
    """Train the entry, unless that has been done, and test its best step."""
    summary = _best_trial(dataset, run, shared)
    folder = Path(summary["model"]).parent
    curve = _curve(folder, summary)
    rate = read_config(folder / "config.yaml")["learning_rate"]

    notes = {"best_step": summary["best"]["step"], "trials": len(run.learning_rates) or 1}
    if "teacher_check" in summary:
        notes["vetting"] = summary["teacher_check"].get("vetting")

    # A run validates on single windows, and the tables are of whole videos.
    runtime = _runtime(dataset, shared)
    val_scores = evaluate(summary["model"], dataset.file("val"), out=folder / "val", **runtime)
    test_ious = _test(dataset, summary["model"], folder / "test", runtime)
    settings = {"learning_rate": float(rate), "steps": summary["steps"]}
    return Result(test_ious, val_scores["miou"], curve[-1]["seconds"], settings, curve, notes)


def with_other_inputs(dataset: Dataset, run: Run, inputs: Settings, shared: Settings) -> Result:
    """Test another entry's model on inputs that it was not trained with."""
    model = _best_trial(dataset, run, shared)["model"]
    settings = _runtime(dataset, shared) | inputs
    out = Path(model).parent / "-".join(inputs)

    val_scores = evaluate(model, dataset.file("val"), out=out / "val", **settings)
    return Result(_test(dataset, model, out / "test", settings), val_scores["miou"], 0.0, inputs)


def untrained(dataset: Dataset, shared: Settings) -> Result:
    """Test the published weights, with the better prompt on validation: ours or the recipe's."""
    recipe = read_config(Path(RECIPE)) | shared
    frames = _runtime(dataset, shared) | {name: recipe[name] for name in ("fps", "frame_size")}
    frames |= {"window": 0, "confidence": "none"}
    prompts = {
        "default": {"max_new_tokens": 24},
        "recipe": {"prompt": recipe["prompt"], "max_new_tokens": 24},
    }

    val_mious = {}
    for name, prompt in prompts.items():
        out = dataset.folder / "runs" / "untrained" / name
        scores = evaluate(recipe["student"], dataset.file("val"), out=out, **frames, **prompt)
        val_mious[name] = scores["miou"]

    best = max(val_mious, key=val_mious.__getitem__)
    test_ious = _test(
        dataset,
        recipe["student"],
        dataset.folder / "runs" / "untrained" / "test",
        frames | prompts[best],
    )
    return Result(test_ious, val_mious[best], 0.0, {"prompt": best}, notes={"trials": len(prompts)})


def _best_trial(dataset: Dataset, run: Run, shared: Settings) -> Settings:
    """Return the summary of the run with the learning rate that is best on validation."""
    settings = read_config(Path(RECIPE)) | shared | _runtime(dataset, shared)
    for name, value in run.changes.items():
        if isinstance(value, Run):
            settings[name] = _best_trial(dataset, value, shared)["model"]
        else:
            settings[name] = value

    steps = max(1, round(run.video_passes / int(settings["batch_size"])))
    settings |= {"steps": steps, "val_every": max(1, steps // _VALIDATIONS), "val_metric": "miou"}
    settings |= {"data": dataset.file(run.data), "val_data": dataset.file("val")}

    summaries = []
    for rate in run.learning_rates or [float(settings["learning_rate"])]:
        out = dataset.folder / "runs" / run.name / f"rate-{rate:g}"
        summaries.append(train(settings | {"learning_rate": rate, "out": out}))
    return max(summaries, key=lambda summary: summary["best"]["miou"])


def _runtime(dataset: Dataset, shared: Settings) -> Settings:
    features = dataset.folder.parent / "features"
    return {
        "device": "cpu",
        "workers": 0,
        "dtype": shared["dtype"],
        "feature_cache": features,
        "videos": dataset.videos,
    }


def _test(dataset: Dataset, model: str, out: Path, settings: Settings) -> list[float]:
    evaluate(model, dataset.file("test"), out=out, **settings)
    return [round(row["iou"], 4) for row in read_log(out / "predictions.jsonl")]


def _curve(folder: Path, summary: Settings) -> list[dict[str, float]]:
    """Return the validation mIoU by steps and by CPU seconds."""
    # A method is charged for its checks and selections as well as for its steps.
    check = summary.get("teacher_check", {})
    seconds = check.get("seconds", 0.0) + check.get("vetting", {}).get("seconds", 0.0)
    seconds += _selection_seconds(folder.parent)

    curve = [{"step": 0, "seconds": 0.0, "val_miou": summary["start"]["miou"]}]
    for row in read_log(folder / "metrics.jsonl"):
        seconds += row["seconds"]
        for stage in ("student_check", "label_check"):
            if stage in row:
                seconds += row[stage]["seconds"]
        if "val_miou" in row:
            curve.append(
                {"step": row["step"], "seconds": round(seconds, 1), "val_miou": row["val_miou"]}
            )
    return curve


def _selection_seconds(entry_folder: Path) -> float:
    """Return what selection cost the entry's first trial. The others found its scores cached."""
    seconds = [0.0]
    for metrics in entry_folder.glob("*/metrics.jsonl"):
        for row in read_log(metrics):
            if "selection" in row:
                seconds.append(row["selection"]["seconds"])
    return max(seconds)
