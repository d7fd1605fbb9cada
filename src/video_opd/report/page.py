"""`report`: from folders to one HTML file."""

import heapq
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from video_opd.comparison import plot, summary
from video_opd.config.inputs import InputSpec
from video_opd.curriculum.candidates import explain_drops
from video_opd.curriculum.check_report import FAILURE_REASONS, describe_vetting
from video_opd.evaluation.summary import are_sets, remarks
from video_opd.grounding.metrics import FEW_VIDEOS
from video_opd.objectives.presets import describe_loss
from video_opd.report import charts
from video_opd.report.changes import breakdown, changes, scored
from video_opd.report.failures import STRIPS, failures, latest
from video_opd.report.scores import SCORE_TITLES, baseline_rows, beats_baselines, change, scores
from video_opd.report.sources import Answers, Run, read_sources
from video_opd.storage.overwrite import check_overwrite
from video_opd.utils.files import write_text

_PHASES = {
    "vetting": "fine-tuning and measuring the teacher",
    "check": "checking the teacher",
    "label_check": "checking unlabelled footage",
    "student_check": "checking the student",
    "selection": "selection",
    "videos": "waiting for videos",
    "student": "the student reads and answers",
    "teacher": "the teacher reads",
    "learning": "scoring and backward",
    "optimizer": "optimizer and exchange",
    "validation": "validation",
    "rest": "saving and the rest",
}
_SAME_FOR_A_FAIR_TEST = (
    *InputSpec().cache_settings(),
    "min_frame_tokens",
    "dtype",
    "window",
    "min_confidence",
)
_OBJECTIONS = 8


def write_report(folders: Sequence[Path], videos: Path | None = None) -> Path:
    sources, path = read_sources(folders, videos), folders[0] / "report.html"
    check_overwrite([path], [], ours=_is_report(path))
    grounded = next(
        (test for test in sources.tests if any(p.sample.labelled for p in test[0].predictions)),
        None,
    )
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("page.html").render(
        title=folders[0].resolve().name,
        tests=[_test(test) for test in sources.tests],
        comparisons=[
            {
                "name": each["name"],
                "rows": summary.rows(each),
                "chart": charts.picture(plot.figure(each)),
            }
            for each in sources.comparisons
        ],
        runs=[_run(run) for run in sources.runs],
        failures=failures(grounded) if grounded else None,
        strips=STRIPS,
        reasons=FAILURE_REASONS,
    )
    write_text(path, [page.encode(errors="replace").decode()])  # JSON allows half a character
    return path


def _is_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return " · video-opd</title>".encode() in file.read(4096)
    return False


def _test(test: Sequence[Answers]) -> dict[str, Any]:
    """A row for each model, and each student's difference from the first."""
    sets = are_sets(*(each.predictions for each in test))
    rows = [
        {
            "name": each.name,
            "role": each.role,
            "remarks": remarks(each.predictions),
            **scores(each.predictions, sets),
        }
        for each in test
    ]
    students = [each for each in test if each.role != "teacher"]
    first, last = students[0] if students else test[0], latest(test)
    is_progress = (first.role, last.role) == ("before", "after")
    pairs = scored((first if is_progress else last).predictions, last.predictions, sets)
    moves, parts = changes(pairs) if is_progress else None, breakdown(pairs)
    differences = [
        {
            "from": students[0].name,
            "to": each.name,
            **change(students[0].predictions, each.predictions, sets),
        }
        | {"beats_baselines": beats_baselines(each.predictions, sets)}
        | {
            "is_progress": (students[0].role, each.role) == ("before", "after")
        }  # else we cannot know which came first
        for each in students[1:]
    ]
    return {
        "kept_start": bool(test[0].protocol.get("kept_start")),
        "baselines": baseline_rows(last.predictions, sets),
        "data": test[0].protocol.get("data", ""),
        "samples": len(test[0].predictions),
        "few": len({prediction.sample.video for prediction in test[0].predictions}) < FEW_VIDEOS,
        "metrics": {
            name: title for name, title in reversed(SCORE_TITLES.items()) if name in rows[0]
        },
        "rows": rows,
        "changes": differences,
        "last": last.name,
        "moves": moves,
        "breakdown": parts,
        "is_detailed": bool(parts or (moves and moves["worse"])),
        "ranking": charts.ranking(ranked)
        if (ranked := [row for row in rows if "confidence" in row])
        else None,
        "validation": "validation" in test[0].protocol,
        "unlike": [
            name
            for name in _SAME_FOR_A_FAIR_TEST
            if len({str(each.protocol.get(name)) for each in students}) > 1
        ],
    }


def _run(run: Run) -> dict[str, Any]:
    objections = [
        row["objection"] | {"step": row["step"]} for row in run.steps if row.get("objection")
    ]
    late = objections[len(objections) * 3 // 4 :]
    groups = {"At the start": objections[: min(2, len(objections) - len(late))]}
    groups["In the last quarter, the strongest first"] = heapq.nsmallest(
        _OBJECTIONS, late, lambda o: sum(o["rewards"])
    )
    return {
        "name": run.name,
        "config": run.config,
        "loss": describe_loss(run.config["method"]),
        "steps": len(run.steps),
        "summary": run.summary,
        "curves": charts.curves(run),
        "time": _time(run),
        "selections": [
            s | {"why": explain_drops(s["dropped"])}
            for row in run.steps
            if (s := row.get("selection"))
        ],
        "check": run.check
        if run.check and (run.check["check"] != "none" or "vetting" in run.check)
        else None,
        "vetting": [
            describe_vetting(verdict)
            for verdict in (run.check or {}).get("vetting", {}).get("teachers", ())
        ],
        "pools": charts.pools(run.pools) if run.pools else None,
        "objections": {title: its for title, its in groups.items() if its},
    }


def _time(run: Run) -> list[tuple[str, float]]:
    seconds: Counter[Any] = Counter(validation=run.summary.get("val_seconds", 0))
    for row in run.steps:
        parts = row.get("time", {})
        seconds.update(parts, optimizer=row["seconds"] - sum(parts.values()) if parts else 0)
        seconds.update(
            {
                name: row.get(name, {}).get("seconds", 0)
                for name in ("selection", "student_check", "label_check")
            }
        )
    if seconds["student"]:
        seconds["rest"] = run.summary.get("seconds", 0) - seconds.total()
    seconds["check"] = (
        run.check["seconds"] if run.check else 0
    )  # it comes before the run's clock starts
    seconds["vetting"] = (run.check or {}).get("vetting", {}).get("seconds", 0)
    return [(title, seconds[name]) for name, title in _PHASES.items() if seconds[name] > 0]
