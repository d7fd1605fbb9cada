"""The report's charts, each as an SVG picture in a data URL."""

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from video_opd.report.sources import Run

_CURVES = {
    "loss": "loss",
    "reward": "reward",
    "val_kl": "KL on held-out videos",
    "val_miou": "mIoU on held-out videos",
}
_FATES = {
    "chosen": ("kept", "#2563eb"),
    "passed_over": ("passed over", "#94a3b8"),
    "unreliable": ("the teacher is wrong", "#dc2626"),
    "skipped": ("could not be chosen", "#d6c7a1"),
}
_UNSCORED = -0.13  # where a sample lies that one model did not have to answer
_MOST_POINTS = 500


def curves(run: Run) -> str | None:
    start = {f"val_{name}": value for name, value in run.summary.get("start", {}).items()} | {
        "step": 0
    }
    series = {
        title: np.array(pairs)
        for name, title in _CURVES.items()
        if (
            pairs := [
                (row["step"], row[name]) for row in (start, *run.steps) if row.get(name) is not None
            ]
        )
    }
    if not series:
        return None
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    for panel, (title, points) in zip(
        figure.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True
    ):
        means = np.array(
            [part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]
        )
        panel.plot(
            *means.T,
            color="#2563eb",
            marker="o" if len(points) < 30 else "",
            markersize=3,
            linewidth=1.3,
        )
        panel.set_title(title, loc="left", fontsize=10)
        panel.xaxis.get_major_locator().set_params(integer=True)
        _plain(panel, "step", "")
    return picture(figure)


def pools(rounds: list[dict[str, Any]]) -> str:
    """A dot for each pair of IoUs, with an area that follows its samples."""
    figure = Figure(figsize=(2.2 + 3.6 * len(rounds), 3.6), layout="constrained")
    panels = figure.subplots(1, len(rounds), squeeze=False)[0]
    for number, (panel, pool) in enumerate(zip(panels, rounds, strict=True), 1):
        largest = max(cell["samples"] for cell in pool["cells"])
        for cell in sorted(pool["cells"], key=lambda cell: -cell["samples"]):
            place = (
                _UNSCORED if cell[axis] is None else cell[axis]
                for axis in ("student_iou", "teacher_iou")
            )
            panel.scatter(
                *place,
                s=8 + 220 * cell["samples"] / largest,
                color=_FATES[cell["fate"]][1],
                alpha=0.75,
                linewidths=0,
            )
        panel.plot([0, 1], [0, 1], color="#cbd5e1", linewidth=0.8, zorder=0)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks([_UNSCORED, 0, 0.5, 1], ["n/a", "0", "0.5", "1"])
        panel.set(xlim=(-0.22, 1.09), ylim=(-0.22, 1.09))
        panel.set_title(f"round {number}", loc="left", fontsize=10)
        _plain(panel, "student's IoU", "teacher's IoU")
    fates = Counter(cell["fate"] for pool in rounds for cell in pool["cells"])
    for label, colour in (_FATES[fate] for fate in _FATES if fate in fates):
        panels[0].scatter([], [], color=colour, label=label)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return picture(figure)


def ranking(rows: list[dict[str, Any]]) -> str:
    """Precision against the share kept, with a point for each confidence."""
    figure = Figure(figsize=(7, 2.9), layout="constrained")
    panel = figure.subplots()
    for row in rows:
        curve, area = row["confidence"]["curve"], row["confidence"]["auc"]
        label = row["name"].replace("$", r"\$") + (
            "" if area is None else f" (ROC area {area:.2f})"
        )
        panel.plot(
            [p["kept"] for p in curve],
            [p["precision"] for p in curve],
            marker="o",
            markersize=3,
            label=" " + label,
        )
    panel.set(xlim=(0, 102), ylim=(0, 104))
    _plain(panel, "share of the spans kept, the surest first, %", "precision at IoU 0.5, %")
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return picture(figure)


def picture(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _plain(panel: Axes, across: str, up: str) -> None:
    panel.set_xlabel(across, fontsize=9)
    panel.set_ylabel(up, fontsize=9)
    panel.tick_params(labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.2)
