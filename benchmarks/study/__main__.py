"""The study of docs/study.md: `python -m benchmarks.study OUT`. It writes OUT/study.md, and goes on after a stop."""

import shutil
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

import typer

from benchmarks.study.runs import (
    RATES,
    SHARED,
    Run,
    Settings,
    check_seconds,
    one_core,
    results,
    tune,
)
from benchmarks.study.task import ONE_CORE, make_task
from video_opd import evaluate
from video_opd.comparison.summary import estimate, markdown_table, with_margin
from video_opd.demo.run import MODELS
from video_opd.demo.videos import make_videos
from video_opd.utils.files import write_jsonl, write_text

CHECKED = {"method": "mixed", "teacher": "doubting"}
# GRPO, opd and mixed get the steps that take about equally long, checks included. The rest take as many as mixed.
METHODS: dict[str, tuple[Settings, int]] = {
    "grpo, all labels": ({"method": "grpo", "data": "all"}, 1000),
    "sft, all labels": ({"method": "sft", "data": "all"}, 960),
    "sft, a tenth": ({"method": "sft", "data": "tenth"}, 960),
    "opd, unchecked": ({"method": "opd", "teacher": "doubting", "data": "none"}, 840),
    "opd, checked": (
        {"method": "opd", "teacher": "doubting", "data": "none", "teacher_check": "both"},
        740,
    ),
    "mixed, no self-teaching": (CHECKED | {"data": "none", "self_teaching": False}, 960),
    "mixed, no labels": (CHECKED | {"data": "none"}, 960),
}
ABLATIONS, ABLATION_SEEDS = ("opd, checked", "mixed, no self-teaching"), 3
CONFUSED = {"teacher": "confused", "steps": 480, "self_teaching": False}
DIFFERENCES = [
    ("mixed, no labels", "opd, unchecked"),
    ("opd, checked", "opd, unchecked"),
    ("mixed, no labels", "mixed, no self-teaching"),
    ("mixed, no labels", "grpo, all labels"),
]
SOURCES = ("all", "sound", "unsure", "where", "what")


def main(out: Path, seeds: int = 5, processes: int = 2, length: float = 1.0) -> None:
    """`length` multiplies the steps of the final runs."""
    make_task(out)
    one_core()
    for teacher in ("doubting", "confused"):
        check_seconds(out, teacher)
    tables = {}
    with ProcessPoolExecutor(processes, get_context("spawn"), one_core) as pool:
        names = list(METHODS)
        grids = dict(
            zip(
                names,
                pool.map(tune, [out] * len(names), (SHARED | METHODS[n][0] for n in names)),
                strict=True,
            )
        )
        tuned = {
            name: SHARED | METHODS[name][0] | {"learning_rate": max(grid, key=grid.__getitem__)}
            for name, grid in grids.items()
        }
        tuned = {
            name: its | {"steps": 4 * round(METHODS[name][1] * length / 4)}
            for name, its in tuned.items()
        }
        found = paired(out, tuned, seeds, pool)
        confused = {"mixed, no labels": tuned["mixed, no labels"] | CONFUSED}
        tables["Teachers"] = starts(out)
        tables["Rates"] = markdown_table(
            [
                {"": n, **{f"{r:g}": f"{grid[r]:.1f}" if r in grid else "" for r in RATES}}
                for n, grid in grids.items()
            ]
        )
        tables["Methods"], tables["Differences"] = scores(found), differences(found, DIFFERENCES)
        tables["Validation by quarter"] = curves(found)
        tables["The check"] = checks(found)
        tables["A good teacher"] = good_teacher(out / "demo", seeds, pool)
        tables["A teacher that takes one colour for another"] = scores(
            paired(out, confused, seeds, pool)
        )
    write_text(out / "study.md", (f"## {title}\n\n{text}\n\n" for title, text in tables.items()))
    print((out / "study.md").read_text())


def paired(
    out: Path, variants: dict[str, Settings], seeds: int, pool: Executor
) -> dict[str, list[Settings]]:
    """Seed by seed, so that a machine's drift falls on all alike."""
    runs = [
        (n, seed)
        for seed in range(seeds)
        for n in variants
        if seed < ABLATION_SEEDS or n not in ABLATIONS
    ]
    found = dict(
        zip(
            runs,
            results((Run(out, variants[name], seed) for name, seed in runs), pool),
            strict=True,
        )
    )
    return {name: [its for (whose, _), its in found.items() if whose == name] for name in variants}


def good_teacher(out: Path, seeds: int, pool: Executor) -> str:
    """The demo, with and without the check."""
    if not (out / "test.jsonl").exists():
        for role in ("student", "teacher"):
            shutil.copytree(MODELS / role, out / role, dirs_exist_ok=True)
        rows = make_videos(out, "train", 240, 0)
        write_jsonl(
            out / "none.jsonl", ({"video": row["video"], "query": row["query"]} for row in rows)
        )
        write_jsonl(out / "test.jsonl", make_videos(out, "test", 60, 0))
    check_seconds(out, "teacher")
    demo = {
        "method": "opd",
        "student": "student",
        "teacher": "teacher",
        "data": "none",
        "steps": 60,
    }
    found = paired(
        out, {"unchecked": demo, "checked": demo | {"teacher_check": "both"}}, seeds, pool
    )
    return "\n\n".join(
        [scores(found), differences(found, [("checked", "unchecked")]), checks(found)]
    )


def starts(out: Path) -> str:
    rows = []
    for name in ("student", "doubting", "confused"):
        found = evaluate(out / name, out / "test.jsonl", out=out / "eval" / name, **ONE_CORE)
        parts = {"all": found} | found["by"]["source"]
        rows.append({"": name, **{source: f"{parts[source]['miou']:.1f}" for source in SOURCES}})
    return markdown_table(rows)


def scores(found: dict[str, list[Settings]]) -> str:
    def row(runs: list[Settings]) -> dict[str, str]:
        cells = {
            source: with_margin(estimate([run[source] for run in runs]))
            for source in SOURCES
            if source in runs[0]
        }
        return cells | {"seconds": f"{median(run['seconds'] for run in runs):.0f}"}

    return markdown_table([{"": name, **row(runs)} for name, runs in found.items()])


def differences(found: dict[str, list[Settings]], pairs: list[tuple[str, str]]) -> str:
    def change(first: str, second: str) -> str:
        return with_margin(
            estimate(
                [a["all"] - b["all"] for a, b in zip(found[first], found[second], strict=False)]
            )
        )

    return markdown_table(
        [
            {"this": first, "less this": second, "mIoU": change(first, second)}
            for first, second in pairs
        ]
    )


def curves(found: dict[str, list[Settings]]) -> str:
    means = {
        name: map(fmean, zip(*(run["curve"] for run in runs), strict=True))
        for name, runs in found.items()
    }
    return markdown_table(
        [
            {"": n, **{f"{at}/4": f"{m:.1f}" for at, m in enumerate(its, 1)}}
            for n, its in means.items()
        ]
    )


def checks(found: dict[str, list[Settings]]) -> str:
    rows = []
    for name, check in (
        (name, runs[0]["check"]) for name, runs in found.items() if runs[0]["check"]
    ):
        parts = {"all": check} | check["by_source"]
        row = {
            source: f"{100 * parts[source]['share']:.0f}%" if source in parts else ""
            for source in SOURCES
        }
        rows.append({"": name, **row})
    return markdown_table(rows)


if __name__ == "__main__":
    typer.run(main)
