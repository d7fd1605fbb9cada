"""`compare`: several ways to train, each from the same start with several seeds."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from video_opd.comparison.plot import plot
from video_opd.comparison.summary import markdown, summarize
from video_opd.errors import UserError
from video_opd.evaluation.evaluate import evaluate
from video_opd.files import FORMAT_VERSION, write_json, write_text
from video_opd.settings import ModelOptions
from video_opd.training.config import TrainConfig
from video_opd.training.run import train

log = logging.getLogger(__name__)

Settings = dict[str, Any]


def compare(
    shared: Settings, variants: Mapping[str, Settings], seeds: int, test_data: Path | None = None
) -> dict[str, Any]:
    """Each variant is `shared` with its changes. Finished runs in the folder are not run again."""
    if not shared.get("val_data"):
        raise UserError("compare follows quality through each run, so it needs labelled --val-data.")
    plans = {name: _plan(name, shared, changes, seeds) for name, changes in variants.items()}
    out = next(iter(plans.values()))[0].out.parents[1]
    ledger = _Ledger(out)
    for configs in plans.values():  # every mistake shows before the first run starts
        for config in configs:
            ledger.check(config)
    runs: dict[str, list[Settings]] = {name: [] for name in plans}
    for seed in range(seeds):  # in turns, so that a machine's drift falls on all variants alike
        for name, configs in plans.items():
            config = configs[seed]
            if not (config.out / "summary.json").exists():
                log.info("%s, seed %d:", name, seed)
                ledger.begin(config)
                train(config)
            runs[name].append(_outcome(config, test_data))
    result = {"format_version": FORMAT_VERSION, "seeds": seeds, "variants": {n: summarize(r) for n, r in runs.items()}}
    write_json(out / "compare.json", result)
    write_text(out / "compare.md", [markdown(result), "\n"])
    plot(result, out / "compare.png")
    return result


def _plan(name: str, shared: Settings, changes: Settings, seeds: int) -> list[TrainConfig]:
    if not re.fullmatch(r"\w[\w ,=+-]*", name):
        raise UserError(f"The variant {name!r} names a folder, so use letters, digits, spaces and dashes.")
    if fixed := {"out", "seed", "val_data"} & changes.keys():
        raise UserError(f"The variant {name!r} cannot change {', '.join(sorted(fixed))}: compare sets that for all.")
    settings: Settings = shared | changes | {"val_metric": "miou"}
    config = TrainConfig(**settings).without_idle_settings()
    configs = []
    for seed in range(seeds):
        out = config.out / name / f"seed-{seed}"
        # Unless the user shares the scores, each run pays for its own selection, so that costs compare.
        scores = config.score_cache or (out.with_name(f"{out.name}-scores") if config.select else None)
        configs.append(config.model_copy(update={"seed": seed, "out": out, "score_cache": scores}))
    return configs


def _outcome(config: TrainConfig, test_data: Path | None) -> Settings:
    """The run's curve of quality against cost. Selection counts as cost, and validation does not."""
    summary = json.loads((config.out / "summary.json").read_bytes())
    cost = {"steps": 0, "passes": 0, "seconds": 0.0}
    curve = [cost | {"miou": summary["start"]["miou"]}]
    for row in map(json.loads, (config.out / "metrics.jsonl").read_bytes().splitlines()):
        for part in (row, row.get("selection", {})):
            cost["passes"] += part.get("student_passes", 0) + part.get("teacher_passes", 0)
            cost["seconds"] += part.get("seconds", 0)
        cost["steps"] = row["step"]
        if "val_miou" in row:
            curve.append(cost | {"miou": row["val_miou"]})
    outcome: Settings = {"curve": curve}
    if test_data:
        options = config.model_dump(include=set(ModelOptions.model_fields))
        outcome["test"] = evaluate(config.out / "model", test_data, config.videos, config.out / "test", **options)
    return outcome


class _Ledger:
    """Which settings each run in the folder was started with, so that only our own runs are reused or redone."""

    def __init__(self, out: Path) -> None:
        self._out, self._path = out, out / "runs.json"
        self._runs: dict[str, Settings] = json.loads(self._path.read_bytes())["runs"] if self._path.exists() else {}

    def check(self, config: TrainConfig) -> None:
        known, wanted = self._runs.get(self._name(config)), self._settings(config)
        if config.out.exists() and (known is None or (known != wanted and (config.out / "summary.json").exists())):
            raise UserError(f"{config.out} holds a run with other settings. Give another --out.")

    def begin(self, config: TrainConfig) -> None:
        """An unfinished run starts over, and pays for its selection again."""
        for leftover in (config.out, config.out.with_name(f"{config.out.name}-scores")):
            shutil.rmtree(leftover, ignore_errors=True)
        self._runs[self._name(config)] = self._settings(config)
        write_json(self._path, {"format_version": FORMAT_VERSION, "runs": self._runs})

    def _name(self, config: TrainConfig) -> str:
        return config.out.relative_to(self._out).as_posix()

    def _settings(self, config: TrainConfig) -> Settings:
        return config.model_dump(mode="json", exclude={"out", "score_cache", "workers"}, exclude_defaults=True)
