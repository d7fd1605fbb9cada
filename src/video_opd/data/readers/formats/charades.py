"""Charades-STA is plain text, with a line such as "AO8RW 0.0 6.9##a person sits" for each query."""

import re
from collections.abc import Iterator, Sequence

from video_opd.data.readers.base import AnnotationFormat, AnnotationRow, RecordContext
from video_opd.data.readers.cells import RecordError

# The video, the start and the end, and after the first "##", the query.
_LINE = re.compile(r"\s*(\S+)\s+(\S+)\s+([^\s#]+)\s*##(.*)", re.DOTALL)


def are_charades_lines(lines: Sequence[str]) -> bool:
    """Return whether at least half of the lines are in this format. The rest may be faulty."""
    num_matches = 0
    for line in lines:
        if _LINE.fullmatch(line):
            num_matches += 1
    return num_matches > 0 and 2 * num_matches >= len(lines)


def _read_line(line: str, context: RecordContext) -> Iterator[AnnotationRow]:
    match = _LINE.fullmatch(line)
    if not match:
        raise RecordError("expected 'ID start end##query'")

    video, start, end, query = match.groups()
    yield {"video": video, "start": start, "end": end, "query": query}


# Its records are lines, so no object fits it.
FORMAT = AnnotationFormat("charades-sta", fits=lambda record: False, read=_read_line)
