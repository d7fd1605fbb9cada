"""The plot of a comparison: quality against each kind of cost."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from video_opd.comparison.records import ComparisonReport, Estimate
from video_opd.utils.files import atomic

_COST_TITLES = {"steps": "steps", "passes": "prompt passes", "seconds": "seconds"}

# Matplotlib has ten colours, C0 to C9. Further variants repeat them with another kind of line.
_COLOUR_COUNT = 10
_LINE_STYLES = ("-", "--", ":")


def save_plot(report: ComparisonReport, path: Path) -> None:
    """Write the plot as a PNG file."""
    with atomic(path) as scratch:
        draw_plot(report).savefig(scratch, format="png", dpi=100)


def draw_plot(report: ComparisonReport) -> Figure:
    """Return a figure with a panel for each kind of cost, and a line for each variant."""
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(_COST_TITLES), sharey=True)

    for panel, (cost, title) in zip(panels, _COST_TITLES.items(), strict=True):
        for index, (name, variant) in enumerate(report["variants"].items()):
            _draw_curve(panel, variant["curve"], cost, name, index)
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)

    # The panels have the same lines, so the first one's legend serves for all.
    panels[0].set_ylabel("validation mIoU")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return figure


def _draw_curve(
    panel: Axes, curve: Sequence[Mapping[str, Estimate]], cost: str, name: str, index: int
) -> None:
    """Draw a variant's mean mIoU against one cost, inside a band for its 95% interval."""
    points = []
    for point in curve:
        quality = point["miou"]
        mean_cost = point[cost]["mean"]
        points.append((mean_cost, quality["mean"], quality["margin"] or 0))
    spent, miou, margin = np.array(points).T

    colour_cycle, colour_index = divmod(index, _COLOUR_COUNT)
    colour = f"C{colour_index}"
    line_style = _LINE_STYLES[colour_cycle % len(_LINE_STYLES)]
    panel.plot(spent, miou, line_style, color=colour, marker=".", label=name)

    # With few seeds, an interval can reach beyond what a percentage can be.
    lower = np.clip(miou - margin, 0, 100)
    upper = np.clip(miou + margin, 0, 100)
    panel.fill_between(spent, lower, upper, color=colour, alpha=0.12, linewidth=0)
