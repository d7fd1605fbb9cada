"""Telling from a file's first records which format it is in."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.readers.columns import Columns
from video_opd.data.readers.formats import chats, sets, tools
from video_opd.data.readers.own import OwnRows
from video_opd.data.readers.records import Document, Record
from video_opd.data.readers.rows import Format
from video_opd.data.readers.tables import csv_records
from video_opd.storage.schemas import SELECTION

_FORMATS = [*sets.SETS, chats.CHAT, *tools.EXPORTS, *tools.TABLES]
_ENOUGH_TO_RECOGNISE = 1000  # records


class Table(NamedTuple):
    """A file, or a sheet of one."""

    name: str
    records: Iterator[Record]
    reader: Format | OwnRows


def published_format(row: Any) -> Format | None:
    return (
        next((known for known in _FORMATS if known.fits(row)), None)
        if isinstance(row, dict)
        else None
    )


def is_one_record(row: Any) -> bool:
    """Though most of its values are objects, as in {video: record}."""
    return any(known.fits(row) for known in (sets.EGO4D, chats.CHAT, *tools.EXPORTS))


def tables_in(path: Path, document: Document, columns: Columns, labels: bool) -> Iterator[Table]:
    kind, records = document
    first = list(islice(records, _ENOUGH_TO_RECOGNISE))
    records = chain(first, records)
    lines = [record.value for record in first if record.value.strip()] if kind == "text" else []
    if kind == "workbook":
        from video_opd.data.readers.workbooks import sheets

        yield from (
            _recognised(path, kind, iter(its), columns, labels)
            for its in sheets(path, first[0].value, columns)
        )
    elif kind != "text":
        if first and _is_selection(first[0].value):
            records = (
                r._replace(value=SELECTION.upgrade(r.value, path)) if _is_selection(r.value) else r
                for r in records
            )
        yield _recognised(path, kind, records, columns, labels)
    elif 2 * sum(bool(sets.CHARADES_LINE.fullmatch(line)) for line in lines) >= max(1, len(lines)):
        yield Table(
            sets.CHARADES.name,
            (record for record in records if record.value.strip()),
            sets.CHARADES,
        )
    elif whole := tools.whole_file(path, "".join(lines[:20]), records):
        yield Table(*whole, OwnRows(Columns()))
    else:
        delimiter, records = csv_records(path, records, columns)
        mark = ".," if delimiter == ";" else None  # semicolons are there to free the comma
        yield _recognised(path, "csv", records, columns, labels, mark)


def _recognised(
    path: Path,
    kind: str,
    records: Iterator[Record],
    columns: Columns,
    labels: bool,
    mark: str | None = None,
) -> Table:
    first = list(islice(records, _ENOUGH_TO_RECOGNISE))
    for row in (record.value for record in first if isinstance(record.value, dict)):
        if columns.applies_to(tuple(row)):
            break
        tables = (known for known in tools.TABLES if known.fits(row))
        if known := next(tables, None) if kind in ("csv", "workbook") else published_format(row):
            return Table(known.name, chain(first, records), known)
    return Table(kind, chain(first, records), OwnRows.of(path, first, columns, mark, labels))


def _is_selection(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and {"chosen", "video_path"} <= row.keys()
        and type(row.get("format_version")) is int
    )
