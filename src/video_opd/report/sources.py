"""Finding and reading what the report is about."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from video_opd.data.finder import find_videos
from video_opd.errors import UserError
from video_opd.evaluation.formats import read_predictions
from video_opd.evaluation.predictions import Prediction
from video_opd.files import check_version
from video_opd.training.folder import RunFolder

_ORDER = {"before": 0, "after": 1, "teacher": 2}


class Run(NamedTuple):
    name: str
    folder: RunFolder
    config: dict[str, Any]
    steps: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until it has finished
    pools: list[dict[str, Any]]  # one for each round of selection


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
    sources, evaluations = Sources(), []
    for name, path in {path.resolve(): (name, path) for f in folders for name, path in _found(f)}.values():
        if (path / "compare.json").is_file():
            sources.comparisons.append(_json(path / "compare.json") | {"name": name})
        elif (path / "scores.json").is_file():
            evaluations.append((name, path))
        else:
            sources.runs.append(_run(name, RunFolder(path)))
    by_data: dict[object, list[Answers]] = {}
    for name, path in evaluations:
        protocol = _json(path / "scores.json").get("protocol", {})
        answers = Answers(name, _role(name, protocol, sources.runs), _predictions(path, videos), protocol)
        by_data.setdefault((protocol.get("data_hash", name), len(answers.predictions)), []).append(answers)
    for run in sources.runs:
        for role in _ORDER:
            if (file := run.folder.validation(role)).is_file():
                answers = Answers(
                    role, role, _predictions(file, videos), {"data": f"{run.config['val_data']} (validation)"}
                )
                by_data.setdefault((run.name, len(answers.predictions)), []).append(answers)
    sources.tests = [sorted(test, key=lambda answers: _ORDER[answers.role]) for test in by_data.values()]
    return sources


def _found(folder: Path) -> list[tuple[str, Path]]:
    """The folder and those near it, as a run's eval/ is. A comparison stands for its runs."""
    if not folder.is_dir():
        raise UserError(f"There is no folder at {folder}. Give one that train, eval, compare or demo wrote.")
    near = (
        [folder]
        if (folder / "compare.json").is_file()
        else [folder, *sorted([*folder.glob("*/"), *folder.glob("*/*/")])]
    )
    kinds = ("compare.json", "scores.json", "metrics.jsonl")
    found = [path for path in near if any((path / kind).is_file() for kind in kinds)]
    if not found:
        raise UserError(f"{folder} holds no run and no finished evaluation. Give the --out of train or eval.")
    return [(path.relative_to(folder).as_posix() if path != folder else folder.resolve().name, path) for path in found]


def _run(name: str, folder: RunFolder) -> Run:
    try:
        config = dict(yaml.safe_load(folder.config.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{folder.path} has no readable config.yaml, so it is not a run of ours.") from None
    check_version(config, folder.config)
    summary = _json(folder.summary) if folder.summary.is_file() else {}
    pools = [_json(file) for number in range(config.get("rounds", 1)) if (file := folder.pool(number + 1)).is_file()]
    return Run(name, folder, config, list(_steps(folder.metrics)), summary, pools)


def _steps(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # the half line of a job that is running, or was killed
            yield json.loads(line)


def _role(name: str, protocol: dict[str, Any], runs: Sequence[Run]) -> str:
    """By the model's weights where a run tells them, else by the folder's name."""
    for resolved in (run.config.get("resolved", {}) for run in runs):
        if protocol.get("model_hash") == resolved.get("student", {}).get("weights", ""):
            return "before"
        if protocol.get("model_hash") in (teacher["weights"] for teacher in resolved.get("teachers", {}).values()):
            return "teacher"
    return next((role for role in _ORDER if role in Path(name).name.lower()), "after")


def _predictions(path: Path, videos: Path | None) -> list[Prediction]:
    file = read_predictions(path)
    if file.faults:
        raise UserError(f"The predictions in {path} are damaged at {file.faults[0]}. Evaluate again.")
    if videos:
        find_videos([prediction.sample for prediction in file.predictions], path, videos)
    return file.predictions


def _json(path: Path) -> dict[str, Any]:
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Remove it, and run the command that wrote it again.") from None
    check_version(stored, path)
    return stored
