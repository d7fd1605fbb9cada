"""Means over seeds, with their intervals."""

import statistics
from collections.abc import Sequence
from typing import Any

# Student's t for a 95% interval, by degrees of freedom. Beyond these, 1.96 + 2.6/df is within 1%.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
COSTS = {"steps": "steps", "passes": "prompt passes", "seconds": "seconds"}


def estimate(values: Sequence[float]) -> dict[str, Any]:
    """The mean, and half the width of its 95% interval. One value gives no interval."""
    freedom, margin = len(values) - 1, None
    if freedom:
        t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom
        margin = t * statistics.stdev(values) / len(values) ** 0.5
    return {"mean": statistics.fmean(values), "margin": margin, "values": list(values)}


def summarize(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Selection can give each seed another number of steps, so curves are matched point by point, and their
    last points with each other."""
    length = min(len(run["curve"]) for run in runs)
    curves = [run["curve"][: length - 1] + run["curve"][-1:] for run in runs]
    curve = [
        {name: estimate([point[name] for point in points]) for name in points[0]}
        for points in zip(*curves, strict=True)
    ]
    summary: dict[str, Any] = {"curve": curve, "final": curve[-1]}
    if "test" in runs[0]:
        tests = [run["test"] for run in runs]
        summary["test"] = {
            name: estimate([test[name] for test in tests]) for name in ("miou", "r@0.7")
        }
        summary["test_by_source"] = {
            source: estimate([test["by"]["source"][source]["miou"] for test in tests])
            for source in tests[0]["by"].get("source", {})
        }
    return summary


def with_margin(value: dict[str, Any]) -> str:
    return f"{value['mean']:.1f}" + ("" if value["margin"] is None else f" ± {value['margin']:.1f}")


def markdown(result: dict[str, Any]) -> str:
    return markdown_table(rows(result))


def rows(result: dict[str, Any]) -> list[dict[str, str]]:
    rows = []
    for name, variant in result["variants"].items():
        row = {"": name, "start mIoU": f"{variant['curve'][0]['miou']['mean']:.1f}"}
        row["final mIoU"] = with_margin(variant["final"]["miou"])
        if "test" in variant:
            row |= {
                "test mIoU": with_margin(variant["test"]["miou"]),
                "test R@0.7": with_margin(variant["test"]["r@0.7"]),
            }
        row |= {
            title: f"{variant['final'][cost]['mean']:.{int(cost == 'seconds')}f}"
            for cost, title in COSTS.items()
        }
        rows.append(row)
    return rows


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    """Padded, so that it also reads in a terminal."""
    widths = {title: max(3, len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    lines = [
        {title: title for title in widths},
        {title: "-" * width for title, width in widths.items()},
        *rows,
    ]
    return "\n".join(
        "| " + " | ".join(line[title].ljust(width) for title, width in widths.items()) + " |"
        for line in lines
    )
