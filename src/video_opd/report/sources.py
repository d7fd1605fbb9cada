"""Finding and reading the runs, evaluations and comparisons that a report is about."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from video_opd.comparison.records import ComparisonReport
from video_opd.curriculum.check_report import CheckReport
from video_opd.data.video_lookup import find_videos
from video_opd.evaluation.formats import read_predictions
from video_opd.inference.prediction import Prediction, Status
from video_opd.storage.migrations import is_same_hash
from video_opd.storage.schemas import COMPARISON, POOL, RUN_SUMMARY, SCORES, TEACHER_CHECK
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject, read_log

# What an evaluated model is to a run, in the order in which the report lists them.
_ROLES = ("before", "after", "teacher")

_COMPARISON_FILES = ("compare.json", "runs.json")
_EVALUATION_FILES = ("scores.json", "protocol.json", "predictions.jsonl")


@dataclass(frozen=True)
class StoredRun:
    """The files of a run's folder, which may be unfinished."""

    name: str
    folder: RunFolder
    settings: JsonObject  # config.yaml
    steps: list[JsonObject]  # metrics.jsonl
    summary: JsonObject  # empty until the run has finished
    pools: list[JsonObject]  # the histogram of the candidates of each round of selection
    teacher_check: CheckReport | None


@dataclass(frozen=True)
class Evaluation:
    """One model's predictions, from `eval` or from a run's validation."""

    name: str
    role: str  # one of `_ROLES`
    predictions: list[Prediction]
    protocol: JsonObject  # the data and the settings that the predictions were made with
    is_validation: bool = False
    kept_start: bool = False  # whether it is of a run in which no step was better than the start


@dataclass(frozen=True)
class Sources:
    """All that a report is about."""

    runs: list[StoredRun]
    tests: list[list[Evaluation]]  # the evaluations of one test are all on the same samples
    comparisons: dict[str, ComparisonReport]  # by their folders' names


def read_sources(folders: Sequence[Path], videos: Path | None) -> Sources:
    """Read what the folders hold. `videos` is where the videos are, if they have moved."""
    names = _name_folders(folders)

    # The runs are read first, since they tell which evaluated model is which.
    runs = []
    comparisons = {}
    for path, name in names.items():
        folder = RunFolder(path)
        if folder.is_ours():
            runs.append(_read_run(name, folder))
        if _holds(path, _COMPARISON_FILES):
            comparisons[name] = cast(ComparisonReport, COMPARISON.read(path / "compare.json"))

    tests = _read_evaluations(names, runs, videos)
    for run in runs:
        validations = _read_validations(run, videos)
        if validations:
            tests.append(validations)
    return Sources(runs, tests, comparisons)


def latest_student(test: Sequence[Evaluation]) -> Evaluation:
    """Return the last evaluation of a trained student, or else of the start, or else of any."""
    for role in ("after", "before"):
        for evaluation in reversed(test):
            if evaluation.role == role:
                return evaluation
    return test[-1]


def _name_folders(folders: Sequence[Path]) -> dict[Path, str]:
    """Return each folder with results, in or near the given ones, with a name that is its alone."""
    paths = []
    for folder in folders:
        for path in _result_folders(folder):
            # A folder may be given by itself, and be found under another too.
            real_path = path.resolve()
            if real_path not in paths:
                paths.append(real_path)
    return {path: _shortest_name(path, paths) for path in paths}


def _result_folders(folder: Path) -> list[Path]:
    """Return the folders that hold results, among this one and two levels below it."""
    if not folder.is_dir():
        raise UserError(
            f"There is no folder at {folder}. Give one that train, eval, compare or demo wrote."
        )

    # A comparison stands for its runs, which would be too many for one page.
    if _holds(folder, _COMPARISON_FILES):
        return [folder]

    # Two levels reach the demo's eval/after, and a run's model/eval.
    subfolders = sorted([*folder.glob("*/"), *folder.glob("*/*/")])
    result_folders = []
    for path in (folder, *subfolders):
        if _holds_results(path):
            result_folders.append(path)

    if not result_folders:
        raise UserError(
            f"{folder} holds no run and no finished evaluation. Give the --out of train or eval."
        )
    return result_folders


def _holds_results(folder: Path) -> bool:
    if _holds(folder, _COMPARISON_FILES) or _holds(folder, _EVALUATION_FILES):
        return True
    return RunFolder(folder).is_ours()


def _holds(folder: Path, file_names: Sequence[str]) -> bool:
    return all((folder / name).is_file() for name in file_names)


def _shortest_name(path: Path, paths: Sequence[Path]) -> str:
    """Return the shortest ending of a path that no other has, such as "opd/seed-0"."""
    for length in range(1, len(path.parts)):
        ending = path.parts[-length:]
        all_endings = [other.parts[-length:] for other in paths]
        if all_endings.count(ending) == 1:
            return "/".join(ending)
    return "/".join(path.parts)


def _read_run(name: str, folder: RunFolder) -> StoredRun:
    settings = folder.settings()

    # A run that is under way, or was stopped, has only some of these files.
    summary = {}
    if folder.summary.is_file():
        summary = RUN_SUMMARY.read(folder.summary)

    pools = []
    for round_number in range(1, settings["rounds"] + 1):
        pool_file = folder.pool(round_number)
        if pool_file.is_file():
            pools.append(POOL.read(pool_file))

    teacher_check = None
    if folder.check.is_file():
        teacher_check = cast(CheckReport, TEACHER_CHECK.read(folder.check))

    steps = list(read_log(folder.metrics))
    return StoredRun(name, folder, settings, steps, summary, pools, teacher_check)


def _read_evaluations(
    names: dict[Path, str], runs: Sequence[StoredRun], videos: Path | None
) -> list[list[Evaluation]]:
    """Return the evaluations that `eval` wrote, with those on the same samples together."""
    evaluations_by_data = defaultdict(list)
    for path, name in names.items():
        if not _holds(path, _EVALUATION_FILES):
            continue

        protocol = SCORES.read(path / "scores.json").get("protocol", {})
        role = _role_by_weights(protocol, runs) or _role_by_name(path)
        predictions = _read_predictions(path, videos)

        # An evaluation that does not say what its data was is compared with no other.
        data_key = (protocol.get("data_hash", path), len(predictions))
        evaluations_by_data[data_key].append(Evaluation(name, role, predictions, protocol))

    tests = list(evaluations_by_data.values())
    for test in tests:
        test.sort(key=lambda evaluation: _ROLES.index(evaluation.role))
    return tests


def _role_by_weights(protocol: JsonObject, runs: Sequence[StoredRun]) -> str | None:
    """Return the role of an evaluated model that is some run's starting student or teacher."""
    model_hash = protocol.get("model_hash")
    for run in runs:
        models = run.settings["resolved"]
        if is_same_hash(model_hash, models["student"]["weights"]):
            return "before"

        for teacher in models["teachers"].values():
            if is_same_hash(model_hash, teacher["weights"]):
                return "teacher"
    return None


def _role_by_name(folder: Path) -> str:
    """Return the role that a folder's name gives, as "eval-before" or "teacher_8b" do."""
    name = folder.name.lower().removeprefix("eval").lstrip("-_")
    for role in _ROLES:
        if name.startswith(role):
            return role
    return "after"


def _read_validations(run: StoredRun, videos: Path | None) -> list[Evaluation]:
    """Return the predictions that a run stored for its validation samples, as one test."""
    predictions_by_role = {}
    for role in _ROLES:
        file = run.folder.validation(role)
        if file.is_file():
            predictions_by_role[role] = _read_predictions(file, videos)

    data = run.settings["val_data"] or "the held-out videos"
    protocol = {"data": f"{data}, the validation of {run.name}"}

    # Runs whose summaries have no baselines took their best step even if the start was better.
    kept_start = "baselines" in run.summary and not run.summary["best"]["step"]

    # The scores compare only on the videos that every model could read, or none could.
    lost_videos = _videos_that_only_some_lost(list(predictions_by_role.values()))
    validations = []
    for role, predictions in predictions_by_role.items():
        kept = []
        for prediction in predictions:
            if prediction.sample.video not in lost_videos:
                kept.append(prediction)
        validations.append(
            Evaluation(role, role, kept, protocol, is_validation=True, kept_start=kept_start)
        )
    return validations


def _videos_that_only_some_lost(validations: Sequence[Sequence[Prediction]]) -> set[str]:
    """Return the videos that failed in some of the validations, but not in all."""
    failed_videos = []
    for predictions in validations:
        videos = set()
        for prediction in predictions:
            if prediction.status == Status.FAILED:
                videos.add(prediction.sample.video)
        failed_videos.append(videos)

    if not failed_videos:
        return set()
    return set.union(*failed_videos) - set.intersection(*failed_videos)


def _read_predictions(path: Path, videos: Path | None) -> list[Prediction]:
    file = read_predictions(path)
    if file.faults:
        raise UserError(
            f"The predictions in {path} are damaged at {file.faults[0]}. Evaluate again."
        )

    # This replaces the paths that the predictions were stored with.
    if videos:
        samples = [prediction.sample for prediction in file.predictions]
        find_videos(samples, path, videos)
    return file.predictions
