"""`compare`: several ways to train, each from the same start and with several seeds."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from video_opd.comparison import plot
from video_opd.comparison.request import CompareRequest
from video_opd.comparison.summary import markdown, summarize
from video_opd.config.model import EvalOptions
from video_opd.data.readers import DataSource, annotation_files, load_samples
from video_opd.evaluation.evaluate import EvalJob, run_evaluation
from video_opd.evaluation.score import scorable
from video_opd.evaluation.summary import asks_questions
from video_opd.storage.overwrite import check_overwrite, is_stored_json
from video_opd.storage.schemas import COMPARED_RUNS, COMPARISON
from video_opd.training.config import RunConfig
from video_opd.training.continuing import has_new_length
from video_opd.training.request import make_train_request
from video_opd.training.run import run_training, validate_run
from video_opd.training.run_folder import RunFolder
from video_opd.training.trackers import require_tracker_packages
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject, lock_dir, read_log, write_json, write_text

log = logging.getLogger(__name__)

_FILES = ("runs.json", "compare.json", "compare.md", "compare.png")
# The parts of a step's metrics that count as its cost. Validation does not.
_COSTS_BESIDE_STEPS = ("selection", "teacher_check", "student_check", "label_check")


def run_comparison(request: CompareRequest) -> JsonObject:
    """Train every run that the folder does not hold finished, and write the comparison."""
    out = request.out
    configs = list(chain.from_iterable(request.runs.values()))
    if request.test_data:
        _check_test_data(request.test_data, configs[0])

    with lock_dir(out):
        is_ours = is_stored_json(out / "runs.json", "runs")
        check_overwrite([out / name for name in _FILES], _data_files(request), ours=is_ours)

        # Wrong files and models show before the first run starts. Seeds differ in neither.
        for config in configs:
            if config.sampling.seed == 0 or config.job.out.exists():
                require_tracker_packages(config.output)
                validate_run(config)
        _record_runs(out, configs)

        outcomes = _run_all(request)
        variants = {name: summarize(runs) for name, runs in outcomes.items()}
        result = COMPARISON.with_version({"seeds": request.seeds, "variants": variants})
        write_json(out / "compare.json", result)
        write_text(out / "compare.md", [markdown(result), "\n"])
        plot.save(result, out / "compare.png")
    return result


def _check_test_data(test_data: DataSource, config: RunConfig) -> None:
    samples = load_samples(test_data, config.job.videos, config.rows.columns)
    if asks_questions(scorable(samples, test_data)):
        raise UserError(
            f"{test_data} holds multiple-choice questions, which only eval takes. "
            "Give queries to ground."
        )


def _data_files(request: CompareRequest) -> set[Path]:
    sources = [request.test_data]
    for first_seed, *_ in request.runs.values():
        sources += [first_seed.job.data, first_seed.validation.val_data]

    files = set()
    for source in filter(None, sources):
        files.update(annotation_files(source))
    return files


def _record_runs(out: Path, configs: Sequence[RunConfig]) -> None:
    """Add each run's settings to runs.json, which marks the folder as a comparison's."""
    path = out / "runs.json"
    runs = COMPARED_RUNS.read(path)["runs"] if path.exists() else {}
    for config in configs:
        runs[config.job.out.relative_to(out).as_posix()] = config.to_flat("json")
    COMPARED_RUNS.write(path, {"runs": runs})


def _run_all(request: CompareRequest) -> dict[str, list[JsonObject]]:
    outcomes: dict[str, list[JsonObject]] = {name: [] for name in request.runs}

    # The variants take turns, so that a drift in the machine's speed falls on all alike.
    for seed in range(request.seeds):
        for name, configs in request.runs.items():
            config = configs[seed]
            folder = RunFolder(config.job.out)
            if not folder.is_finished() or has_new_length(folder, config):
                log.info("%s, seed %d:", name, seed)
                run_training(make_train_request(config))

            outcome: JsonObject = {"curve": _curve(folder)}
            if request.test_data:
                outcome["test"] = _test(config, request.test_data)
            outcomes[name].append(outcome)
    return outcomes


def _curve(folder: RunFolder) -> list[dict[str, float]]:
    """Return a run's validation mIoU against its steps, its passes over videos and its seconds."""
    cost = {"steps": 0, "passes": 0, "seconds": 0.0}
    curve = [cost | {"miou": folder.read_summary()["start"]["miou"]}]

    for metrics in read_log(folder.metrics):
        extra_costs = [metrics[name] for name in _COSTS_BESIDE_STEPS if name in metrics]
        for part in (metrics, *extra_costs):
            cost["passes"] += part.get("student_passes", 0) + part.get("teacher_passes", 0)
            cost["seconds"] += part.get("seconds", 0)
        cost["steps"] = metrics["step"]

        if "val_miou" in metrics:
            curve.append(cost | {"miou": metrics["val_miou"]})
    return curve


def _test(config: RunConfig, test_data: DataSource) -> JsonObject:
    """Return the test scores of the run's last step, since that is what its cost has bought."""
    folder = RunFolder(config.job.out)
    last_checkpoint = folder.checkpoint(folder.read_summary()["steps"])
    model = last_checkpoint if last_checkpoint.exists() else folder.model

    options = EvalOptions.from_flat(
        **config.model.to_flat(), columns=config.rows.columns, join_rows=config.rows.join_rows
    )
    rows = load_samples(test_data, config.job.videos, config.rows.columns)
    return run_evaluation(EvalJob(str(model), test_data, rows, options, folder.path / "test"))
