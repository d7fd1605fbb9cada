"""Results as text for a person."""

import math
import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from video_opd.curriculum.candidates import DROP_REASONS
from video_opd.curriculum.check_report import describe_check
from video_opd.data.plan import describe_plan
from video_opd.grounding.metrics import FEW_VIDEOS, METRICS
from video_opd.utils.errors import printable

_TIMELINE = 48
_NO_SPAN = {
    "absent": "does not happen, says the model",
    "reversed": "no span: the answer ends before it starts",
    "unparsed": "no span in the answer",
}


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left and the others to the right, with floats to two decimals."""
    cells = [
        [f"{cell:.2f}" if isinstance(cell, float) else printable(cell) for cell in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def demo(mious: dict[str, float], out: Path) -> str:
    names = {"teacher": "teacher", "before": "student before", "after": "student after"}
    video, model = out / "videos" / "test-0000.mp4", out / "run" / "model"
    command = shlex.join(
        ["video-opd", "ground", str(video), "the red square", "--model", str(model)]
    )
    rows = [("held-out videos", "mIoU"), *((names[name], miou) for name, miou in mious.items())]
    return f"{table(rows)}\n\nTry the new student:\n  {command}"


def training(summary: dict[str, Any]) -> str:
    lines = []
    if "best" in summary:
        lines.append(_validation_table(summary))
        if not summary["best"]["step"]:
            lines.append(
                "No step was better than the start and than a blind guess, so the model is the start."
            )
    if check := summary.get("teacher_check"):
        lines.append(describe_check(check))
    if summary["bad_videos"]:
        lines.append(
            f"Videos that could not be used: {len(summary['bad_videos'])}. summary.json lists them."
        )
    lines += ["Validation no longer rose, so its patience ran out."] * bool(
        summary.get("stopped_early")
    )
    lines.append(
        f"Trained {summary['steps']} steps in {summary['seconds']:.0f} s. The model is in {summary['model']}"
    )
    return "\n".join(lines)


def _validation_table(summary: dict[str, Any]) -> str:
    names = {"always_none": "always none", "same_span": "always the same span"}
    rows = {names[name]: scores for name, scores in summary.get("baselines", {}).items()}
    rows |= {"start": summary["start"], "kept": summary["best"]}

    columns = list(summary["best"])
    cells = [
        [name, *(scores.get(column, "") for column in columns)] for name, scores in rows.items()
    ]
    return table([("validation", *columns), *cells])


def dry_run(plan: dict[str, Any]) -> str:
    def number(name: str) -> str:
        return ("at most " if plan["upper_bounds"] else "") + f"{plan[name]:,}"

    work = [
        ("steps", number("steps")),
        ("the student's video tokens in training", number("video_tokens")),
    ]
    if plan["warm_up_steps"]:
        work.append(("steps on the labels alone, before those", number("warm_up_steps")))
    if plan["teacher_tuning_steps"]:
        work.append(("steps of fine-tuning the teacher", number("teacher_tuning_steps")))
    work += [("videos to score for selection", number("scored_videos"))] * bool(
        plan["scored_videos"]
    )
    work += [("videos to check the teacher on", number("checked_videos"))] * bool(
        plan["checked_videos"]
    )
    work.append(("tokens in the longest prompt", f"{plan['longest_video_tokens']:,}"))
    work.append(("GB of disk, at most", plan["disk_gb"]))
    work += (
        [(f"hours on {plan['gpu']}, a rough estimate", f"{plan['hours']:.2f}")]
        if plan["gpu"]
        else []
    )
    memory = [
        (f"GB on each of {plan['devices']} {plan['device']}", ""),
        *(("  " + n, gb) for n, gb in plan["gb"].items()),
    ]
    memory += [("  in all, about", plan["total_gb"]), ("  available", plan["available_gb"])]
    verdict = "It should fit." if plan["fits"] else f"It will not fit. {plan['advice']}"
    return f"{describe_plan(plan['plan'])}\n\n{table([*work, *memory])}\n\n{verdict}"


def selection(report: dict[str, Any]) -> str:
    chosen = f"Wrote {report['chosen']} of {report['pool']} samples, from {report['videos']} videos, to {report['out']}"
    chosen += "\n" + describe_check(report["teacher_check"]) if "teacher_check" in report else ""
    return "\n".join(
        [
            chosen,
            *(
                f"{count:>8} {DROP_REASONS[why]}"
                for why, count in report["dropped"].items()
                if count
            ),
        ]
    )


def scores(result: dict[str, Any]) -> str:
    metrics = [name for name in METRICS if name in result]
    rows: list[Sequence[object]] = [
        ("", "samples", *(METRICS[name] for name in metrics)),
        ("all", result["samples"], *(result[name] for name in metrics)),
        _interval_row(result, metrics),
    ]
    for aspect, parts in result["by"].items():
        rows.append((f"by {aspect.replace('_', ' ')}", *[""] * (1 + len(metrics))))
        rows += [
            (f"  {label}", part["samples"], *(part[name] for name in metrics))
            for label, part in parts.items()
        ]
    lines = [table(rows), "", *_set_scores(result), *_ranking(result), _miss_counts(result)]
    lines += ["From so few videos, the intervals are too narrow."] * (
        1 < result["videos"] < FEW_VIDEOS
    )
    for miss in result["misses"]:
        detail = f": {miss['detail']}" if miss["detail"] else ""
        lines.append(
            printable(f"  {miss['status']}  {miss['video']}, {miss['query'][:60]!r}{detail}")
        )
    return "\n".join(lines)


def comparison(result: dict[str, Any], paths: Sequence[Path]) -> str:
    first, second, change = result["first"], result["second"], result["difference"]
    metrics = [name for name in METRICS if name in change]
    rows = [
        ("", "samples", *(METRICS[name] for name in metrics)),
        ("first", first["samples"], *(first[name] for name in metrics)),
        ("second", second["samples"], *(second[name] for name in metrics)),
        ("second - first", "", *(f"{change[name]:+.2f}" for name in metrics)),
        _interval_row(change, metrics),
    ]
    files = zip(("First", "Second"), paths, (first, second), strict=True)
    return "\n".join(
        [table(rows), "", *(f"{name}: {path}. {_miss_counts(each)}" for name, path, each in files)]
    )


def check(result: dict[str, Any]) -> str:
    names = {
        "format": "format",
        "videos": "videos",
        "total": "samples",
        "samples": "usable",
        "labelled": "labelled",
    }
    names |= {name: name for name in ("absent", "unsure", "unlabelled") if result[name]}
    lines = [f"{label:<10} {result[name]}" for name, label in names.items()]
    lines.append(f"{'problems':<10} {len(result['problems'])}")
    for problem in result["problems"]:
        kept = " (kept)" if problem["kept"] else ""
        sheet = f", sheet {problem['sheet']}" if "sheet" in problem else ""
        lines.append(
            printable(
                f"{problem['file']}{sheet}, line {problem['line']}: {problem['message']}{kept}"
            )
        )
    if result["plan"]:
        lines += ["", describe_plan(result["plan"])]
    return "\n".join(lines)


def split(result: dict[str, Any]) -> str:
    return table([("", *[*result["train"]][1:]), *([*its.values()] for its in result.values())])


def groundings(results: Sequence[dict[str, Any]]) -> str:
    videos = [list(its) for _, its in groupby(results, lambda result: result["video"])]
    return "\n\n".join(
        f"{printable(its[0]['video'])}\n" * (len(videos) > 1) + _video(its) for its in videos
    )


def labelling(result: dict[str, Any]) -> str:
    lines = [
        "Wrote {samples} samples of {videos} videos to {out}. The model labelled {labelled} of those, "
        "{absent} as absent. Too unsure for train: {unsure}.".format_map(result)
    ]
    lines += (
        [f"Label Studio's labelling setup for them is {result['setup']}"]
        if "setup" in result
        else []
    )
    lines += [f"Videos that could not be used: {len(result['bad_videos'])}."] * bool(
        result["bad_videos"]
    )
    lines += [f"Labels that the model contradicts: {len(result['contradicted'])}."] * bool(
        result["contradicted"]
    )
    for each in result["contradicted"]:
        where = (
            f"{each['file']}, " * bool(each["file"])
            + f"line {each['line']}: {each['video']}, {each['query'][:60]!r}"
        )
        label, said = (", ".join(map(_span, each[name])) or "none" for name in ("label", "spans"))
        lines.append(
            printable(
                f"  {where} is labelled {label}, and the model says {said} ({each['confidence']:.2f})"
            )
        )
    return "\n".join(lines)


def _video(results: Sequence[dict[str, Any]]) -> str:
    """Each answer, and then all of them on one timeline."""
    if "error" in results[0]:
        return printable(results[0]["error"])
    duration = results[0]["duration"]

    def when(result: dict[str, Any]) -> str:
        sure = [f" ({confidence:.2f})" for confidence in result["confidences"]] or [""] * len(
            result["spans"]
        )
        spans = ", ".join(
            _span(span) + its for span, its in zip(result["spans"], sure, strict=True)
        )
        if any(start >= duration for start, _ in result["spans"]):
            return f"{spans} (past the video's end)"
        if not spans and "held_back" in result:
            return f"no span is sure enough; the best has a confidence of {result['held_back']:.2f}"
        return spans or _NO_SPAN[result["status"]] + f": {result['answer']!r}" * (
            result["answer"] not in ("", "none")
        )

    def bar(spans: Sequence[tuple[float, float]]) -> str:
        cells = [
            (int(start / duration * _TIMELINE), math.ceil(end / duration * _TIMELINE))
            for start, end in spans
        ]
        return "".join(
            "#" if any(a <= at < max(b, a + 1) for a, b in cells) else "."
            for at in range(_TIMELINE)
        )

    answers = (printable(f"{result['query']}: {when(result)}") for result in results)
    bars = (f"{bar(result['spans'])}  {printable(result['query'])[:60]}" for result in results)
    return "\n".join([*answers, "", "0 s" + f"{duration:.1f} s".rjust(_TIMELINE - 3), *bars])


def _span(span: tuple[float, float]) -> str:
    return "{:.10g} - {:.10g} s".format(*(round(time, 3) for time in span))


def _interval_row(result: dict[str, Any], metrics: Sequence[str]) -> Sequence[object]:
    bounds = (result["intervals"][name] for name in metrics)
    return (
        "  95% interval",
        "",
        *(f"[{pair[0]:.1f}, {pair[1]:.1f}]" if pair else "-" for pair in bounds),
    )


def _set_scores(result: dict[str, Any]) -> list[str]:
    if "set_iou" not in result:
        return []
    rows = {
        "events at IoU 0.5": result["events"],
        '"none"': result["absent"],
        "VUE-TR": result["vue_tr"],
    }
    cells = [
        [name, *(its.get(each) for each in ("precision", "recall", "f1", "iou")), None]
        for name, its in rows.items()
    ]
    cells[0][-1] = result["map"]
    shown = [["-" if cell is None else cell for cell in row] for row in cells]
    return [table([("as sets of spans", "precision", "recall", "F1", "IoU", "mAP"), *shown]), ""]


def _ranking(result: dict[str, Any]) -> list[str]:
    if not (ranked := result.get("confidence")) or ranked["auc"] is None:
        return []
    every, half = (
        ranked["curve"][0],
        min(ranked["curve"], key=lambda point: abs(point["kept"] - 50)),
    )
    return [
        f"Confidence ranks right spans above wrong ones with a ROC area of {ranked['auc']:.2f}. Of all, "
        f"{every['precision']:.0f}% are right, and of the {half['kept']:.0f}% that reach {half['confidence']:.2f}, "
        f"{half['precision']:.0f}%."
    ]


def _miss_counts(result: dict[str, Any]) -> str:
    counts = [f"{result[kind]} {kind}" for kind in ("unparsed", "failed", "missing")]
    if result["wrong_none"]:
        counts.append(f"{result['wrong_none']} none where the event occurs")
    return "Counted as misses: " + ", ".join(counts)
