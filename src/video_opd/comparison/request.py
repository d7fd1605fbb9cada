"""What `compare` is asked to do: a configuration for every variant and seed. No torch."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from video_opd.config.settings import UnusedSettingError, warn_of_unused
from video_opd.data.readers import DataSource
from video_opd.objectives.presets import DISTILLATION_METHODS, PAPER_METHODS
from video_opd.training.config import RunConfig
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

# A variant's name is also its folder's, so it has no dot or slash. "lr=1e-5, lora" is one.
_VARIANT_NAME = re.compile(r"\w[\w ,=+-]*")
_SAME_FOR_ALL_VARIANTS = {"out", "seed", "val_data", "val_share"}

# With these, --select takes as many samples as TVDF would, but at random.
_RANDOM_SELECTION = {"trpv": False, "dbtp": False, "coupling": False}


@dataclass(frozen=True)
class CompareRequest:
    """The runs of a comparison."""

    runs: dict[str, list[RunConfig]]  # by variant, one for each seed
    out: Path
    seeds: int
    test_data: DataSource | None

    @property
    def all_runs(self) -> list[RunConfig]:
        """The configuration of every seed of every variant."""
        return list(chain.from_iterable(self.runs.values()))

    @property
    def first_seeds(self) -> list[RunConfig]:
        """One run of each variant. Its other seeds have the same models and data."""
        return [configs[0] for configs in self.runs.values()]


@dataclass(frozen=True)
class _VariantConfig:
    """A variant's configuration, and the settings that were left out of it."""

    config: RunConfig
    unused_settings: set[str]


def make_compare_request(
    settings: JsonObject, methods: Sequence[str], seeds: int, test_data: DataSource | None = None
) -> CompareRequest:
    """Check the arguments of `compare`, without opening any file.

    A variant is the shared settings with its own changes on top. `methods` gives a variant for
    each method, and overrides the `variants` among the settings.
    """
    shared = dict(settings)
    variants = shared.pop("variants", None)
    if methods or variants is None:
        variants = _variants_for_methods(methods or PAPER_METHODS, shared)
    variants = _validated_variants(variants)

    if seeds < 1:
        raise UserError("compare needs at least one seed.")
    _require_data(shared, variants)

    configs = _variant_configs(shared, variants)
    _warn_of_shared_caches(configs.values())

    runs = {}
    for name, config in configs.items():
        runs[name] = [_config_for_seed(config, name, seed) for seed in range(seeds)]

    # No variant can change --out, so any of them tells it.
    first_config = next(iter(configs.values()))
    return CompareRequest(runs, first_config.job.out, seeds, test_data)


def _variants_for_methods(methods: Sequence[str], shared: JsonObject) -> dict[str, JsonObject]:
    """Return a variant for each method. As in the paper, the baselines do not get TVDF."""
    if isinstance(methods, str):
        methods = methods.split(",")

    variants: dict[str, JsonObject] = {}
    for method in methods:
        name = method.strip()
        variants[name] = {"method": name}

    # Where only baselines are compared, the settings of selection can only be meant for them.
    baselines = [name for name in variants if name not in DISTILLATION_METHODS]
    compares_with_baselines = 0 < len(baselines) < len(variants)

    if shared.get("select") and compares_with_baselines:
        log.info(
            "TVDF is a part of the method, so %s select as many samples at random. "
            "To choose otherwise, give variants in a file.",
            ", ".join(baselines),
        )
        for name in baselines:
            variants[name] |= _RANDOM_SELECTION
    return variants


def _validated_variants(variants: object) -> dict[str, JsonObject]:
    """Return each variant's changes, after raising if the variants are malformed."""
    malformed = UserError("variants must give each name its settings, such as 'fast: {steps: 10}'.")
    if not isinstance(variants, Mapping) or not variants:
        raise malformed

    validated = {}
    for name, changes in variants.items():
        # In YAML, a name with nothing after it has the value None.
        if not isinstance(changes, dict | None):
            raise malformed
        validated[str(name)] = _validated_changes(str(name), changes or {})
    return validated


def _validated_changes(variant: str, changes: JsonObject) -> JsonObject:
    """Return one variant's changes, with the settings' names as Python spells them."""
    if not _VARIANT_NAME.fullmatch(variant):
        raise UserError(
            f"The variant {variant!r} names a folder, so use letters, digits, spaces and dashes."
        )

    renamed = {}
    for setting, value in changes.items():
        renamed[str(setting).replace("-", "_")] = value

    fixed = sorted(_SAME_FOR_ALL_VARIANTS & renamed.keys())
    if fixed:
        raise UserError(
            f"The variant {variant!r} cannot change {', '.join(fixed)}: compare sets that for all."
        )
    return renamed


def _require_data(shared: JsonObject, variants: dict[str, JsonObject]) -> None:
    """Raise unless every variant has data to train on and to validate on."""
    if shared.get("val_data") is None and not shared.get("val_share"):
        raise UserError(
            "compare follows quality through each run, "
            "so it needs labelled --val-data, or --val-share."
        )

    for changes in variants.values():
        if (shared | changes).get("data") is None:
            raise UserError(
                "compare needs --data. For unlabelled videos, `video-opd label` writes that."
            )


def _variant_configs(shared: JsonObject, variants: dict[str, JsonObject]) -> dict[str, RunConfig]:
    """Return each variant's configuration. A shared setting goes to those that can use it."""
    configs = {}
    used_by_none = shared.keys() - {"method"}

    for name, changes in variants.items():
        variant = _variant_config(shared, changes)
        configs[name] = variant.config

        # The comparison sets these two itself, so a user's values for them do nothing.
        unused = variant.unused_settings | {"seed", "val_metric"}
        unused_changes = sorted(unused & changes.keys())
        warn_of_unused(unused_changes, f"in the variant {name!r}")

        # A shared setting does nothing for a variant that replaces it, either.
        used_by_none &= unused | changes.keys()

    warn_of_unused(sorted(used_by_none), "in any variant")
    return configs


def _variant_config(shared: JsonObject, changes: JsonObject) -> _VariantConfig:
    """Return a variant's configuration, without the shared settings that it would refuse."""
    kept = dict(shared)

    # A configuration refuses one unused setting at a time, so they are dropped one by one.
    while True:
        # Of the validation metrics, only mIoU means the same for every method.
        settings = kept | changes | {"val_metric": "miou"}
        try:
            config = RunConfig.from_flat(**settings)
            break
        except UnusedSettingError as error:
            is_shared = error.name in kept and error.name not in changes
            if not is_shared:
                raise
            del kept[error.name]

    refused = shared.keys() - kept.keys()
    unused = refused | set(config.unused_settings())
    return _VariantConfig(config.without_unused_settings(), unused)


def _warn_of_shared_caches(configs: Iterable[RunConfig]) -> None:
    for config in configs:
        if config.model.runtime.feature_cache or config.selection.score_cache:
            log.warning(
                "The runs share a cache that the first of them pays for, "
                "so their costs do not compare."
            )
            return


def _config_for_seed(config: RunConfig, variant: str, seed: int) -> RunConfig:
    """Return the configuration of one run of a variant."""
    out = config.job.out / variant / f"seed-{seed}"

    # Each run pays for its own scores, so that costs compare, unless the user shares a cache.
    score_cache = config.selection.score_cache
    scores_samples = config.curriculum.select or config.checks_teacher
    if scores_samples and not score_cache:
        score_cache = out.with_name(f"{out.name}-scores")

    return config.with_changes(seed=seed, out=out, score_cache=score_cache)
