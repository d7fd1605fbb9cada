"""The results as Markdown tables. An entry that has no result says so."""

from collections.abc import Sequence

import numpy as np

from benchmarks.real.entries import DIFFERENCES, TABLES, Entry
from benchmarks.real.results import Result
from video_opd.grounding.metrics import intervals
from video_opd.utils.text_tables import markdown_table

Results = dict[str, Result]


def tables(results: Results, groups: Sequence[int]) -> dict[str, str]:
    """Return each table by its title.

    `groups` has each test sample's player or recording, which the intervals resample.
    """
    written = {}
    for title, entries in TABLES.items():
        written[title] = markdown_table(
            [_score_row(entry, results.get(entry.name), groups) for entry in entries]
        )

    pairs = [pair for pair in DIFFERENCES if set(pair) <= results.keys()]
    if pairs:
        written["Differences"] = markdown_table(
            [_difference_row(*pair, results, groups) for pair in pairs]
        )

    curves = [_curve_row(name, result) for name, result in results.items() if result.curve]
    if curves:
        written["Validation by steps and seconds"] = markdown_table(curves)
    return written


def _score_row(entry: Entry, result: Result | None, groups: Sequence[int]) -> dict[str, str]:
    titles = ("test mIoU", "95% interval", "validation mIoU", "CPU seconds")
    if result is None:
        cells = ("not run", "", "", "")
    else:
        miou, interval = _estimate(np.array(result.test_ious), groups)
        cells = (miou, interval, f"{result.val_miou:.1f}", f"{result.cpu_seconds:,.0f}")
    return {"": entry.title, **dict(zip(titles, cells, strict=True))}


def _difference_row(
    first: str, second: str, results: Results, groups: Sequence[int]
) -> dict[str, str]:
    differences = np.array(results[first].test_ious) - np.array(results[second].test_ious)
    miou, interval = _estimate(differences, groups)
    return {"this": first, "less this": second, "test mIoU": miou, "95% interval": interval}


def _curve_row(name: str, result: Result) -> dict[str, str]:
    row = {"": name, "start": f"{result.curve[0]['val_miou']:.1f}"}
    for quarter in range(1, 5):
        point = result.curve[round(quarter * (len(result.curve) - 1) / 4)]
        row[f"{quarter}/4"] = (
            f"{point['val_miou']:.1f} at step {point['step']}, {point['seconds']:.0f} s"
        )
    return row


def _estimate(values: np.ndarray, groups: Sequence[int]) -> tuple[str, str]:
    bounds = intervals({"miou": values}, groups)["miou"]
    return f"{100 * values.mean():.1f}", "{:.1f} to {:.1f}".format(*bounds) if bounds else ""
