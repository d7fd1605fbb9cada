"""The results of `check` and `split` as text."""

from video_opd.data.check import DataProblem, DataReport
from video_opd.data.plan import describe_plan
from video_opd.data.split import SplitReport
from video_opd.utils.errors import printable
from video_opd.utils.text_tables import plain_table


def format_check(report: DataReport) -> str:
    """Return what the data holds, a line for each of its problems, and the plan for training."""
    facts = {
        "format": report["format"],
        "videos": report["videos"],
        "samples": report["total"],
        "usable": report["samples"],
        "labelled": report["labelled"],
    }

    # Most data has none of these, so they are listed only where there are some.
    rare_counts = {
        "absent": report["absent"],
        "unsure": report["unsure"],
        "unlabelled": report["unlabelled"],
    }
    for name, count in rare_counts.items():
        if count:
            facts[name] = count
    facts["problems"] = len(report["problems"])

    lines = []
    for title, value in facts.items():
        lines.append(f"{title:<10} {value}")
    for problem in report["problems"]:
        lines.append(_describe_problem(problem))
    if report["plan"]:
        lines += ["", describe_plan(report["plan"])]
    return "\n".join(lines)


def format_split(report: SplitReport) -> str:
    """Return a table with a row for each file that `split` wrote."""
    rows: list[list[object]] = [["", "videos", "samples", "labelled"]]
    for part in (report["train"], report["val"], report["test"]):
        rows.append([part["out"], part["videos"], part["samples"], part["labelled"]])
    return plain_table(rows)


def _describe_problem(problem: DataProblem) -> str:
    place = problem["file"]
    if "sheet" in problem:
        place += f", sheet {problem['sheet']}"

    # A sample with a minor problem is used all the same.
    line = f"{place}, line {problem['line']}: {problem['message']}"
    if problem["kept"]:
        line += " (kept)"
    return printable(line)
