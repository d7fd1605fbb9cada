"""Excel and OpenDocument workbooks. Every sheet that has a header is a table."""

import datetime
import io
import logging
import zipfile
from collections.abc import Iterator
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
from video_opd.data.readers.columns import LABEL, Columns, fields_of, listed
from video_opd.data.readers.records import MAX_BYTES, Record
from video_opd.data.readers.tables import TITLE_ROWS, is_header, no_header, under_header
from video_opd.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

Grid = list[list[Any]]


def sheets(path: Path, data: bytes, columns: Columns) -> Iterator[list[Record]]:
    """The records of each table."""
    grids = _grids(path, data)
    tops = {
        name: [[str(cell) for cell in row] for row in grid[:TITLE_ROWS]]
        for name, grid in grids.items()
    }
    headers = {name: at for name, top in tops.items() if (at := _header(top, columns)) is not None}
    # A code book has an id and a description too.
    named = {
        name: at
        for name, at in headers.items()
        if "video" in fields_of(columns.renamed(tuple(tops[name][at])))
    }
    if not (tables := named or headers):
        raise no_header(path, (row for top in tops.values() for row in top), columns)
    if len(grids) > 1:
        rest = f" These have no header with a video and a query: {listed(n for n in grids if n not in tables)}."
        log.info(
            "Of %s, reading the sheets %s.%s",
            path,
            listed(tables),
            rest * (len(tables) < len(grids)),
        )
    for name, at in tables.items():
        rows = enumerate([tops[name][at], *grids[name][at + 1 :]], at + 1)
        records = [
            record._replace(sheet=name * (len(tables) > 1))
            for record in under_header(rows, columns)
        ]
        _settle_clock(path, records, columns)
        yield records


def _header(top: Grid, columns: Columns) -> int | None:
    """Of one that is merged over several rows, the lowest."""
    found = [is_header(row, columns) for row in top] + [False]
    return next((at for at in range(len(top)) if found[at] and not found[at + 1]), None)


def _grids(path: Path, data: bytes) -> dict[str, Grid]:
    """Of the sheets that can be seen and are not empty."""
    try:
        if (
            data.startswith(b"PK")
            and sum(f.file_size for f in zipfile.ZipFile(io.BytesIO(data)).filelist) > MAX_BYTES
        ):
            raise UserError(f"{path} unpacks to more than 2 GiB, which is the limit. Split it.")
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        seen = (
            s
            for s in book.sheets_metadata
            if (s.typ, s.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        )
        return {
            sheet.name: grid
            for sheet in seen
            if (grid := _grid(book.get_sheet_by_name(sheet.name)))
        }
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        remedy = "Save it as CSV, or if it is an archive, unpack it."
        raise UserError(
            f"{path} is not a workbook that can be read ({first_line(error)}). {remedy}"
        ) from None


def _grid(sheet: CalamineSheet) -> Grid:
    """A cell that is merged over several rows holds for each."""
    grid: Grid = [
        [c.strip() if isinstance(c, str) else c for c in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in (row for row in grid[top + 1 : bottom + 1] if left < len(row)):
            row[left] = grid[top][left]
    return grid


def _settle_clock(path: Path, records: list[Record], columns: Columns) -> None:
    """A spreadsheet stores a typed 1:05 as an hour and five minutes, and still shows it as it was typed."""
    renamed = columns.renamed(tuple(records[0].value)) if records else {}
    names = [
        theirs
        for ours, theirs in renamed.items()
        if fields_of([ours]) & {*LABEL, "clip_start", "clip_end", "duration"}
    ]
    timed = (
        (r, name)
        for r in records
        for name in names
        if isinstance(r.value[name], datetime.time | datetime.timedelta)
    )
    times = [
        (record, name, seconds)
        for record, name in timed
        if (seconds := cells.time(record.value[name]))
    ]
    whole = [(record, name, seconds) for record, name, seconds in times if seconds % 60 == 0]
    exact = {record.line for record, _, seconds in times if seconds % 60}
    doubtful = [
        (record.line, seconds)
        for record, _, seconds in whole
        if record.line not in exact or seconds >= 3600
    ]
    if doubtful and not columns.clock:
        hours, minutes = divmod(int(doubtful[0][1]) // 60, 60)
        raise UserError(
            f"In {path}, times such as {hours}:{minutes:02} in row {doubtful[0][0]} are stored as hours and minutes. "
            "If they are minutes and seconds, add clock=mm:ss to --columns, and otherwise clock=hh:mm."
        )
    for record, name, seconds in whole if columns.clock == "mm:ss" else ():
        record.value[name] = datetime.timedelta(seconds=seconds / 60)
