"""Quality against each kind of cost."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from video_opd.comparison.summary import COSTS
from video_opd.utils.files import atomic


def save(result: dict[str, Any], path: Path) -> None:
    with atomic(path) as scratch:
        figure(result).savefig(scratch, format="png", dpi=100)


def figure(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for panel, (cost, title) in zip(panels, COSTS.items(), strict=True):
        for index, (name, variant) in enumerate(result["variants"].items()):
            spent, miou = (
                np.array([point[key]["mean"] for point in variant["curve"]])
                for key in (cost, "miou")
            )
            margin = np.array([point["miou"]["margin"] or 0 for point in variant["curve"]])
            colour, style = f"C{index % 10}", ("-", "--", ":")[index // 10 % 3]
            panel.plot(spent, miou, style, color=colour, marker=".", label=name)
            band = np.clip([miou - margin, miou + margin], 0, 100)
            panel.fill_between(spent, band[0], band[1], color=colour, alpha=0.12, linewidth=0)
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("validation mIoU")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure
