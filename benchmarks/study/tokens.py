"""`python -m benchmarks.study.tokens OUT` teaches the good teacher to need fewer video tokens.

Student and teacher start as the same weights. The student is shown frames of half the size, which
cost a quarter of the tokens.
"""

from pathlib import Path

import typer

from benchmarks.study.runs import SHARED, Run, Settings, best_rate, result_of, tune, use_one_core
from benchmarks.study.tables import mean_test_miou
from benchmarks.study.task import ONE_CORE, make_task
from video_opd import evaluate
from video_opd.comparison.summary import markdown_table
from video_opd.demo.videos import SIDE
from video_opd.utils.files import write_text

_SMALL_SIDE = SIDE // 2
_UNTRAINED = {
    "the teacher, on large frames": SIDE,
    "the same weights, on small frames": _SMALL_SIDE,
}

_STEPS = 640
_STUDENT: Settings = SHARED | {"student": "good", "frame_size": _SMALL_SIDE}
_DISTILLED: Settings = _STUDENT | {"teacher": "good", "teacher_frame_size": SIDE, "data": "none"}
_VARIANTS = {
    "`opd`, no labels": _DISTILLED | {"method": "opd"},
    "`mixed`, no labels": _DISTILLED | {"method": "mixed"},
    "`sft`, all labels": _STUDENT | {"method": "sft", "data": "all"},
}


def main(out: Path, seeds: int = 3) -> None:
    """Write OUT/tokens.md. What has finished is not run again."""
    make_task(out, ["good"])
    use_one_core()

    rows = []
    # These two rows show what the smaller frames cost before any training.
    for name, frame_size in _UNTRAINED.items():
        scores = evaluate(
            out / "good", out / "test.jsonl", frame_size=frame_size, confidence="none", **ONE_CORE
        )
        rows.append({"": name, "test mIoU": f"{scores['miou']:.1f}", "rate": ""})

    for name, variant in _VARIANTS.items():
        rate = best_rate(tune(out, variant))
        settings = variant | {"learning_rate": rate, "steps": _STEPS}
        results = [result_of(Run(out, settings, seed)) for seed in range(seeds)]
        rows.append({"": name, "test mIoU": mean_test_miou(results), "rate": f"{rate:g}"})

    write_text(out / "tokens.md", [markdown_table(rows), "\n"])
    print((out / "tokens.md").read_text())


if __name__ == "__main__":
    typer.run(main)
