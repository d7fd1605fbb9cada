"""What `compare` is asked to do: a configuration for every variant and seed. No torch."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from video_opd.config.settings import UnusedSettingError, warn_of_unused
from video_opd.data.readers import DataSource
from video_opd.objectives.presets import DISTILLATION_METHODS, PAPER_METHODS
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

_VARIANT_NAME = re.compile(r"\w[\w ,=+-]*")
_SAME_FOR_ALL_VARIANTS = {"out", "seed", "val_data", "val_share"}

# With these, --select takes as many samples as TVDF would, but at random.
_RANDOM_SELECTION = {"trpv": False, "dbtp": False}


@dataclass(frozen=True)
class CompareRequest:
    """The runs of a comparison."""

    runs: dict[str, list[RunConfig]]  # by variant, one for each seed
    out: Path
    seeds: int
    test_data: DataSource | None


@dataclass(frozen=True)
class _FittedConfig:
    config: RunConfig
    unused_settings: set[str]


def make_compare_request(
    settings: JsonObject, methods: Sequence[str], seeds: int, test_data: DataSource | None = None
) -> CompareRequest:
    """Check the arguments of `compare`. Each variant is the shared settings with its own changes."""
    shared = dict(settings)
    variants = shared.pop("variants", None)
    if methods or variants is None:
        variants = _variants_for_methods(methods or PAPER_METHODS, shared)
    variants = _checked_variants(variants)

    if seeds < 1:
        raise UserError("compare needs at least one seed.")
    if shared.get("val_data") is None and not shared.get("val_share"):
        raise UserError(
            "compare follows quality through each run, "
            "so it needs labelled --val-data, or --val-share."
        )
    if any((shared | changes).get("data") is None for changes in variants.values()):
        raise UserError(
            "compare needs --data. For unlabelled videos, `video-opd label` writes that."
        )

    configs = _variant_configs(shared, variants)
    _warn_of_shared_caches(list(configs.values()))
    runs = {}
    for name, config in configs.items():
        runs[name] = [_config_for_seed(config, name, seed) for seed in range(seeds)]

    out = next(iter(configs.values())).job.out
    return CompareRequest(runs, out, seeds, test_data)


def _variants_for_methods(methods: Sequence[str], shared: JsonObject) -> dict[str, JsonObject]:
    """Return a variant for each method. As in the paper, the baselines do not get TVDF."""
    names = methods.split(",") if isinstance(methods, str) else methods
    names = [name.strip() for name in names]
    variants: dict[str, JsonObject] = {name: {"method": name} for name in names}

    baselines = [name for name in names if name not in DISTILLATION_METHODS]
    if shared.get("select") and baselines and len(baselines) < len(names):
        log.info(
            "TVDF is a part of the method, so %s select as many samples at random. "
            "To choose otherwise, give variants in a file.",
            ", ".join(baselines),
        )
        for name in baselines:
            variants[name] |= _RANDOM_SELECTION | {"coupling": False}
    return variants


def _checked_variants(variants: object) -> dict[str, JsonObject]:
    """Return the variants with their settings' names as Python spells them."""
    is_mapping = isinstance(variants, Mapping) and bool(variants)
    if not (is_mapping and all(isinstance(item, dict | None) for item in variants.values())):  # type: ignore[attr-defined]
        raise UserError("variants must give each name its settings, such as 'fast: {steps: 10}'.")

    checked = {}
    for key, changes in variants.items():  # type: ignore[attr-defined]
        name = str(key)
        if not _VARIANT_NAME.fullmatch(name):
            raise UserError(
                f"The variant {name!r} names a folder, so use letters, digits, spaces and dashes."
            )

        settings = (changes or {}).items()
        checked[name] = {str(setting).replace("-", "_"): value for setting, value in settings}
        fixed = sorted(_SAME_FOR_ALL_VARIANTS & checked[name].keys())
        if fixed:
            raise UserError(
                f"The variant {name!r} cannot change {', '.join(fixed)}: compare sets that for all."
            )
    return checked


def _variant_configs(shared: JsonObject, variants: dict[str, JsonObject]) -> dict[str, RunConfig]:
    """Return each variant's configuration. A shared setting goes to those that can use it."""
    configs = {}
    used_by_none = shared.keys() - {"method"}
    for name, changes in variants.items():
        fitted = _fit(shared, changes)
        configs[name] = fitted.config

        unused_changes = (fitted.unused_settings | {"val_metric"}) & changes.keys()
        warn_of_unused(sorted(unused_changes), f"in the variant {name!r}")
        used_by_none &= fitted.unused_settings | changes.keys() | {"seed", "val_metric"}

    warn_of_unused(sorted(used_by_none), "in any variant")
    return configs


def _fit(shared: JsonObject, changes: JsonObject) -> _FittedConfig:
    """Return a variant's configuration, without the shared settings that it would refuse."""
    kept = dict(shared)
    while True:
        try:
            config = RunConfig.from_flat(**kept | changes | {"val_metric": "miou"})
        except UnusedSettingError as error:
            if error.name in changes or error.name not in kept:
                raise
            del kept[error.name]
        else:
            unused = set(config.unused_settings()) | (shared.keys() - kept.keys())
            return _FittedConfig(config.without_unused_settings(), unused)


def _warn_of_shared_caches(configs: Sequence[RunConfig]) -> None:
    for config in configs:
        if config.model.runtime.feature_cache or config.selection.score_cache:
            log.warning(
                "The runs share a cache that the first of them pays for, "
                "so their costs do not compare."
            )
            return


def _config_for_seed(config: RunConfig, variant: str, seed: int) -> RunConfig:
    """Return one run's configuration. It pays for its own scores, unless the user shares them."""
    out = config.job.out / variant / f"seed-{seed}"
    score_cache = config.selection.score_cache
    if not score_cache and (config.curriculum.select or config.checks_teacher):
        score_cache = out.with_name(f"{out.name}-scores")
    return config.with_changes(seed=seed, out=out, score_cache=score_cache)
