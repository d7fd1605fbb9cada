"""`python -m benchmarks.study.teachers OUT` tries `mixed` under each kind of faulty teacher.

Every run has a tenth of the labels, and is compared with `sft` on those labels alone.
"""

from pathlib import Path
from statistics import fmean

import typer

from benchmarks.study.runs import (
    SHARED,
    RunResult,
    best_rate,
    run_variants,
    tune,
    use_one_core,
    worker_pool,
)
from benchmarks.study.tables import mean_test_miou, paired_gains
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
    use_one_core()

    # Only the baseline's learning rate is tuned, so that tuning cannot explain a gain.
    sft = SHARED | {"method": "sft", "data": "tenth"}
    tuning_scores = tune(out, sft)
    variants = {"sft": sft | {"learning_rate": best_rate(tuning_scores), "steps": _STEPS}}
    for teacher in TEACHERS:
        changes = {"method": "mixed", "teacher": teacher, "learning_rate": _MIXED_RATE}
        variants[teacher] = variants["sft"] | changes

    with worker_pool(processes) as pool:
        results = run_variants(out, variants, seeds, pool)

    baseline = results["sft"]
    rows = [_teacher_row(out, teacher, results[teacher], baseline) for teacher in TEACHERS]
    heading = f"sft scores {mean_test_miou(baseline)}. Its rates gave {tuning_scores}."
    write_text(out / "teachers.md", [f"{heading}\n\n{markdown_table(rows)}\n"])
    print((out / "teachers.md").read_text())


def _teacher_row(
    out: Path, teacher: str, results: list[RunResult], baseline: list[RunResult]
) -> dict[str, str]:
    teacher_scores = evaluate(out / teacher, out / "test.jsonl", confidence="none", **ONE_CORE)
    gains = paired_gains(results, baseline)

    # Each run vets the teacher: it fine-tunes or corrects it on the labels, and measures it again.
    vetted_mious = []
    for result in results:
        assert result.check
        (verdict,) = result.check["vetting"]["teachers"]
        vetted_mious.append(verdict["miou_after"])

    return {
        "teacher": teacher,
        "its test mIoU": f"{teacher_scores['miou']:.1f}",
        "vetted, on validation": f"{fmean(vetted_mious):.1f}",
        "`mixed`": mean_test_miou(results),
        "gain over `sft`": with_margin(estimate(gains)),
        "least gain": f"{min(gains):.1f}",
    }


if __name__ == "__main__":
    typer.run(main)
