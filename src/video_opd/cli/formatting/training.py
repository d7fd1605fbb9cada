"""The results of `demo`, `train`, `select` and `compare` as text."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from video_opd.comparison.records import ComparisonReport
from video_opd.comparison.summary import comparison_table
from video_opd.curriculum.candidates import DROP_REASONS, SelectionReport
from video_opd.curriculum.check_report import describe_check
from video_opd.data.plan import describe_plan
from video_opd.training.dry_run.records import DryRunReport
from video_opd.training.records import TrainSummary
from video_opd.utils.text_tables import plain_table

_DEMO_TITLES = {"teacher": "teacher", "before": "student before", "after": "student after"}
_BASELINE_TITLES = {"always_none": "always none", "same_span": "always the same span"}


def format_demo(mious: Mapping[str, float], out: Path) -> str:
    """Return the demo's scores, and a command with which to try its new student."""
    rows: list[Sequence[object]] = [("held-out videos", "mIoU")]
    for role, miou in mious.items():
        rows.append((_DEMO_TITLES[role], miou))

    video = out / "videos" / "test-0000.mp4"
    model = out / "run" / "model"
    command = ["video-opd", "ground", str(video), "the red square", "--model", str(model)]
    return f"{plain_table(rows)}\n\nTry the new student:\n  {shlex.join(command)}"


def format_training(summary: TrainSummary) -> str:
    """Return how a run went, and where its model is."""
    lines = []

    # Only a run with validation data has a best step. Step 0 is the start.
    if "best" in summary:
        lines.append(_validation_table(summary))
        if summary["best"]["step"] == 0:
            lines.append(
                "No step was better than the start and than a blind guess, "
                "so the model is the start."
            )

    if summary.get("teacher_check"):
        lines.append(describe_check(summary["teacher_check"]))
    if summary["bad_videos"]:
        bad_count = len(summary["bad_videos"])
        lines.append(f"Videos that could not be used: {bad_count}. summary.json lists them.")
    if summary.get("stopped_early"):
        lines.append("Validation no longer rose, so its patience ran out.")

    lines.append(
        f"Trained {summary['steps']} steps in {summary['seconds']:.0f} s. "
        f"The model is in {summary['model']}"
    )
    return "\n".join(lines)


def format_dry_run(report: DryRunReport) -> str:
    """Return a run's plan, a table of what it would take, and whether it fits into memory."""
    table = plain_table([*_work_rows(report), *_memory_rows(report)])

    verdict = "It should fit."
    if not report["fits"]:
        verdict = f"It will not fit. {report['advice']}"
    return "\n\n".join([describe_plan(report["plan"]), table, verdict])


def format_selection(report: SelectionReport) -> str:
    """Return how many samples `select` wrote, and why it dropped the others."""
    lines = [
        f"Wrote {report['chosen']} of {report['pool']} samples, "
        f"from {report['videos']} videos, to {report['out']}"
    ]
    if "teacher_check" in report:
        lines.append(describe_check(report["teacher_check"]))

    # Each reason completes a sentence, as in "12 are faulty".
    for reason, count in report["dropped"].items():
        if count:
            lines.append(f"{count:>8} {DROP_REASONS[reason]}")
    return "\n".join(lines)


def format_comparison(report: ComparisonReport, out: Path) -> str:
    """Return a comparison's table, and where its plot is."""
    note = f"The plot is {out / 'compare.png'}. ± is the 95% interval over seeds."
    return f"{comparison_table(report)}\n\n{note}"


def _validation_table(summary: TrainSummary) -> str:
    scores_by_title = {}
    for name, scores in summary.get("baselines", {}).items():
        scores_by_title[_BASELINE_TITLES[name]] = scores
    scores_by_title["start"] = summary["start"]
    scores_by_title["kept"] = summary["best"]

    # A baseline has no step and no KL, so some of its cells are empty.
    columns = list(summary["best"])
    rows: list[Sequence[object]] = [("validation", *columns)]
    for title, scores in scores_by_title.items():
        row: list[object] = [title]
        for column in columns:
            row.append(scores.get(column, ""))
        rows.append(row)
    return plain_table(rows)


def _work_rows(report: DryRunReport) -> list[Sequence[object]]:
    bound = "at most " if report["upper_bounds"] else ""
    rows: list[Sequence[object]] = [
        ("steps", f"{bound}{report['steps']:,}"),
        ("the student's video tokens in training", f"{bound}{report['video_tokens']:,}"),
    ]

    # These phases are listed only for a run that has them.
    phase_counts = {
        "steps on the labels alone, before those": report["warm_up_steps"],
        "steps of fine-tuning the teacher": report["teacher_tuning_steps"],
        "videos to score for selection": report["scored_videos"],
        "videos to check the teacher on": report["checked_videos"],
    }
    for title, count in phase_counts.items():
        if count:
            rows.append((title, f"{bound}{count:,}"))

    rows.append(("tokens in the longest prompt", f"{report['longest_video_tokens']:,}"))
    rows.append(("GB of disk, at most", report["disk_gb"]))
    if report["gpu"]:
        title = f"hours on {report['gpu']}, a rough estimate"
        rows.append((title, report["hours"]))
    return rows


def _memory_rows(report: DryRunReport) -> list[Sequence[object]]:
    heading = f"GB on each of {report['devices']} {report['device']}"
    rows: list[Sequence[object]] = [(heading, "")]
    for part, gb in report["gb"].items():
        rows.append((f"  {part}", gb))

    rows.append(("  in all, about", report["total_gb"]))
    rows.append(("  available", report["available_gb"]))
    return rows
