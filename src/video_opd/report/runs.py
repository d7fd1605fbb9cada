"""What the report says about one run: its course, its teacher check and its selection."""

import heapq
from collections import defaultdict
from dataclasses import dataclass

from video_opd.curriculum.candidates import SelectionReport
from video_opd.curriculum.check_report import CheckReport, describe_probes, describe_vetting
from video_opd.objectives.presets import describe_loss
from video_opd.report.charts import selection_scatter, training_curves
from video_opd.report.sources import StoredRun

# In the order in which they come in a run.
_PHASE_TITLES = {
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
_PHASES_BEFORE_A_STEP = ("selection", "student_check", "label_check")

_EARLY_OBJECTIONS = 2
_LATE_OBJECTIONS = 8


@dataclass(frozen=True)
class StepObjection:
    """The answer of one step that the teacher liked least, with each token's reward."""

    step: int
    video: str
    query: str
    tokens: list[str]
    rewards: list[float]


@dataclass(frozen=True)
class RunSection:
    """What the sections on training show of one run."""

    name: str
    method: str
    student: str
    teacher: str | None
    steps: int
    is_finished: bool

    # "How did it go?"
    curves_chart: str | None
    loss_description: str
    seconds_by_phase: dict[str, float]  # by the phases' titles
    bad_video_count: int

    # "Where was the teacher trusted?"
    check: CheckReport | None
    vetting_findings: list[str]  # on each teacher, and on the probes that beat them

    # "What did TVDF keep and drop?"
    selections: list[SelectionReport]  # one for each round
    selection_chart: str | None

    # "What did the teacher object to?"
    objections: dict[str, list[StepObjection]]  # by a title for their part of the run


def run_section(run: StoredRun) -> RunSection:
    """Return what there is to show of a run, which may be unfinished."""
    check = run.teacher_check
    vetting_findings = []
    if check and "vetting" in check:
        for teacher in check["vetting"]["teachers"]:
            vetting_findings.append(describe_vetting(teacher))
        vetting_findings += describe_probes(check["vetting"])
    elif check and check["check"] == "none":
        # The teacher only answered in advance, so there is no verdict to show.
        check = None

    # A selection is logged with the first step of its round.
    selections = []
    for metrics in run.steps:
        if metrics.get("selection"):
            selections.append(metrics["selection"])

    return RunSection(
        name=run.name,
        method=run.settings["method"],
        student=run.settings["student"],
        teacher=run.settings["teacher"],
        steps=len(run.steps),
        is_finished=bool(run.summary),
        curves_chart=training_curves(run),
        loss_description=describe_loss(run.settings["method"]),
        seconds_by_phase=_seconds_by_phase(run),
        bad_video_count=len(run.summary.get("bad_videos") or ()),
        check=check,
        vetting_findings=vetting_findings,
        selections=selections,
        selection_chart=selection_scatter(run.pools) if run.pools else None,
        objections=_objections_to_show(run),
    )


def _seconds_by_phase(run: StoredRun) -> dict[str, float]:
    """Return the seconds of each phase that took any time, by its title."""
    seconds = _seconds_in_steps(run)

    # If the steps did not log their phases, the remainder would be nearly the whole run.
    if seconds["student"]:
        run_seconds = run.summary.get("seconds", 0)
        seconds["rest"] = run_seconds - sum(seconds.values())

    # These two come before the run's clock starts, so the remainder above must not count them.
    check = run.teacher_check
    if check:
        seconds["check"] = check["seconds"]
    if check and "vetting" in check:
        seconds["vetting"] = check["vetting"]["seconds"]

    seconds_by_title = {}
    for phase, title in _PHASE_TITLES.items():
        if seconds[phase] > 0:
            seconds_by_title[title] = seconds[phase]
    return seconds_by_title


def _seconds_in_steps(run: StoredRun) -> defaultdict[str, float]:
    """Return the seconds that the run logged for validation, and in and before its steps."""
    seconds = defaultdict(float, validation=run.summary.get("val_seconds", 0))

    for metrics in run.steps:
        timed_phases = metrics.get("time", {})
        for phase, phase_seconds in timed_phases.items():
            seconds[phase] += phase_seconds

        # The optimizer is not timed by itself. It is what the other phases leave of the step.
        if timed_phases:
            seconds["optimizer"] += metrics["seconds"] - sum(timed_phases.values())

        for phase in _PHASES_BEFORE_A_STEP:
            seconds[phase] += metrics.get(phase, {}).get("seconds", 0)
    return seconds


def _objections_to_show(run: StoredRun) -> dict[str, list[StepObjection]]:
    """Return the first objections, and the strongest of the run's last quarter."""
    objections = []
    for metrics in run.steps:
        if metrics.get("objection"):
            objections.append(StepObjection(step=metrics["step"], **metrics["objection"]))

    # In a very short run, an objection of the last quarter is not shown as an early one too.
    last_quarter_start = len(objections) * 3 // 4
    early = objections[: min(_EARLY_OBJECTIONS, last_quarter_start)]

    # The lower an answer's reward, the stronger the objection.
    late = heapq.nsmallest(
        _LATE_OBJECTIONS,
        objections[last_quarter_start:],
        key=lambda objection: sum(objection.rewards),
    )

    groups = {}
    if early:
        groups["At the start"] = early
    if late:
        groups["In the last quarter, the strongest first"] = late
    return groups
