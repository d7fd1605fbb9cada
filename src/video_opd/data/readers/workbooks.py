"""In an Excel or OpenDocument workbook, every visible sheet that has a header is a table."""

import io
import logging
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationFormat, Record
from video_opd.data.readers.clock_times import resolve_stored_clocks
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import is_video_file
from video_opd.data.readers.columns import SHEET_COLUMN, list_names
from video_opd.data.readers.file_text import MAX_BYTES
from video_opd.data.readers.header_errors import raise_no_header
from video_opd.data.readers.headers import (
    MAX_TITLE_ROWS,
    NumberedCells,
    TableStart,
    is_header,
    records_under_header,
    start_by_positions,
)
from video_opd.data.readers.open_document import open_document_sheets
from video_opd.data.readers.sheets import Sheet, StoredClock, binary_sheets, xlsx_sheets
from video_opd.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

_MAX_CELLS_COMPARED = 50  # of a row, to tell whether it looks like a label


@dataclass(frozen=True)
class _SheetTable:
    """A sheet that has a header, or whose columns are given by their positions."""

    sheet: Sheet
    header: list[str]
    row_numbers: list[int]  # of the rows of data

    def rows(self) -> Iterator[NumberedCells]:
        """Yield each row of data, cut or padded to the header's width."""
        width = len(self.header)
        for number in self.row_numbers:
            yield number, self.sheet.cells_of(number, width)


def read_sheets(
    path: Path,
    content: bytes,
    overrides: ColumnOverrides,
    table_formats: Sequence[AnnotationFormat],
) -> Iterator[list[Record]]:
    """Yield the records of each of a workbook's tables.

    The header of one of `table_formats` counts too, though its names are not those of our fields.
    """
    sheets = _visible_sheets(path, content)
    tables = _find_tables(sheets, overrides, table_formats)
    if not tables:
        raise_no_header(path, chain.from_iterable(map(_top_rows, sheets)), overrides)

    chosen_names = [table.sheet.name for table in tables]
    skipped_sheets = [sheet for sheet in sheets if sheet.name not in chosen_names]
    if len(sheets) > 1:
        _log_chosen_sheets(path, chosen_names, skipped_sheets)

    for table in tables:
        sheet = table.sheet
        records = list(records_under_header(path, table.header, table.rows(), overrides))

        for record in records:
            record.value[SHEET_COLUMN] = sheet.name

            # A sheet's name matters only beside others, where it is its samples' source.
            if len(tables) > 1:
                record.sheet = sheet.name
        resolve_stored_clocks(path, records, overrides)

        if table is tables[-1]:
            records += _faults_of_unread_sheets(skipped_sheets, overrides)
        yield records


def _visible_sheets(path: Path, content: bytes) -> list[Sheet]:
    """Return each worksheet that can be seen and is not empty."""
    try:
        sheets = _load_sheets(path, content)
    except UserError:
        raise
    except Exception as error:
        # A damaged file fails deep inside a library, with an error of nearly any type.
        raise UserError(
            f"{path} is not a workbook that can be read ({first_line(error)}). "
            "Save it as CSV, or if it is an archive, unpack it."
        ) from None

    for sheet in sheets:
        sheet.fill_merged_cells()
    return [sheet for sheet in sheets if sheet.rows]


def _load_sheets(path: Path, content: bytes) -> list[Sheet]:
    # All but .xls are zip archives, which begin with "PK". A small one can unpack to a huge one.
    if not content.startswith(b"PK"):
        return binary_sheets(content)

    archive = zipfile.ZipFile(io.BytesIO(content))
    unpacked_bytes = sum(member.file_size for member in archive.filelist)
    if unpacked_bytes > MAX_BYTES:
        raise UserError(f"{path} unpacks to more than 2 GiB, which is the limit. Split it.")

    if "content.xml" in archive.namelist():
        with archive.open("content.xml") as content_xml:
            return open_document_sheets(content_xml)
    if "xl/workbook.bin" in archive.namelist():
        return binary_sheets(content)
    return xlsx_sheets(content)


def _top_rows(sheet: Sheet) -> list[list[str]]:
    """Return the filled rows that may be the header, as text."""
    rows = []
    for number in sorted(sheet.rows)[:MAX_TITLE_ROWS]:
        rows.append(list(map(str, sheet.cells_of(number))))
    return rows


def _find_tables(
    sheets: list[Sheet], overrides: ColumnOverrides, table_formats: Sequence[AnnotationFormat]
) -> list[_SheetTable]:
    tables = []
    for sheet in sheets:
        top_rows = _top_rows(sheet)
        start = _start_by_names(top_rows, overrides, table_formats)
        start = start or start_by_positions(top_rows, overrides)
        if start:
            row_numbers = sorted(sheet.rows)[start.first_row :]
            tables.append(_SheetTable(sheet, start.header, row_numbers))

    # A code book has an id and a description too, so it is left out if any sheet names videos.
    video_tables = []
    for table in tables:
        if "video" in overrides.fields_in(table.header):
            video_tables.append(table)
    return video_tables or tables


def _start_by_names(
    top_rows: list[list[str]], overrides: ColumnOverrides, table_formats: Sequence[AnnotationFormat]
) -> TableStart | None:
    """Return the first header. Of one that is merged over several rows, it is the lowest."""
    start = None
    for index, row in enumerate(top_rows):
        if is_header(row, overrides, table_formats):
            start = TableStart(row, index + 1)
        elif start:
            break
    return start


def _log_chosen_sheets(path: Path, chosen_names: list[str], skipped_sheets: list[Sheet]) -> None:
    remark = ""
    if skipped_sheets:
        skipped_names = list_names(sheet.name for sheet in skipped_sheets)
        remark = f" These have no header with a video and a query: {skipped_names}."
    log.info("Of %s, reading the sheets %s.%s", path, list_names(chosen_names), remark)


def _faults_of_unread_sheets(sheets: list[Sheet], overrides: ColumnOverrides) -> list[Record]:
    """Return a faulty record for each sheet that seems to hold labels under other headers."""
    flag = overrides.flag_with(dict.fromkeys(("video", "query", "start", "end"), "NAME"))

    faults = []
    for sheet in sheets:
        numbers = sorted(sheet.rows)[:MAX_TITLE_ROWS]
        if _has_label_row(sheet, numbers):
            error = (
                "this sheet is not read, since it has no header with a video and a query; "
                f"rename its columns, hide it, or give {flag}"
            )
            faults.append(Record(numbers[0], None, error=error, sheet=sheet.name))
    return faults


def _has_label_row(sheet: Sheet, row_numbers: list[int]) -> bool:
    for number in row_numbers:
        values = list(sheet.rows[number].values())
        if _looks_like_label(values):
            return True
    return False


def _looks_like_label(values: list[Any]) -> bool:
    """Return whether a row has a text, and besides it a video's file or a time before another."""
    times = []
    texts = []
    for value in values[:_MAX_CELLS_COMPARED]:
        time = cells.time_if_any(value.time if isinstance(value, StoredClock) else value)
        if time is None:
            texts.append(value)
        else:
            times.append(time)

    has_video = any(map(is_video_file, texts))
    has_span = any(start < end for start, end in combinations(times, 2))
    has_query = not all(map(is_video_file, texts))
    return has_query and (has_span or has_video)
