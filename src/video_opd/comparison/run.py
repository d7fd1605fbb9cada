"""`compare`: several ways to train, each from the same start with several seeds."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from video_opd.comparison import plot
from video_opd.comparison.summary import markdown, summarize
from video_opd.config.settings import UnusedSettingError, warn_of_unused
from video_opd.data.readers import DataSource, annotation_files, load_samples
from video_opd.evaluation.evaluate import evaluate
from video_opd.evaluation.score import scorable
from video_opd.evaluation.summary import asks_questions
from video_opd.storage.overwrite import check_overwrite, is_stored_json
from video_opd.storage.schemas import COMPARED_RUNS, COMPARISON, RUN_SUMMARY
from video_opd.training.config import TrainConfig
from video_opd.training.continuing import has_new_length
from video_opd.training.run import train, vet
from video_opd.training.run_folder import RunFolder
from video_opd.utils.errors import UserError
from video_opd.utils.files import lock_dir, read_log, write_json, write_text

log = logging.getLogger(__name__)

Settings = dict[str, Any]

_FILES = ("runs.json", "compare.json", "compare.md", "compare.png")


def compare(
    shared: Settings,
    variants: Mapping[str, Settings],
    seeds: int,
    test_data: DataSource | None = None,
) -> dict[str, Any]:
    """Each variant is `shared` with its changes. Runs in the folder go on, or if finished are kept."""
    if shared.get("val_data") is None and not shared.get("val_share"):
        raise UserError(
            "compare follows quality through each run, so it needs labelled --val-data, or --val-share."
        )
    if any((shared | changes).get("data") is None for changes in variants.values()):
        raise UserError("compare needs --data. For bare videos, `video-opd label` writes that.")
    plans = _plans(shared, variants, seeds)
    configs = [config for its in plans.values() for config in its]
    out = configs[0].out.parents[1]
    if any(
        config.feature_cache or (shared.get("score_cache") and config.score_cache)
        for config in configs
    ):
        log.warning(
            "The runs share a cache that the first of them pays for, so their costs do not compare."
        )
    if test_data and asks_questions(
        scorable(load_samples(test_data, configs[0].videos, configs[0].columns), test_data)
    ):
        raise UserError(
            f"{test_data} holds multiple-choice questions, which only eval takes. Give queries to ground."
        )
    given = [
        test_data,
        *(files for first, *_ in plans.values() for files in (first.data, first.val_data)),
    ]
    data = {file for files in given if files for file in annotation_files(files)}
    with lock_dir(out):
        check_overwrite(
            [out / name for name in _FILES], data, is_stored_json(out / "runs.json", "runs")
        )
        for config in (config for config in configs if not config.seed or config.out.exists()):
            vet(config)  # wrong files and models show before the first run starts
        _record(out, configs)
        runs = _run_all(plans, test_data)
        variants = {name: summarize(its) for name, its in runs.items()}
        result = COMPARISON.with_version({"seeds": seeds, "variants": variants})
        write_json(out / "compare.json", result)
        write_text(out / "compare.md", [markdown(result), "\n"])
        plot.save(result, out / "compare.png")
    return result


def _record(out: Path, configs: list[TrainConfig]) -> None:
    path = out / "runs.json"
    earlier = COMPARED_RUNS.read(path)["runs"] if path.exists() else {}
    runs = {
        config.out.relative_to(out).as_posix(): config.model_dump(mode="json") for config in configs
    }
    COMPARED_RUNS.write(path, {"runs": earlier | runs})


def _run_all(
    plans: dict[str, list[TrainConfig]], test_data: DataSource | None
) -> dict[str, list[Settings]]:
    runs: dict[str, list[Settings]] = {name: [] for name in plans}
    for turn in zip(
        *plans.values(), strict=True
    ):  # seed by seed, so that a machine's drift falls on all alike
        for name, config in zip(plans, turn, strict=True):
            if not (folder := RunFolder(config.out)).summary.exists() or has_new_length(
                folder, config
            ):
                log.info("%s, seed %d:", name, config.sampling.seed)
                train(config)
            runs[name].append(_outcome(config, test_data))
    return runs


def _plans(
    shared: Settings, variants: Mapping[str, Settings], seeds: int
) -> dict[str, list[TrainConfig]]:
    """A shared setting goes to the variants that have a use for it."""
    plans, unused = {}, set(shared) - {"method"}
    for name, changes in variants.items():
        if not re.fullmatch(r"\w[\w ,=+-]*", name):
            raise UserError(
                f"The variant {name!r} names a folder, so use letters, digits, spaces and dashes."
            )
        changes = {str(setting).replace("-", "_"): value for setting, value in changes.items()}
        if fixed := {"out", "seed", "val_data", "val_share"} & changes.keys():
            raise UserError(
                f"The variant {name!r} cannot change {', '.join(sorted(fixed))}: compare sets that for all."
            )
        config, idle = _fitted(shared, changes)
        warn_of_unused(sorted((idle | {"val_metric"}) & changes.keys()), f"in the variant {name!r}")
        unused &= idle | changes.keys() | {"seed", "val_metric"}
        plans[name] = [_for_seed(config, name, seed) for seed in range(seeds)]
    warn_of_unused(sorted(unused), "in any variant")
    return plans


def _fitted(shared: Settings, changes: Settings) -> tuple[TrainConfig, set[str]]:
    """With the names of the settings that it has no use for."""
    settings: Settings = shared | changes | {"val_metric": "miou"}
    try:
        config = TrainConfig(**settings)
    except UnusedSettingError as idle:
        if idle.name in changes or idle.name not in shared:
            raise
        config, others = _fitted(
            {name: value for name, value in shared.items() if name != idle.name}, changes
        )
        return config, others | {idle.name}
    return config.without_unused_settings(), set(config.unused_settings())


def _for_seed(config: TrainConfig, name: str, seed: int) -> TrainConfig:
    """Unless the user shares the scores, each run pays for its own selection, so that costs compare."""
    out = config.out / name / f"seed-{seed}"
    own = out.with_name(f"{out.name}-scores") if config.select or config.checks_teacher else None
    return config.model_copy(
        update={"seed": seed, "out": out, "score_cache": config.score_cache or own}
    )


def _outcome(config: TrainConfig, test_data: DataSource | None) -> Settings:
    """The run's curve of quality against cost. Selection and the check count as cost; validation does not."""
    folder = RunFolder(config.out)
    summary = RUN_SUMMARY.read(folder.summary)
    cost = {"steps": 0, "passes": 0, "seconds": 0.0}
    curve = [cost | {"miou": summary["start"]["miou"]}]
    for row in read_log(folder.metrics):
        for part in (
            row,
            *(
                row.get(name, {})
                for name in ("selection", "teacher_check", "student_check", "label_check")
            ),
        ):
            cost["passes"] += part.get("student_passes", 0) + part.get("teacher_passes", 0)
            cost["seconds"] += part.get("seconds", 0)
        cost["steps"] = row["step"]
        if "val_miou" in row:
            curve.append(cost | {"miou": row["val_miou"]})
    outcome: Settings = {"curve": curve}
    if test_data:
        options = dict(config.model) | {"columns": config.columns, "join_rows": config.join_rows}
        # The last step's model, since that is the one that the cost has bought.
        last = folder.checkpoint(summary["steps"])
        outcome["test"] = evaluate(
            last if last.exists() else folder.model,
            test_data,
            config.basics.videos,
            config.out / "test",
            **options,
        )
    return outcome
