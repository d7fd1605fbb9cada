"""Means over seeds with their intervals, as numbers and as a table. No torch."""

import statistics
from collections.abc import Mapping, Sequence

from video_opd.comparison.records import (
    ComparisonReport,
    Estimate,
    RunOutcome,
    VariantSummary,
)
from video_opd.utils.text_tables import markdown_table

_UPPER_QUANTILE = 0.975  # a 95% interval leaves 2.5% on either side


def estimate(values: Sequence[float]) -> Estimate:
    """Return the mean, and half the width of its 95% interval. One value gives no interval."""
    margin = None
    count = len(values)
    if count > 1:
        from scipy import stats  # type: ignore[import-untyped]  # slow to import

        # Seeds are few, so the interval is Student's: t * s / sqrt(n).
        critical_t = float(stats.t.ppf(_UPPER_QUANTILE, df=count - 1))
        margin = critical_t * statistics.stdev(values) / count**0.5

    return Estimate(mean=statistics.fmean(values), margin=margin, values=list(values))


def summarize(outcomes: Sequence[RunOutcome]) -> VariantSummary:
    """Return the estimates for one variant, from the outcome of each of its seeds."""
    # Selection can give each seed another number of steps. So the curves are matched point by
    # point as far as the shortest goes, and their last points are matched with each other.
    shortest = min(len(outcome.curve) for outcome in outcomes)
    curve = []
    for index in [*range(shortest - 1), -1]:
        points = [outcome.curve[index] for outcome in outcomes]
        curve.append(_estimate_by_key(points))
    summary = VariantSummary(curve=curve, final=curve[-1])

    # Either every seed was scored on test data, or none was.
    overall_scores = []
    source_scores = []
    for outcome in outcomes:
        if outcome.test:
            overall_scores.append(outcome.test.overall)
            source_scores.append(outcome.test.miou_by_source)

    if overall_scores:
        summary["test"] = _estimate_by_key(overall_scores)
        summary["test_by_source"] = _estimate_by_key(source_scores)
    return summary


def with_margin(value: Estimate) -> str:
    """Return an estimate as text, such as "61.2 ± 0.8"."""
    if value["margin"] is None:
        return f"{value['mean']:.1f}"
    return f"{value['mean']:.1f} ± {value['margin']:.1f}"


def comparison_table(report: ComparisonReport) -> str:
    """Return the comparison as a Markdown table."""
    return markdown_table(comparison_rows(report))


def comparison_rows(report: ComparisonReport) -> list[dict[str, str]]:
    """Return a row for each variant, which maps each column's title to its cell."""
    rows = []
    for name, variant in report["variants"].items():
        start = variant["curve"][0]
        final = variant["final"]
        row = {
            "": name,
            "start mIoU": f"{start['miou']['mean']:.1f}",
            "final mIoU": with_margin(final["miou"]),
        }

        if "test" in variant:
            row["test mIoU"] = with_margin(variant["test"]["miou"])
            row["test R@0.7"] = with_margin(variant["test"]["r@0.7"])

        row["steps"] = f"{final['steps']['mean']:.0f}"
        row["prompt passes"] = f"{final['passes']['mean']:.0f}"
        row["seconds"] = f"{final['seconds']['mean']:.1f}"
        rows.append(row)
    return rows


def _estimate_by_key(seeds: Sequence[Mapping[str, float]]) -> dict[str, Estimate]:
    """Return an estimate of each quantity, from a mapping of quantities for each seed."""
    estimates = {}
    for name in seeds[0]:
        values = [measured[name] for measured in seeds]
        estimates[name] = estimate(values)
    return estimates
