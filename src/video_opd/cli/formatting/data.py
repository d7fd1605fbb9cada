"""The results of `check` and `split` as text."""

from video_opd.comparison.text_tables import plain_table
from video_opd.data.plan import describe_plan
from video_opd.utils.errors import printable
from video_opd.utils.files import JsonObject


def format_check(report: JsonObject) -> str:
    """Return what the data holds, a line for each of its problems, and the plan for training."""
    facts = {
        "format": report["format"],
        "videos": report["videos"],
        "samples": report["total"],
        "usable": report["samples"],
        "labelled": report["labelled"],
    }

    # Most data has none of these, so they are listed only where there are some.
    for name in ("absent", "unsure", "unlabelled"):
        if report[name]:
            facts[name] = report[name]
    facts["problems"] = len(report["problems"])

    lines = [f"{title:<10} {value}" for title, value in facts.items()]
    for problem in report["problems"]:
        lines.append(_describe_problem(problem))
    if report["plan"]:
        lines += ["", describe_plan(report["plan"])]
    return "\n".join(lines)


def format_split(report: JsonObject) -> str:
    """Return a table with a row for each file that `split` wrote."""
    # A part's first entry is its file, whose column needs no title.
    _, *count_titles = report["train"]
    rows = [["", *count_titles]]
    for part in report.values():
        rows.append(list(part.values()))
    return plain_table(rows)


def _describe_problem(problem: JsonObject) -> str:
    place = problem["file"]
    if "sheet" in problem:
        place += f", sheet {problem['sheet']}"

    # A sample with a minor problem is used all the same.
    line = f"{place}, line {problem['line']}: {problem['message']}"
    if problem["kept"]:
        line += " (kept)"
    return printable(line)
