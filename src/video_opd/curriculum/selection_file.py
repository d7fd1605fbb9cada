"""The file that holds a selection, which `train` can take as its data. No torch."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from video_opd.curriculum.candidates import Candidate
from video_opd.distributed.rank0 import on_rank0
from video_opd.storage.schemas import SELECTION
from video_opd.utils.files import JsonObject, write_jsonl


@on_rank0
def write_selection(path: Path, candidates: Iterable[Candidate], route_by: str) -> None:
    """Write each candidate as a sample's row, with its scores."""
    rows = []
    for candidate in candidates:
        rows.append(_to_row(candidate, route_by))
    write_jsonl(path, rows)


def is_selection(path: Path) -> bool:
    """Return whether a file is one of our selections, with no row of the user's in it."""
    if not path.is_file():
        return False

    # The lines are read as bytes, since a user's file can hold anything.
    with path.open("rb") as lines:
        for line in lines:
            if line.strip() and not _is_selection_row(line):
                return False
    return True


def _is_selection_row(line: bytes) -> bool:
    # Every row that `_to_row` makes begins as {"format_version": 1, "chosen": true, ...
    return line.startswith(b'{"format_version"') and b'"chosen"' in line[:64]


def _to_row(candidate: Candidate, route_by: str) -> JsonObject:
    """Return a candidate as a sample's row, with what the teacher said and with its scores."""
    # All its times count from the clip's start, as the teacher's span does.
    sample = replace(candidate.sample, in_label_file=False)

    # A run's file also lists the chosen videos' other queries, which "chosen" tells apart.
    row: JsonObject = {"chosen": candidate.status == "chosen", **sample.to_row(route_by)}

    teacher_spans = candidate.sample.verdict.spans
    # One span is written as [start, end], and none or several as a list of those.
    if teacher_spans is not None:
        row["teacher_span"] = teacher_spans[0] if len(teacher_spans) == 1 else teacher_spans

    row.update(sorted(candidate.scores.items()))
    if candidate.options.dbtp and not candidate.options.coupling:
        row["disagreement"] = candidate.disagreement
    return SELECTION.with_version(row)
