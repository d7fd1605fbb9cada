"""The file that holds a selection, which `train` can take as its data. No torch."""

from collections.abc import Iterable
from pathlib import Path

from video_opd.curriculum.candidates import Candidate
from video_opd.distributed.rank0 import on_rank0
from video_opd.storage.schemas import SELECTION
from video_opd.utils.files import JsonObject, write_jsonl


@on_rank0
def write_selection(path: Path, candidates: Iterable[Candidate], route_by: str) -> None:
    """Write each candidate as a sample's row, with its scores."""
    write_jsonl(path, (_to_row(candidate, route_by) for candidate in candidates))


def is_selection(path: Path) -> bool:
    """Return whether a file is one of our selections, with no row of the user's in it."""
    if not path.is_file():
        return False
    with path.open("rb") as lines:
        return all(_is_our_row(line) for line in lines if line.strip())


def _is_our_row(line: bytes) -> bool:
    return line.startswith(b'{"format_version"') and b'"chosen"' in line[:64]


def _to_row(candidate: Candidate, route_by: str) -> JsonObject:
    row: JsonObject = {"chosen": candidate.status == "chosen", **candidate.sample.to_row(route_by)}

    teacher_spans = candidate.sample.verdict.spans
    if teacher_spans is not None:
        row["teacher_span"] = teacher_spans[0] if len(teacher_spans) == 1 else teacher_spans

    row.update(sorted(candidate.scores.items()))
    if candidate.options.dbtp and not candidate.options.coupling:
        row["disagreement"] = candidate.disagreement
    return SELECTION.with_version(row)
