"""The report's charts, each as an SVG picture in a data URL."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from video_opd.report.scores import ScoreRow
from video_opd.report.sources import StoredRun
from video_opd.utils.data_urls import data_url
from video_opd.utils.files import JsonObject


class _DotStyle(NamedTuple):
    """How the samples with one outcome of selection are drawn."""

    label: str
    colour: str


_BLUE = "#2563eb"
_CURVE_TITLES = {
    "loss": "loss",
    "reward": "reward",
    "val_kl": "KL on held-out videos",
    "val_miou": "mIoU on held-out videos",
}
_MAX_CURVE_POINTS = 500
_TOO_MANY_FOR_MARKERS = 30

# By the `fate` of a cell of a pool's histogram.
_DOT_STYLES = {
    "chosen": _DotStyle("kept", _BLUE),
    "passed_over": _DotStyle("passed over", "#94a3b8"),
    "unreliable": _DotStyle("the teacher is wrong", "#dc2626"),
    "skipped": _DotStyle("could not be chosen", "#d6c7a1"),
}
_UNSCORED = -0.13  # where on a model's axis a sample lies that the model did not have to answer


def svg_url(figure: Figure) -> str:
    """Return a figure as the `src` of an image."""
    file = io.BytesIO()

    # The date would only make two reports of the same results differ.
    figure.savefig(file, format="svg", metadata={"Date": None})
    return data_url(file.getvalue(), "image/svg+xml")


def training_curves(run: StoredRun) -> str | None:
    """Return a chart with a panel for each metric that the run logged, or None if it has none."""
    curves = _logged_curves(run)
    if not curves:
        return None

    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for panel, (title, points) in zip(panels, curves.items(), strict=True):
        steps, values = _averaged(points).T
        marker = "o" if len(points) < _TOO_MANY_FOR_MARKERS else ""
        panel.plot(steps, values, color=_BLUE, marker=marker, markersize=3, linewidth=1.3)
        panel.set_title(title, loc="left", fontsize=10)
        panel.xaxis.get_major_locator().set_params(integer=True)
        _style_axes(panel, "step", "")
    return svg_url(figure)


def selection_scatter(pools: Sequence[JsonObject]) -> str:
    """Return a chart of the teacher's IoU against the student's, with a panel for each round."""
    width = 2.2 + 3.6 * len(pools)  # in inches, for the legend and a square panel for each round
    figure = Figure(figsize=(width, 3.6), layout="constrained")
    panels = figure.subplots(1, len(pools), squeeze=False)[0]

    outcomes: set[str] = set()
    for round_number, (panel, pool) in enumerate(zip(panels, pools, strict=True), start=1):
        _draw_pool(panel, pool["cells"])
        panel.set_title(f"round {round_number}", loc="left", fontsize=10)
        _style_axes(panel, "student's IoU", "teacher's IoU")
        for cell in pool["cells"]:
            outcomes.add(cell["fate"])

    # Empty plots give the legend one entry for each outcome, all with dots of one size.
    for outcome, style in _DOT_STYLES.items():
        if outcome in outcomes:
            panels[0].scatter([], [], color=style.colour, label=style.label)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return svg_url(figure)


def confidence_curves(rows: Sequence[ScoreRow]) -> str:
    """Return a chart of each model's precision against the share of its spans that are kept."""
    figure = Figure(figsize=(7, 2.9), layout="constrained")
    panel = figure.subplots()

    for row in rows:
        ranking = row.scores["confidence"]

        # Matplotlib reads text between dollar signs as a formula, and leaves a label that starts
        # with an underscore out of the legend.
        label = " " + row.name.replace("$", r"\$")
        if ranking["auc"] is not None:
            label += f" (ROC area {ranking['auc']:.2f})"

        # The curve has a point for each threshold of confidence.
        shares_kept = []
        precisions = []
        for point in ranking["curve"]:
            shares_kept.append(point["kept"])
            precisions.append(point["precision"])
        panel.plot(shares_kept, precisions, marker="o", markersize=3, label=label)

    panel.set(xlim=(0, 102), ylim=(0, 104))
    _style_axes(panel, "share of the spans kept, the surest first, %", "precision at IoU 0.5, %")
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return svg_url(figure)


def _logged_curves(run: StoredRun) -> dict[str, np.ndarray]:
    """Return each logged metric by its title, as an array of shape (points, 2): step and value."""
    # The validation before the first step is in the summary, and not in the log.
    start = {}
    for name, value in run.summary.get("start", {}).items():
        start[f"val_{name}"] = value
    start["step"] = 0

    curves = {}
    for name, title in _CURVE_TITLES.items():
        points = []
        for metrics in (start, *run.steps):
            if metrics.get(name) is not None:
                points.append((metrics["step"], metrics[name]))
        if points:
            curves[title] = np.array(points)
    return curves


def _averaged(points: np.ndarray) -> np.ndarray:
    """Return a long curve as the means of consecutive points, which keeps the page small."""
    chunk_count = min(len(points), _MAX_CURVE_POINTS)

    means = []
    for chunk in np.array_split(points, chunk_count):
        means.append(chunk.mean(axis=0))
    return np.array(means)


def _draw_pool(panel: Axes, cells: Sequence[JsonObject]) -> None:
    """Draw a dot for each cell of a histogram, with an area that grows with its samples."""
    # The largest dots are drawn first, so that they do not hide the small ones.
    largest_first = sorted(cells, key=lambda cell: -cell["samples"])
    max_samples = largest_first[0]["samples"]
    for cell in largest_first:
        panel.scatter(
            _axis_position(cell["student_iou"]),
            _axis_position(cell["teacher_iou"]),
            s=8 + 220 * cell["samples"] / max_samples,
            color=_DOT_STYLES[cell["fate"]].colour,
            alpha=0.75,
            linewidths=0,
        )

    # On the diagonal, the two models are equally good.
    panel.plot([0, 1], [0, 1], color="#cbd5e1", linewidth=0.8, zorder=0)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_ticks([_UNSCORED, 0, 0.5, 1], ["n/a", "0", "0.5", "1"])
    panel.set(xlim=(-0.22, 1.09), ylim=(-0.22, 1.09))


def _axis_position(iou: float | None) -> float:
    return _UNSCORED if iou is None else iou


def _style_axes(panel: Axes, x_label: str, y_label: str) -> None:
    panel.set_xlabel(x_label, fontsize=9)
    panel.set_ylabel(y_label, fontsize=9)
    panel.tick_params(labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.2)
