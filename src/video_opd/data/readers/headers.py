"""A table, in a CSV file or in a sheet, is a header below any title rows, and the rows under it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationFormat, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import position_of
from video_opd.data.readers.columns import TIME_FIELDS, field_of, fields_of
from video_opd.data.readers.header_errors import check_repeated_columns

MAX_TITLE_ROWS = 100  # the rows at the top in which the header is looked for

NumberedCells = tuple[int, list[Any]]  # a row's line number, and its cells

# The start of a comment or of a Markdown fence; or a whole cell such as "Total" or "Average:".
_DECORATION = re.compile(r"#|```|(?:grand )?(?:totals?|sum|average|mean):?$", re.IGNORECASE)

# A cell that begins as a time or a list of times does, which no column's name does.
_STARTS_LIKE_TIME = re.compile(r"[\[(\s+-]*\.?\d")

_MAIN_FIELDS = {"video", "query", "start", "end"}


@dataclass(frozen=True)
class TableStart:
    """Where a table begins among the rows at the top of a file or a sheet."""

    header: list[str]  # whose names are all empty if the table has none
    first_row: int  # the index of the first row of data


def is_header(
    row: Sequence[str], overrides: ColumnOverrides, table_formats: Sequence[AnnotationFormat]
) -> bool:
    """Return whether a row names a query and a video, or is the header of one of the formats."""
    # An id may stand in for the video.
    fields = overrides.fields_in(row)
    if "query" in fields and ("video" in fields or "id" in fields):
        # --columns may supply both, and a lone word such as "Action" may be a title or a query.
        num_known_columns = len(overrides.columns_of(fields, row))
        if num_known_columns > 1:
            return True

        # One known name makes a header only if it is the whole row, and no position is given.
        return num_known_columns == len(row) and not overrides.positions

    empty_row = dict.fromkeys(row)
    return any(table_format.fits(empty_row) for table_format in table_formats)


def start_by_positions(
    top_rows: Sequence[list[str]], overrides: ColumnOverrides
) -> TableStart | None:
    """Return the start of a table whose columns `--columns` gives by position, if it gives any."""
    positions = overrides.positions
    if not positions:
        return None

    # A title has one cell, and so does a comment.
    min_filled_cells = min(2, len(positions))
    for index, row in enumerate(top_rows):
        filled_count = sum(map(bool, row))
        is_wide_enough = len(row) > max(positions) and filled_count >= min_filled_cells
        if not is_wide_enough or row[0].startswith("# "):
            continue

        if _has_names_for_times(row, overrides) or len(fields_of(row)) > 1:
            return TableStart(row, index + 1)

        # A first row that ends early must not be taken for a title.
        first_row = index
        while first_row and _has_a_time(top_rows[first_row - 1]):
            first_row -= 1
        return TableStart([""] * len(row), first_row)
    return None


def _has_a_time(row: Sequence[str]) -> bool:
    return any(map(_STARTS_LIKE_TIME.match, row))


def _has_names_for_times(row: Sequence[str], overrides: ColumnOverrides) -> bool:
    """Return whether a row has words in every column that should hold a time."""
    time_cells = []
    for name, source in overrides.sources.items():
        for index in map(position_of, source.columns):
            if index is not None and field_of(name) in TIME_FIELDS:
                time_cells.append(row[index])

    for cell in time_cells:
        is_label = cells.is_blank(cell) or cells.says_none(cell) or _STARTS_LIKE_TIME.match(cell)
        if is_label or cells.is_spreadsheet_error(cell):
            return False
    return bool(time_cells)


def table_width(header: Sequence[str]) -> int:
    """Return the number of columns up to the last that has a name, or all if none has."""
    width = len(header)
    while width > 0 and not header[width - 1]:
        width -= 1
    return width or len(header)


def records_under_header(
    path: Path,
    header: list[str],
    rows: Iterable[NumberedCells],
    overrides: ColumnOverrides,
    delimiter: str = "",
) -> Iterator[Record]:
    """Yield a record of {column: cell} for each row of data.

    A CSV file has a `delimiter`, and a sheet has none.
    """
    names = _with_positions(header, overrides)
    check_repeated_columns(path, names, overrides)

    width = max(table_width(header), table_width(names))
    query_columns = overrides.columns_of({"query"}, names)
    query_indices = [names.index(column) for column in query_columns]
    padding = [""] * width  # for a row that ends early

    for line, row in rows:
        # Beside a sheet's table, people write notes.
        table_cells = row if delimiter else row[:width]

        # Tables that were pasted together repeat their header.
        if row == header or _is_decoration(table_cells, query_indices):
            continue

        cells_by_name = dict(zip(names, chain(row, padding), strict=False))
        record = Record(line, cells_by_name)
        if delimiter and any(row[width:]):
            record.text = delimiter.join(row)
            record.error = (
                "it has more cells than the header; "
                f"put quotes around text with {delimiter!r} in it"
            )
        yield record


def _with_positions(header: list[str], overrides: ColumnOverrides) -> list[str]:
    """Return the names, with its position in front of each that `--columns` gives by position."""
    if _positions_contradict_header(header, overrides):
        return header

    names = list(header)
    for index in overrides.positions:
        if index < len(names):
            names[index] = f"#{index + 1} {names[index]}".strip()
    return names


def _positions_contradict_header(header: list[str], overrides: ColumnOverrides) -> bool:
    """Return whether the positions contradict a complete header, and so are for another file.

    An example is start=#1, where the first column is called "video".
    """
    if not fields_of(header) >= _MAIN_FIELDS:
        return False

    for name, source in overrides.sources.items():
        index = position_of(source.text)
        if index is None or index >= len(header):
            continue

        other_fields = _MAIN_FIELDS - {field_of(name)}
        if field_of(header[index]) in other_fields:
            return True
    return False


def _is_decoration(row: Sequence[Any], query_indices: Sequence[int]) -> bool:
    """Return whether a row is empty, a rule, a comment or a row of totals."""
    for cell in row:
        # A Markdown table has a rule such as |:---|---:| under its header.
        text = str(cell)
        if not text.strip("-:"):
            continue

        # The first filled cell tells. A video may be called "#3" or "total", but has a query.
        if not _DECORATION.match(text) or cells.is_spreadsheet_error(text):
            return False
        return not _has_query(row, query_indices)
    return True


def _has_query(row: Sequence[Any], query_indices: Sequence[int]) -> bool:
    # A row may end before the query's column.
    return any(index < len(row) and row[index] for index in query_indices)
