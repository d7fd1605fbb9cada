"""A table, in a CSV file or in a sheet, is a header below any title rows, and the rows under it."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from video_opd.data.readers.base import AnnotationFormat, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import field_of

MAX_TITLE_ROWS = 100  # the rows at the top in which the header is looked for

NumberedCells = tuple[int, list[Any]]  # a row's line number, and its cells

# The start of a comment or of a Markdown fence; or a whole cell such as "Total" or "Average:".
_DECORATION = re.compile(r"#|```|(?:grand )?(?:totals?|sum|average|mean):?$", re.IGNORECASE)


def is_header(
    cells: Sequence[str], overrides: ColumnOverrides, table_formats: Sequence[AnnotationFormat]
) -> bool:
    """Return whether a row names a query and a video, or is the header of one of the formats."""
    # An id may stand in for the video.
    fields = overrides.fields_in(cells)
    if "query" in fields and ("video" in fields or "id" in fields):
        return True

    empty_row = dict.fromkeys(cells)
    return any(table_format.fits(empty_row) for table_format in table_formats)


def table_width(header: Sequence[str]) -> int:
    """Return the number of columns up to the last that has a name."""
    width = len(header)
    while width > 0 and not header[width - 1]:
        width -= 1
    return width


def records_under_header(
    rows: Iterator[NumberedCells], overrides: ColumnOverrides, delimiter: str = ""
) -> Iterator[Record]:
    """Yield a record of {column: cell} for each row of data. The first of `rows` is the header.

    A CSV file has a `delimiter`, and a sheet has none.
    """
    _, header = next(rows)
    width = table_width(header)
    query_indices = _query_indices(header, overrides)
    padding = [""] * width  # for a row that ends early

    for line, cells in rows:
        # Beside a sheet's table, people write notes.
        table_cells = cells if delimiter else cells[:width]

        # Tables that were pasted together repeat their header.
        if cells == header or _is_decoration(table_cells, query_indices):
            continue

        record = Record(line, dict(zip(header, chain(cells, padding), strict=False)))
        if delimiter and any(cells[width:]):
            record.error = (
                "it has more cells than the header; "
                f"put quotes around text with {delimiter!r} in it"
            )
        yield record


def _query_indices(header: Sequence[str], overrides: ColumnOverrides) -> list[int]:
    """Return the positions of all the columns that may hold a query."""
    indices = []
    for name, column in overrides.renaming(header).items():
        if field_of(name) == "query":
            indices.append(header.index(column))
    return indices


def _is_decoration(cells: Sequence[Any], query_indices: Sequence[int]) -> bool:
    """Return whether a row is empty, a rule, a comment or a row of totals."""
    for cell in cells:
        # A Markdown table has a rule such as |:---|---:| under its header.
        text = str(cell)
        if not text.strip("-:"):
            continue

        # The first filled cell tells. A video may be called "#3" or "total", but has a query.
        return bool(_DECORATION.match(text)) and not _has_query(cells, query_indices)
    return True


def _has_query(cells: Sequence[Any], query_indices: Sequence[int]) -> bool:
    return any(index < len(cells) and cells[index] for index in query_indices)
