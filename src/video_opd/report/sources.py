"""Finding and reading what the report is about."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.video_lookup import find_videos
from video_opd.evaluation.formats import read_predictions
from video_opd.inference.prediction import Prediction
from video_opd.storage.schemas import COMPARISON, POOL, RUN_SUMMARY, SCORES, TEACHER_CHECK
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import read_log

_ORDER = {"before": 0, "after": 1, "teacher": 2}


class Run(NamedTuple):
    name: str
    folder: RunFolder
    config: dict[str, Any]
    steps: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until it has finished
    pools: list[dict[str, Any]]  # one for each round of selection
    check: dict[str, Any] | None  # of the teacher


class Answers(NamedTuple):
    name: str
    role: str  # before, after or teacher
    predictions: list[Prediction]
    protocol: dict[str, Any]


@dataclass
class Sources:
    runs: list[Run] = field(default_factory=list)
    tests: list[list[Answers]] = field(default_factory=list)  # each list is about the same samples
    comparisons: list[dict[str, Any]] = field(default_factory=list)


def read_sources(folders: Sequence[Path], videos: Path | None) -> Sources:
    found = list(dict.fromkeys(path.resolve() for folder in folders for path in _found(folder)))
    names = {path: _shortest_name(path, found) for path in found}
    sources = Sources(
        runs=[_run(names[path], RunFolder(path)) for path in found if RunFolder(path).is_ours()],
        comparisons=[
            COMPARISON.read(path / "compare.json") | {"name": names[path]}
            for path in found
            if _compares(path)
        ],
    )
    by_data: dict[object, list[Answers]] = {}
    for path in filter(_evaluates, found):
        protocol = SCORES.read(path / "scores.json").get("protocol", {})
        answers = Answers(
            names[path], _role(path, protocol, sources.runs), _predictions(path, videos), protocol
        )
        by_data.setdefault((protocol.get("data_hash", path), len(answers.predictions)), []).append(
            answers
        )
    for run in sources.runs:
        about = {
            "data": f"{run.config['val_data'] or 'the held-out videos'}, the validation of {run.name}",
            "validation": True,
            "kept_start": _kept_start(run),
        }
        files = {role: file for role in _ORDER if (file := run.folder.validation(role)).is_file()}
        if alike := _on_common_videos([_predictions(file, videos) for file in files.values()]):
            by_data[run.folder.path] = [
                Answers(r, r, its, about) for r, its in zip(files, alike, strict=True)
            ]
    sources.tests = [
        sorted(test, key=lambda answers: _ORDER[answers.role]) for test in by_data.values()
    ]
    return sources


def _kept_start(run: Run) -> bool:
    """Return whether no step was better than the start. A summary without baselines is of a run that never kept it."""
    return "baselines" in run.summary and not run.summary["best"]["step"]


def _on_common_videos(validations: list[list[Prediction]]) -> list[list[Prediction]]:
    """Without the videos that only some of them lost."""
    failed = [{p.sample.video for p in each if p.status == "failed"} for each in validations]
    lost = set.union(*failed) - set.intersection(*failed) if failed else set()
    return [[p for p in each if p.sample.video not in lost] for each in validations]


def _found(folder: Path) -> list[Path]:
    """The folder and those near it, as a run's eval/ is. A comparison stands for its runs."""
    if not folder.is_dir():
        raise UserError(
            f"There is no folder at {folder}. Give one that train, eval, compare or demo wrote."
        )
    near = (
        [folder]
        if _compares(folder)
        else [folder, *sorted([*folder.glob("*/"), *folder.glob("*/*/")])]
    )
    if not (
        found := [
            path
            for path in near
            if _compares(path) or _evaluates(path) or RunFolder(path).is_ours()
        ]
    ):
        raise UserError(
            f"{folder} holds no run and no finished evaluation. Give the --out of train or eval."
        )
    return found


def _shortest_name(path: Path, among: Sequence[Path]) -> str:
    endings = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
    return "/".join(
        next(end for end in endings if sum(other.parts[-len(end) :] == end for other in among) == 1)
    )


def _compares(path: Path) -> bool:
    return (path / "compare.json").is_file() and (path / "runs.json").is_file()


def _evaluates(path: Path) -> bool:
    return all(
        (path / name).is_file() for name in ("scores.json", "protocol.json", "predictions.jsonl")
    )


def _run(name: str, folder: RunFolder) -> Run:
    config = folder.settings()
    summary = RUN_SUMMARY.read(folder.summary) if folder.summary.is_file() else {}
    pools = [
        POOL.read(file)
        for number in range(config["rounds"])
        if (file := folder.pool(number + 1)).is_file()
    ]
    check = TEACHER_CHECK.read(folder.check) if folder.check.is_file() else None
    return Run(name, folder, config, list(read_log(folder.metrics)), summary, pools, check)


def _role(path: Path, protocol: dict[str, Any], runs: Sequence[Run]) -> str:
    """By the model's weights where a run tells them, else by the folder's name."""
    for resolved in (run.config["resolved"] for run in runs):
        if protocol.get("model_hash") == resolved["student"]["weights"]:
            return "before"
        if protocol.get("model_hash") in (
            teacher["weights"] for teacher in resolved["teachers"].values()
        ):
            return "teacher"
    name = path.name.lower().removeprefix("eval").lstrip("-_")
    return next((role for role in _ORDER if name.startswith(role)), "after")


def _predictions(path: Path, videos: Path | None) -> list[Prediction]:
    file = read_predictions(path)
    if file.faults:
        raise UserError(
            f"The predictions in {path} are damaged at {file.faults[0]}. Evaluate again."
        )
    if videos:
        find_videos([prediction.sample for prediction in file.predictions], path, videos)
    return file.predictions
