"""Results as text for a person."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left and the others to the right, with floats to two decimals."""
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def demo(mious: dict[str, float], out: Path) -> str:
    names = {"teacher": "teacher", "before": "student before", "after": "student after"}
    video, model = out / "videos" / "test-0000.mp4", out / "run" / "model"
    command = shlex.join(["video-opd", "ground", str(video), "the red square", "--model", str(model)])
    rows = [("held-out videos", "mIoU"), *((names[name], miou) for name, miou in mious.items())]
    return f"{table(rows)}\n\nTry the new student:\n  {command}"


def training(summary: dict[str, Any]) -> str:
    lines = []
    if "best" in summary:
        rows = [(name, *summary[name].values()) for name in ("start", "best")]
        lines.append(table([("validation", *summary["best"]), *rows]))
    if summary["bad_videos"]:
        lines.append(f"{len(summary['bad_videos'])} videos could not be used; summary.json lists them.")
    lines.append(f"Trained {summary['steps']} steps in {summary['seconds']:.0f} s. The model is in {summary['model']}")
    return "\n".join(lines)


def scores(result: dict[str, Any]) -> str:
    return table([(name, result[name]) for name in ("samples", "unparsed", "r@0.3", "r@0.5", "r@0.7", "miou")])


def groundings(results: Sequence[dict[str, Any]]) -> str:
    def when(result: dict[str, Any]) -> str:
        spans = ", ".join(f"{start:g} - {end:g} s" for start, end in result["spans"])
        return spans or f"no span in the answer {result['answer']!r}"

    return "\n".join(f"{result['query']}: {when(result)}" for result in results)
