"""`python -m benchmarks.study OUT` compares the methods under a teacher that is partly wrong.

It writes OUT/study.md, and resumes after a stop. docs/benchmarks.md has the figures.
"""

import shutil
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import typer

from benchmarks.study import tables
from benchmarks.study.runs import (
    SHARED,
    VALIDATIONS_PER_RUN,
    Settings,
    TuningScores,
    best_rate,
    run_variants,
    teacher_check_seconds,
    tune,
    use_one_core,
    worker_pool,
)
from benchmarks.study.task import make_task
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos
from video_opd.utils.files import write_jsonl


@dataclass(frozen=True)
class Variant:
    """One way to train, and the steps of its final runs."""

    settings: Settings
    steps: int


_NO_LABELS: Settings = {"teacher": "doubting", "data": "none"}
# grpo, opd and mixed get the steps that take about equally long, with their checks. The rest take
# as many as mixed.
VARIANTS = {
    "grpo, all labels": Variant({"method": "grpo", "data": "all"}, 1000),
    "sft, all labels": Variant({"method": "sft", "data": "all"}, 960),
    "sft, a tenth": Variant({"method": "sft", "data": "tenth"}, 960),
    "opd, unchecked": Variant(_NO_LABELS | {"method": "opd"}, 840),
    "opd, checked": Variant(_NO_LABELS | {"method": "opd", "teacher_check": "both"}, 740),
    "mixed, no self-teaching": Variant(
        _NO_LABELS | {"method": "mixed", "self_teaching": False}, 960
    ),
    "mixed, no labels": Variant(_NO_LABELS | {"method": "mixed"}, 960),
}

# These only show where a gain comes from, and get fewer seeds.
ABLATIONS = ("opd, checked", "mixed, no self-teaching")
ABLATION_SEEDS = 3

DIFFERENCES = [
    ("mixed, no labels", "opd, unchecked"),
    ("opd, checked", "opd, unchecked"),
    ("mixed, no labels", "mixed, no self-teaching"),
    ("mixed, no labels", "grpo, all labels"),
]

_CONFUSED_TEACHER: Settings = {"teacher": "confused", "steps": 480, "self_teaching": False}
_DEMO_RUN: Settings = {
    "method": "opd",
    "student": "student",
    "teacher": "teacher",
    "data": "none",
    "steps": 60,
}


def main(out: Path, seeds: int = 5, processes: int = 2, length: float = 1.0) -> None:
    """Write OUT/study.md. --length multiplies the steps of the final runs."""
    make_task(out)
    use_one_core()

    # The checks are made before the workers start, so that no two of them make the same one.
    for teacher in ("doubting", "confused"):
        teacher_check_seconds(out, teacher)

    with worker_pool(processes) as pool:
        # Each variant gets its own best learning rate, chosen on validation.
        untuned = [SHARED | variant.settings for variant in VARIANTS.values()]
        tuning_scores = dict(zip(VARIANTS, pool.map(partial(tune, out), untuned), strict=True))

        tuned = {}
        for name, variant in VARIANTS.items():
            tuned[name] = _final_settings(variant, tuning_scores[name], length)
        results = run_variants(
            out, tuned, seeds, pool, ablations=ABLATIONS, ablation_seeds=ABLATION_SEEDS
        )

        # Two controls follow: a teacher that needs no check, and one that is consistently wrong.
        good_teacher_tables = _with_a_good_teacher(out / "demo", seeds, pool)
        confused = {"mixed, no labels": tuned["mixed, no labels"] | _CONFUSED_TEACHER}
        confused_results = run_variants(out, confused, seeds, pool)

    sections = {
        "Teachers": tables.models_table(out, ["student", "doubting", "confused"]),
        "Rates": tables.rates_table(tuning_scores),
        "Methods": tables.scores_table(results),
        "Differences": tables.differences_table(results, DIFFERENCES),
        "Validation by quarter": tables.curves_table(results),
        "The check": tables.checks_table(results),
        "A good teacher": good_teacher_tables,
        "A teacher that takes one colour for another": tables.scores_table(confused_results),
    }
    tables.write_sections(out / "study.md", sections)


def _final_settings(variant: Variant, tuning_scores: TuningScores, length: float) -> Settings:
    # The steps stay a multiple of the validations, so that the last of those is at the last step.
    steps = VALIDATIONS_PER_RUN * round(variant.steps * length / VALIDATIONS_PER_RUN)
    return SHARED | variant.settings | {"learning_rate": best_rate(tuning_scores), "steps": steps}


def _with_a_good_teacher(out: Path, seeds: int, pool: Executor) -> str:
    """Run the demo with and without the check, and return tables of what the check changes."""
    if not (out / "test.jsonl").exists():
        _make_demo_task(out)
    teacher_check_seconds(out, "teacher")

    variants = {"unchecked": _DEMO_RUN, "checked": _DEMO_RUN | {"teacher_check": "both"}}
    results = run_variants(out, variants, seeds, pool)

    scores = tables.scores_table(results)
    difference = tables.differences_table(results, [("checked", "unchecked")])
    return "\n\n".join([scores, difference, tables.checks_table(results)])


def _make_demo_task(out: Path) -> None:
    """Lay out the demo's models and videos as a task's folder."""
    for role in ("student", "teacher"):
        shutil.copytree(MODELS / role, out / role, dirs_exist_ok=True)

    rows = make_videos(out, "train", 240, seed=0)
    unlabelled = [{"video": row["video"], "query": row["query"]} for row in rows]
    write_jsonl(out / "none.jsonl", unlabelled)
    # This file is written last, so it shows that the folder is whole.
    write_jsonl(out / "test.jsonl", make_videos(out, "test", 60, seed=0))


if __name__ == "__main__":
    typer.run(main)
