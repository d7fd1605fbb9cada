"""Everything that the benchmark measures, in the order in which it is run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.real.baselines import blind_guess, pixel_regression
from benchmarks.real.datasets import Dataset
from benchmarks.real.results import Result
from benchmarks.real.runs import (
    LARGER_MODEL,
    RECIPE,
    Run,
    Settings,
    run_entry,
    untrained,
    with_other_inputs,
)
from benchmarks.real.siglip import siglip_head
from video_opd.config.yaml_files import read_config


@dataclass(frozen=True)
class Entry:
    """One row of a table."""

    name: str
    title: str
    measure: Callable[[Dataset, Settings], Result]


def _baseline(
    name: str, title: str, measure: Callable[[Dataset, str], Result], part: str = "train"
) -> Entry:
    return Entry(name, title, lambda dataset, _: measure(dataset, part))


def _trained(title: str, run: Run) -> Entry:
    return Entry(run.name, title, lambda dataset, shared: run_entry(dataset, run, shared))


_STUDENT = read_config(Path(RECIPE))["student"]
_SFT_ALL = Run("sft", "train", 1200)
_SFT_BRIEF = Run("sft-brief", "train", 200)

_FROM_SFT: Settings = {"method": "mixed", "student": _SFT_ALL, "teacher": _SFT_ALL}
_SMALL: Settings = {"frame_size": int(read_config(Path("fewer-tokens"))["frame_size"])}
_POOLING_RECIPE = read_config(Path("pooled-tokens"))
_POOLED: Settings = {"pooled_tokens": int(_POOLING_RECIPE["pooled_tokens"])}
# Pooling keeps the cues that its start was aligned with, so that recipe does not align again.
_AS_POOLING_RECIPE = {"learning_rate": _POOLING_RECIPE["learning_rate"], "align_features": False}


def _in_the_papers_setting(name: str, title: str, **changes: object) -> Entry:
    """Return an entry in the paper's setting.

    Its student already answers in the format, and its teacher has had six times the steps. Both
    have the same aligned features, so they differ only in what these methods train.
    """
    models: Settings = {"student": _SFT_BRIEF, "align_features": False}
    if changes.get("method") != "grpo":
        models["teacher"] = _SFT_ALL
    return _trained(title, Run(name, "train", 192, models | changes, learning_rates=(5e-5, 2e-4)))


_SELECTED: Settings = {"method": "opd", "select": 32, "other_queries": False}

TABLES = {
    "All labels": [
        _baseline("blind", "a blind guess", blind_guess),
        Entry("untrained", "SmolVLM2-256M, untrained", untrained),
        _baseline("pixels", "pixel regression", pixel_regression),
        _baseline("siglip", "SigLIP 2 with a head", siglip_head),
        _trained("`sft`", _SFT_ALL),
    ],
    "A quarter of the labels": [
        _baseline("pixels-quarter", "pixel regression", pixel_regression, "quarter"),
        _baseline("siglip-quarter", "SigLIP 2 with a head", siglip_head, "quarter"),
        _trained("`sft`, for 600 steps", Run("sft-quarter", "quarter", 600)),
        _trained("`sft`, for 1,200 steps", Run("sft-quarter-long", "quarter", 1200)),
        _trained(
            "`mixed`, from SmolVLM2-500M",
            Run("mixed", "quarter", 1200, {"method": "mixed", "teacher": LARGER_MODEL}),
        ),
        _trained(
            "`mixed`, from itself",
            Run("self-training", "quarter", 1200, {"method": "mixed", "teacher": _STUDENT}),
        ),
    ],
    "A quarter of the tokens": [
        _trained("`sft` on small frames", Run("sft-small", "train", 1200, _SMALL)),
        _trained(
            "distilled from `sft` on large frames",
            Run("distilled-small", "unlabelled", 1200, _FROM_SFT | _SMALL),
        ),
        Entry(
            "only-pooled",
            "`sft` on all tokens, then pooled",
            lambda dataset, shared: with_other_inputs(dataset, _SFT_ALL, _POOLED, shared),
        ),
        _trained("`sft` on pooled tokens", Run("sft-pooled", "train", 1200, _POOLED)),
        _trained(
            "distilled from `sft` on all tokens",
            Run("distilled-pooled", "unlabelled", 1200, _FROM_SFT | _POOLED | _AS_POOLING_RECIPE),
        ),
    ],
    "The paper's comparison": [
        _trained("the student: `sft` for 200 steps", _SFT_BRIEF),
        _in_the_papers_setting("opd-exact", "`opd`, exact", method="opd"),
        _in_the_papers_setting("opd-sampled", "`opd`, sampled", method="opd", estimator="sampled"),
        _in_the_papers_setting("grpo", "`grpo`", method="grpo"),
        _in_the_papers_setting("op-rkd", "`op-rkd`", method="op-rkd"),
        _in_the_papers_setting("op-fkd", "`op-fkd`", method="op-fkd"),
        _in_the_papers_setting("tvdf", "`opd` on TVDF's choice", **_SELECTED),
        _in_the_papers_setting(
            "random-choice", "`opd` on a random choice", **_SELECTED, trpv=False, dbtp=False
        ),
        _in_the_papers_setting(
            "tvdf-other-queries",
            "`opd` on TVDF's choice and its clips' other queries",
            **_SELECTED | {"other_queries": True},
        ),
    ],
}

# Each is the first entry minus the second, on the same test samples.
DIFFERENCES = [
    ("sft", "blind"),
    ("sft", "pixels"),
    ("sft", "siglip"),
    ("mixed", "sft-quarter"),
    ("mixed", "sft-quarter-long"),
    ("self-training", "sft-quarter"),
    ("self-training", "sft-quarter-long"),
    ("distilled-small", "sft"),
    ("distilled-small", "sft-small"),
    ("distilled-pooled", "sft"),
    ("distilled-pooled", "only-pooled"),
    ("distilled-pooled", "sft-pooled"),
    ("opd-exact", "sft-brief"),
    ("opd-exact", "grpo"),
    ("opd-sampled", "grpo"),
    ("opd-exact", "op-rkd"),
    ("opd-exact", "op-fkd"),
    ("tvdf", "random-choice"),
    ("tvdf-other-queries", "random-choice"),
]
