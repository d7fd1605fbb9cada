"""CSV files are read as people save them: with any delimiter, title rows and careless quotes."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers.base import AnnotationFormat, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.file_text import MAX_BYTES
from video_opd.data.readers.header_errors import raise_no_header
from video_opd.data.readers.headers import (
    MAX_TITLE_ROWS,
    NumberedCells,
    TableStart,
    is_header,
    records_under_header,
    start_by_positions,
    table_width,
)
from video_opd.utils.errors import UserError

_DELIMITERS = ",;\t|"
_MAX_HEADER_LENGTH = 10_000  # the characters of a line that tell whether it is the header

# A cell that is quoted by the rules: any quote inside it is doubled.
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


@dataclass(frozen=True)
class CsvTable:
    """The rows of a CSV file."""

    delimiter: str
    records: Iterator[Record]  # each holds {column: cell}


def read_csv(
    path: Path,
    lines: Iterator[Record],
    overrides: ColumnOverrides,
    table_formats: Sequence[AnnotationFormat] = (),
) -> CsvTable:
    """Return the table under the first line that is a header, when split at some delimiter.

    The header of one of `table_formats` counts too, though its names are not those of our fields.
    """
    top_lines = list(islice(lines, MAX_TITLE_ROWS))
    start, delimiter = _find_start(path, top_lines, overrides, table_formats)

    data_lines = chain(top_lines[start.first_row :], lines)
    rows = _parse_rows(path, data_lines, delimiter, start)
    records = records_under_header(path, start.header, rows, overrides, delimiter)
    return CsvTable(delimiter, records)


def _find_start(
    path: Path,
    top_lines: list[Record],
    overrides: ColumnOverrides,
    table_formats: Sequence[AnnotationFormat],
) -> tuple[TableStart, str]:
    """Return where the table starts, and its delimiter."""
    rows_by_delimiter: dict[str, list[list[str]]] = {delimiter: [] for delimiter in _DELIMITERS}
    for index, line in enumerate(top_lines):
        for delimiter, rows in rows_by_delimiter.items():
            reader = _csv_reader([line.value[:_MAX_HEADER_LENGTH]], delimiter)
            row = _stripped(next(reader, []))
            if is_header(row, overrides, table_formats):
                return TableStart(row, index + 1), delimiter
            rows.append(row)

    # With no header to go by, the delimiter is the one that most lines have. Of several that
    # they all have, a comma is the likeliest to be a part of a text or a number.
    def num_split_rows(delimiter: str) -> int:
        return sum(len(row) > 1 for row in rows_by_delimiter[delimiter])

    delimiter = max("\t;|,", key=num_split_rows)
    start = start_by_positions(rows_by_delimiter[delimiter], overrides)
    if start is None:
        raise_no_header(path, rows_by_delimiter[delimiter], overrides)
    return start, delimiter


def _csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    # With spaces skipped, a quoted cell is still one in `a.mp4, "a door, a dog"`.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _parse_rows(
    path: Path, lines: Iterator[Record], delimiter: str, start: TableStart
) -> Iterator[NumberedCells]:
    """Yield the cells of each row of data, with the line on which the row begins."""
    # By default, one long cell makes the csv module refuse the whole file.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES - 1))

    # That module does not tell what a row looked like, so the lines that it takes are noted.
    lines_of_row: list[str] = []

    def noted_lines() -> Iterator[str]:
        for line in lines:
            lines_of_row.append(line.value)
            yield line.value

    reader = _csv_reader(noted_lines(), delimiter)
    width = table_width(start.header)
    line_number = start.first_row + 1
    try:
        for parsed_cells in reader:
            cells = _stripped(parsed_cells)

            # Only a row with a quote can have lost one, or span several lines.
            row_text = "".join(lines_of_row)
            if '"' in row_text:
                if _has_runaway_cell(cells, width, delimiter):
                    raise csv.Error("a cell runs on over the next rows")
                cells = _restore_quotes(cells, row_text, delimiter)
            yield line_number, cells

            line_number = start.first_row + reader.line_num + 1
            lines_of_row.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: {error}. Is a closing quote missing?"
        ) from None


def _has_runaway_cell(cells: Sequence[str], width: int, delimiter: str) -> bool:
    """Return whether a stray quote has joined the end of this row to the start of a later one."""
    # A cell may have line breaks in its own right, so three signs of a swallowed row are checked.
    for index, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        first_line, *middle_lines, _ = cell.split("\n")

        # The row has too few cells.
        if len(cells) < width:
            return True

        # The cell's first line has just the cells that the row had left, and ends in a time.
        num_later_columns = width - 1 - index
        fills_row = num_later_columns > 0 and first_line.count(delimiter) == num_later_columns
        if fills_row and first_line[-1:].isdigit():
            return True

        # A line in its middle has the cells of a whole row.
        for line in middle_lines:
            if line.count(delimiter) >= width - 1:
                return True
    return False


def _restore_quotes(cells: list[str], row_text: str, delimiter: str) -> list[str]:
    """Return a row's cells with the quotes that belong to their text.

    The csv module drops the first two of `"Stop" is shown`, and of `"he says "hi" and goes"`.
    """
    # Split the row where that module does: a cell may begin with a quoted part, and then runs to
    # the next delimiter.
    escaped = re.escape(delimiter)
    cell_pattern = rf"(?:^|{escaped})( *(?:{_QUOTED_CELL.pattern})?[^{escaped}]*)"
    raw_cells = re.findall(cell_pattern, row_text)

    restored_cells = []
    for cell, raw_cell in zip(cells, raw_cells, strict=False):
        restored_cells.append(_cell_with_quotes(cell, raw_cell.strip()))
    return restored_cells


def _cell_with_quotes(parsed_cell: str, raw_cell: str) -> str:
    """Return what a cell means, from what the csv module made of it and what the file has."""
    if not raw_cell.startswith('"') or _QUOTED_CELL.fullmatch(raw_cell):
        return parsed_cell

    quoted_start = _QUOTED_CELL.match(raw_cell)
    if not quoted_start:
        raise csv.Error("a quote is never closed")

    # The outer two quotes enclose the cell if the second opens a quotation, as in
    # `"he says "hi" and goes"`, or if one stands alone, as in `"a 12" pipe"`. In
    # `"Stop" and "Go"` they do not.
    before_second_quote = quoted_start[0][-2]
    opens_quotation = before_second_quote in ' (\\"'
    has_lone_quote = raw_cell.count('"') % 2 == 1
    if raw_cell.endswith('"') and (opens_quotation or has_lone_quote):
        return raw_cell[1:-1].replace('\\"', '"')
    return raw_cell
