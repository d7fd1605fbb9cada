"""In an Excel or OpenDocument workbook, every visible sheet that has a header is a table."""

import datetime
import io
import logging
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationFormat, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import TIME_FIELDS, field_of, list_names
from video_opd.data.readers.file_text import MAX_BYTES
from video_opd.data.readers.header_errors import raise_no_header
from video_opd.data.readers.headers import MAX_TITLE_ROWS, is_header, records_under_header
from video_opd.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

_SheetRows = list[list[Any]]

_MINUTE = 60  # seconds
_HOUR = 3600


@dataclass(frozen=True)
class _SheetTable:
    """A sheet that has a header."""

    sheet: str
    header_line: int  # counted from 1
    header: list[str]
    rows: _SheetRows  # those under the header


@dataclass(slots=True)
class _ClockCell:
    """A cell that the workbook stores as a time of day or as a duration."""

    record: Record
    column: str
    seconds: float


def read_sheets(
    path: Path,
    content: bytes,
    overrides: ColumnOverrides,
    table_formats: Sequence[AnnotationFormat],
) -> Iterator[list[Record]]:
    """Yield the records of each of a workbook's tables.

    The header of one of `table_formats` counts too, though its names are not those of our fields.
    """
    rows_by_sheet = _visible_sheets(path, content)
    tables = _find_tables(rows_by_sheet, overrides, table_formats)
    if not tables:
        top_rows = []
        for rows in rows_by_sheet.values():
            top_rows += _top_rows(rows)
        raise_no_header(path, top_rows, overrides)
    if len(rows_by_sheet) > 1:
        _log_chosen_sheets(path, rows_by_sheet, tables)

    for table in tables:
        numbered_rows = enumerate([table.header, *table.rows], table.header_line)
        records = list(records_under_header(numbered_rows, overrides))

        # A sheet's name matters only beside others, where it is its samples' source.
        if len(tables) > 1:
            for record in records:
                record.sheet = table.sheet

        _resolve_clock_times(path, records, overrides)
        yield records


def _visible_sheets(path: Path, content: bytes) -> dict[str, _SheetRows]:
    """Return the rows of each worksheet that can be seen and is not empty."""
    try:
        _check_unpacked_size(path, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))

        rows_by_sheet = {}
        for sheet in workbook.sheets_metadata:
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                rows = _rows_of(workbook.get_sheet_by_name(sheet.name))
                if rows:
                    rows_by_sheet[sheet.name] = rows
        return rows_by_sheet
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{path} is not a workbook that can be read ({first_line(error)}). "
            "Save it as CSV, or if it is an archive, unpack it."
        ) from None


def _check_unpacked_size(path: Path, content: bytes) -> None:
    # .xlsx and .ods are zip archives, which begin with "PK". A small one can unpack to a huge one.
    if not content.startswith(b"PK"):
        return

    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.filelist) > MAX_BYTES:
        raise UserError(f"{path} unpacks to more than 2 GiB, which is the limit. Split it.")


def _rows_of(sheet: CalamineSheet) -> _SheetRows:
    # The empty rows at the top are kept, so that rows have the numbers that the user sees.
    rows: _SheetRows = []
    for row in sheet.to_python(skip_empty_area=False):
        for index, cell in enumerate(row):
            if isinstance(cell, str):
                row[index] = cell.strip()
        rows.append(row)

    # A cell that is merged over several rows holds for each, though only the first stores it.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _top_rows(rows: _SheetRows) -> list[list[str]]:
    """Return the rows that may be the header, as text."""
    return [list(map(str, row)) for row in rows[:MAX_TITLE_ROWS]]


def _find_tables(
    rows_by_sheet: dict[str, _SheetRows],
    overrides: ColumnOverrides,
    table_formats: Sequence[AnnotationFormat],
) -> list[_SheetTable]:
    tables = []
    for sheet, rows in rows_by_sheet.items():
        top_rows = _top_rows(rows)
        index = _header_index(top_rows, overrides, table_formats)
        if index is not None:
            tables.append(_SheetTable(sheet, index + 1, top_rows[index], rows[index + 1 :]))

    # A code book has an id and a description too, so it is left out if any sheet names videos.
    video_tables = [table for table in tables if "video" in overrides.fields_in(table.header)]
    return video_tables or tables


def _header_index(
    top_rows: list[list[str]], overrides: ColumnOverrides, table_formats: Sequence[AnnotationFormat]
) -> int | None:
    """Return the index of the first header. Of one that is merged over rows, it is the lowest."""
    header_index = None
    for index, row in enumerate(top_rows):
        if is_header(row, overrides, table_formats):
            header_index = index
        elif header_index is not None:
            break
    return header_index


def _log_chosen_sheets(path: Path, sheets: Collection[str], tables: list[_SheetTable]) -> None:
    chosen_sheets = [table.sheet for table in tables]
    skipped_sheets = [sheet for sheet in sheets if sheet not in chosen_sheets]

    remark = ""
    if skipped_sheets:
        remark = f" These have no header with a video and a query: {list_names(skipped_sheets)}."
    log.info("Of %s, reading the sheets %s.%s", path, list_names(chosen_sheets), remark)


def _resolve_clock_times(path: Path, records: list[Record], overrides: ColumnOverrides) -> None:
    """Correct the times that were typed as mm:ss, or raise if it is unclear whether they were.

    A spreadsheet stores a typed 1:05 as an hour and five minutes, and still shows it as 1:05.
    """
    # A time that was misread in this way is a whole number of minutes.
    whole_minute_cells = []
    lines_with_seconds = set()
    for cell in _clock_cells(records, overrides):
        if cell.seconds % _MINUTE == 0:
            whole_minute_cells.append(cell)
        else:
            lines_with_seconds.add(cell.record.line)

    if overrides.clock == "mm:ss":
        for cell in whole_minute_cells:
            cell.record.value[cell.column] = datetime.timedelta(seconds=cell.seconds / _MINUTE)
    if overrides.clock:
        return

    # Beside a time that has seconds, one of under an hour is taken to be whole by chance.
    for cell in whole_minute_cells:
        if cell.record.line not in lines_with_seconds or cell.seconds >= _HOUR:
            hours, minutes = divmod(int(cell.seconds) // _MINUTE, 60)
            raise UserError(
                f"In {path}, times such as {hours}:{minutes:02} in row {cell.record.line} are "
                "stored as hours and minutes. If they are minutes and seconds, add clock=mm:ss "
                "to --columns, and otherwise clock=hh:mm."
            )


def _clock_cells(records: list[Record], overrides: ColumnOverrides) -> Iterator[_ClockCell]:
    """Yield the clock times in the time columns, apart from 0:00, which is the same either way."""
    if not records:
        return

    time_columns = []
    for name, column in overrides.renaming(records[0].value).items():
        if field_of(name) in TIME_FIELDS:
            time_columns.append(column)

    for record in records:
        for column in time_columns:
            value = record.value[column]
            if isinstance(value, datetime.time | datetime.timedelta):
                seconds = cells.time(value)
                if seconds:
                    yield _ClockCell(record, column, seconds)
