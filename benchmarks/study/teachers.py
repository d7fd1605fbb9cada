"""`python -m benchmarks.study.teachers OUT` measures `mixed` on a tenth of the labels, with each kind of teacher."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import typer

from benchmarks.study.runs import SHARED, Run, Settings, one_core, results, tune
from benchmarks.study.task import ONE_CORE, make_task
from video_opd import evaluate
from video_opd.comparison.summary import estimate, markdown_table, with_margin
from video_opd.utils.files import write_text

TEACHERS = ("good", "wide", "late", "confused", "random", "fixed", "doubting")
_STEPS = 480
_MIXED_RATE = 1.5e-3


def main(out: Path, seeds: int = 3, processes: int = 2) -> None:
    """Write OUT/teachers.md. What has finished is not run again."""
    make_task(out)
    one_core()

    labels_alone = SHARED | {"method": "sft", "data": "tenth"}
    rates = tune(out, labels_alone)
    variants = {
        "sft": labels_alone | {"learning_rate": max(rates, key=rates.__getitem__), "steps": _STEPS}
    }
    for teacher in TEACHERS:
        variants[teacher] = variants["sft"] | {
            "method": "mixed",
            "teacher": teacher,
            "learning_rate": _MIXED_RATE,
        }

    runs_by_name: dict[str, list[Settings]] = {name: [] for name in variants}
    with ProcessPoolExecutor(processes, get_context("spawn"), one_core) as pool:
        for seed in range(seeds):
            runs = [Run(out, settings, seed) for settings in variants.values()]
            for name, result in zip(variants, results(runs, pool), strict=True):
                runs_by_name[name].append(result)

    baseline = runs_by_name["sft"]
    rows = [_row(out, teacher, runs_by_name[teacher], baseline) for teacher in TEACHERS]
    heading = f"sft scores {with_margin(estimate([run['all'] for run in baseline]))}. Its rates gave {rates}."
    write_text(out / "teachers.md", [f"{heading}\n\n{markdown_table(rows)}\n"])
    print((out / "teachers.md").read_text())


def _row(out: Path, teacher: str, runs: list[Settings], baseline: list[Settings]) -> dict[str, str]:
    own_scores = evaluate(out / teacher, out / "test.jsonl", confidence="none", **ONE_CORE)
    gains = [
        run["all"] - labels_alone["all"] for run, labels_alone in zip(runs, baseline, strict=True)
    ]
    verdicts = [run["check"]["vetting"]["teachers"][0] for run in runs]
    return {
        "teacher": teacher,
        "its test mIoU": f"{own_scores['miou']:.1f}",
        "vetted, on validation": f"{fmean(verdict['miou_after'] for verdict in verdicts):.1f}",
        "`mixed`": with_margin(estimate([run["all"] for run in runs])),
        "gain over `sft`": with_margin(estimate(gains)),
        "least gain": f"{min(gains):.1f}",
    }


if __name__ == "__main__":
    typer.run(main)
