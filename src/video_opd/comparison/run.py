"""`compare`: several ways to train, each from the same start with several seeds."""

import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from video_opd.comparison import plot
from video_opd.comparison.summary import markdown, summarize
from video_opd.config.groups import is_url
from video_opd.data.annotations import each_file, load_samples, read_annotations
from video_opd.data.samples import digest
from video_opd.errors import UserError
from video_opd.evaluation.evaluate import evaluate
from video_opd.evaluation.score import scorable
from video_opd.files import claimed, read_log, write_json, write_text
from video_opd.formats import COMPARED_RUNS, COMPARISON, RUN_SUMMARY
from video_opd.models.source import ModelSource
from video_opd.training.config import TrainConfig
from video_opd.training.output.folder import RunFolder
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
    if any(c.model.runtime.feature_cache or shared.get("score_cache") for configs in plans.values() for c in configs):
        log.warning("The runs share a cache that the first of them pays for, so their costs do not compare.")
    if test_data:
        scorable(load_samples(test_data, shared.get("videos")), test_data)
    with claimed(out):
        runs = _run_all(plans, _Ledger(out), test_data)
        variants = {name: summarize(its) for name, its in runs.items()}
        result = COMPARISON.stamped({"seeds": seeds, "variants": variants})
        write_json(out / "compare.json", result)
        write_text(out / "compare.md", [markdown(result), "\n"])
        plot.save(result, out / "compare.png")
    return result


def _run_all(
    plans: dict[str, list[TrainConfig]], ledger: "_Ledger", test_data: Path | None
) -> dict[str, list[Settings]]:
    for configs in plans.values():  # wrong files and models show before the first run starts
        for config in configs:
            ledger.check(config)
    runs: dict[str, list[Settings]] = {name: [] for name in plans}
    for turn in zip(*plans.values(), strict=True):  # seed by seed, so that a machine's drift falls on all alike
        for name, config in zip(plans, turn, strict=True):
            if not RunFolder(config.out).summary.exists():
                log.info("%s, seed %d:", name, config.sampling.seed)
                ledger.begin(config)
                train(config)
            runs[name].append(_outcome(config, test_data))
    return runs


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
        scores = config.selection.score_cache or (
            out.with_name(f"{out.name}-scores") if config.curriculum.select or config.checks_teacher else None
        )
        configs.append(config.model_copy(update={"seed": seed, "out": out, "score_cache": scores}))
    return configs


def _outcome(config: TrainConfig, test_data: Path | None) -> Settings:
    """The run's curve of quality against cost. Selection and the check count as cost; validation does not."""
    folder = RunFolder(config.out)
    summary = RUN_SUMMARY.read(folder.summary)
    cost = {"steps": 0, "passes": 0, "seconds": 0.0}
    curve = [cost | {"miou": summary["start"]["miou"]}]
    for row in read_log(folder.metrics):
        for part in (row, *(row.get(name, {}) for name in ("selection", "teacher_check", "student_check"))):
            cost["passes"] += part.get("student_passes", 0) + part.get("teacher_passes", 0)
            cost["seconds"] += part.get("seconds", 0)
        cost["steps"] = row["step"]
        if "val_miou" in row:
            curve.append(cost | {"miou": row["val_miou"]})
    outcome: Settings = {"curve": curve}
    if test_data:
        options = dict(config.model)
        # The last step's model, since that is the one that the cost has bought.
        last = folder.checkpoint(summary["steps"])
        outcome["test"] = evaluate(
            last if last.exists() else folder.model, test_data, config.basics.videos, config.out / "test", **options
        )
    return outcome


class _Ledger:
    """Which settings each run in the folder was started with, so that only our own runs are reused or redone."""

    def __init__(self, out: Path) -> None:
        self._out, self._path = out, out / "runs.json"
        self._hashes: dict[str | Path, str] = {}
        self._runs: dict[str, Settings] = COMPARED_RUNS.read(self._path)["runs"] if self._path.exists() else {}

    def check(self, config: TrainConfig) -> None:
        known, wanted = self._runs.get(self._name(config)), self._settings(config)
        if config.out.exists() and known is None:
            raise UserError(f"{config.out} was not written by compare. Give another --out.")
        differing = [name for name, value in (known or {}).items() if wanted.get(name, value) != value]
        if differing and RunFolder(config.out).summary.exists():
            raise UserError(f"{config.out} holds a run that differs in {', '.join(differing)}. Give another --out.")

    def begin(self, config: TrainConfig) -> None:
        """An unfinished run starts over, and pays for its selection again."""
        for leftover in (config.out, config.out.with_name(f"{config.out.name}-scores")):
            shutil.rmtree(leftover, ignore_errors=True)
        self._runs[self._name(config)] = self._settings(config)
        COMPARED_RUNS.write(self._path, {"runs": self._runs})

    def _name(self, config: TrainConfig) -> str:
        return config.out.relative_to(self._out).as_posix()

    def _settings(self, config: TrainConfig) -> Settings:
        """With what the models and the data hold, in place of where they are."""

        def held(name: str | Path | None) -> str | None:
            if name and is_url(str(name)):
                return "served"
            if name and name not in self._hashes:
                is_data = isinstance(name, Path)
                self._hashes[name] = (
                    digest(read_annotations(Path(name)).samples)
                    if is_data
                    else ModelSource(str(name), config.model).identity()
                )
            return self._hashes[name] if name else None

        settings = config.model_dump(mode="json", exclude={"out", "score_cache", "workers", "videos"})
        settings |= {name: held(getattr(config, name)) for name in ("student", "teacher", "val_data")}
        settings["data"] = "".join(str(held(file)) for file in each_file(config.data))
        return settings | {"experts": {route: held(name) for route, name in config.teachers.experts.items()}}
