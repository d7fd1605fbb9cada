"""`python -m benchmarks.study.no_labels OUT` runs the whole study's methods that need no label.

It takes the learning rates that the whole study chose, and so needs a fraction of the time.
"""

from pathlib import Path

import typer

from benchmarks.study import tables
from benchmarks.study.runs import (
    SHARED,
    Settings,
    run_variants,
    teacher_check_seconds,
    use_one_core,
    worker_pool,
)
from benchmarks.study.task import make_task

_RUN: Settings = SHARED | {"teacher": "doubting", "data": "none", "steps": 480}
_VARIANTS = {
    "opd, unchecked": _RUN | {"method": "opd", "learning_rate": 7e-4},
    "opd, checked": _RUN | {"method": "opd", "teacher_check": "both", "learning_rate": 7e-4},
    "mixed, no labels": _RUN | {"method": "mixed", "learning_rate": 1.5e-3},
}


def main(out: Path, seeds: int = 3, processes: int = 2) -> None:
    """Write OUT/no-labels.md. What has finished is not run again."""
    make_task(out, ["student", "doubting"])
    use_one_core()

    # The check is made before the workers start, so that no two of them make it.
    teacher_check_seconds(out, "doubting")
    with worker_pool(processes) as pool:
        results = run_variants(out, _VARIANTS, seeds, pool)

    sections = {"Methods": tables.scores_table(results), "The check": tables.checks_table(results)}
    tables.write_sections(out / "no-labels.md", sections)


if __name__ == "__main__":
    typer.run(main)
