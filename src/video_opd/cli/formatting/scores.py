"""The results of `eval` and `score` as text."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from video_opd.evaluation.records import (
    ConfidenceScores,
    MeanScores,
    ScoreComparison,
    Scores,
    SubsetScores,
)
from video_opd.grounding.metrics import FEW_VIDEOS, METRICS
from video_opd.utils.errors import printable
from video_opd.utils.text_tables import plain_table

_MAX_QUERY_LENGTH = 60


def format_scores(scores: Scores) -> str:
    """Return one model's scores, overall and part by part, with examples of its misses."""
    lines = [_score_table(scores), ""]

    # These scores exist only where labels or answers are sets of spans.
    if "set_iou" in scores:
        lines += [_set_score_table(scores), ""]

    # There is no ROC area unless some spans are right and some are wrong.
    ranking = scores.get("confidence")
    if ranking and ranking["auc"] is not None:
        lines.append(_describe_ranking(ranking))

    # One video gives no interval at all, and so needs no caveat.
    lines.append(_describe_miss_counts(scores))
    if 1 < scores["videos"] < FEW_VIDEOS:
        lines.append("From so few videos, the intervals are too narrow.")

    for miss in scores["misses"]:
        query = miss["query"][:_MAX_QUERY_LENGTH]
        line = f"  {miss['status']}  {miss['video']}, {query!r}"
        if miss["detail"]:
            line += f": {miss['detail']}"
        lines.append(printable(line))
    return "\n".join(lines)


def format_score_comparison(
    comparison: ScoreComparison, first_path: Path, second_path: Path
) -> str:
    """Return the scores of two sets of predictions, and their difference with its interval."""
    first = comparison["first"]
    second = comparison["second"]
    difference = comparison["difference"]

    metrics = _metrics_in(difference)
    difference_row: list[object] = ["second - first", ""]
    for name in metrics:
        difference_row.append(f"{difference.get(name):+.2f}")

    # The interval is the difference's, which is what tells whether the two really differ.
    rows = [
        _title_row(metrics),
        _score_row("first", first, metrics),
        _score_row("second", second, metrics),
        difference_row,
        _interval_row(difference, metrics),
    ]

    lines = [
        plain_table(rows),
        "",
        f"First: {first_path}. {_describe_miss_counts(first)}",
        f"Second: {second_path}. {_describe_miss_counts(second)}",
    ]
    return "\n".join(lines)


def _metrics_in(scores: MeanScores) -> list[str]:
    return [name for name in METRICS if name in scores]


def _score_table(scores: Scores) -> str:
    metrics = _metrics_in(scores)
    rows = [
        _title_row(metrics),
        _score_row("all", scores, metrics),
        _interval_row(scores, metrics),
    ]

    # An aspect, such as video_length, has a heading and then a row for each of its parts.
    empty_cells = [""] * (1 + len(metrics))
    for aspect, parts in scores["by"].items():
        heading = "by " + aspect.replace("_", " ")
        rows.append([heading, *empty_cells])
        for label, part_scores in parts.items():
            rows.append(_score_row(f"  {label}", part_scores, metrics))
    return plain_table(rows)


def _title_row(metrics: Sequence[str]) -> list[object]:
    titles = [METRICS[name] for name in metrics]
    return ["", "samples", *titles]


def _score_row(label: str, scores: Scores | SubsetScores, metrics: Sequence[str]) -> list[object]:
    row: list[object] = [label, scores["samples"]]
    for name in metrics:
        row.append(scores.get(name))
    return row


def _interval_row(scores: MeanScores, metrics: Sequence[str]) -> list[object]:
    row: list[object] = ["  95% interval", ""]
    for name in metrics:
        # Intervals come from resampling videos, so one video gives none.
        interval = scores["intervals"][name]
        if interval:
            lower, upper = interval
            row.append(f"[{lower:.1f}, {upper:.1f}]")
        else:
            row.append("-")
    return row


def _set_score_table(scores: Scores) -> str:
    scores_by_title: dict[str, Mapping[str, object]] = {
        "events at IoU 0.5": {**scores["events"], "map": scores["map"]},
        '"none"': scores["absent"],
        "VUE-TR": scores["vue_tr"],
    }

    rows: list[list[object]] = [["as sets of spans", "precision", "recall", "F1", "IoU", "mAP"]]
    for title, row_scores in scores_by_title.items():
        row: list[object] = [title]
        for name in ("precision", "recall", "f1", "iou", "map"):
            # No row has all five, and a score of nothing, such as 0 out of 0, is None.
            value = row_scores.get(name)
            row.append("-" if value is None else value)
        rows.append(row)
    return plain_table(rows)


def _describe_ranking(ranking: ConfidenceScores) -> str:
    """Return how well confidence tells right spans from wrong ones, in a few sentences."""
    # The curve has a point for each threshold, and starts with the one that keeps every span.
    all_kept = ranking["curve"][0]
    half_kept = min(ranking["curve"], key=lambda point: abs(point["kept"] - 50))

    return (
        f"Confidence ranks right spans above wrong ones with a ROC area of {ranking['auc']:.2f}. "
        f"{all_kept['precision']:.0f}% of all spans are right. A threshold of "
        f"{half_kept['confidence']:.2f} keeps {half_kept['kept']:.0f}% of the spans, and "
        f"{half_kept['precision']:.0f}% of those are right."
    )


def _describe_miss_counts(scores: Scores) -> str:
    counts = [
        f"{scores['unparsed']} unparsed",
        f"{scores['failed']} failed",
        f"{scores['missing']} missing",
    ]
    if scores["wrong_none"]:
        counts.append(f"{scores['wrong_none']} none where the event occurs")
    return "Counted as misses: " + ", ".join(counts)
