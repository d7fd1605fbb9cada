"""`python -m benchmarks.study.tokens OUT` distils the good teacher into itself, at a quarter of its video tokens."""

from pathlib import Path

import typer

from benchmarks.study.runs import SHARED, Run, one_core, result
from benchmarks.study.task import ONE_CORE, make_task
from video_opd import evaluate
from video_opd.comparison.summary import estimate, markdown_table, with_margin
from video_opd.demo.videos import SIDE
from video_opd.utils.files import write_text

_SMALL = SHARED | {"student": "good", "frame_size": SIDE // 2, "steps": 320, "learning_rate": 7e-4}
_VARIANTS = {
    "`opd`, no labels": _SMALL
    | {"method": "opd", "teacher": "good", "teacher_frame_size": SIDE, "data": "none"},
    "`sft`, a tenth of the labels": _SMALL | {"method": "sft", "data": "tenth"},
    "`sft`, all labels": _SMALL | {"method": "sft", "data": "all"},
}


def main(out: Path, seeds: int = 3) -> None:
    """Write OUT/tokens.md. What has finished is not run again."""
    make_task(out)
    one_core()

    rows = []
    for name, size in {
        "the teacher, on large frames": SIDE,
        "the same weights, on small frames": SIDE // 2,
    }.items():
        scores = evaluate(
            out / "good", out / "test.jsonl", frame_size=size, confidence="none", **ONE_CORE
        )
        rows.append({"": name, "test mIoU": f"{scores['miou']:.1f}"})

    for name, settings in _VARIANTS.items():
        mious = [result(Run(out, settings, seed))["all"] for seed in range(seeds)]
        rows.append({"": name, "test mIoU": with_margin(estimate(mious))})

    write_text(out / "tokens.md", [markdown_table(rows), "\n"])
    print((out / "tokens.md").read_text())


if __name__ == "__main__":
    typer.run(main)
