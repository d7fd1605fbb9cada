"""A table of predictions has columns that no sample holds, so it is read as whole rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from video_opd.data.readers.base import AnnotationRow, parse_records
from video_opd.data.readers.column_overrides import ColumnNames, ColumnOverrides
from video_opd.data.readers.recognition import RecognisedTable, is_one_record, tables_in
from video_opd.data.readers.records import read_document
from video_opd.data.readers.user_rows import UserRowReader


@dataclass(frozen=True)
class Rows:
    """The rows of a user's own file, with all of their columns."""

    # Each row comes with its line. In place of a row, text says why it cannot be read.
    rows: Iterator[tuple[int, AnnotationRow | str]]
    mark: str | None  # the decimal marks that the file's times use


def read_rows(path: Path, columns: ColumnNames = None) -> Rows | None:
    """Return the rows of a user's own file, or None if it is in a set's or a tool's format."""
    overrides = ColumnOverrides(columns)
    document = read_document(path, overrides, is_one_record)
    tables = list(tables_in(path, document, overrides, expects_labels=False))

    readers = []
    for table in tables:
        if not isinstance(table.reader, UserRowReader):
            return None
        readers.append(table.reader)

    return Rows(_numbered_rows(tables, readers), readers[0].decimal_marks)


def _numbered_rows(
    tables: list[RecognisedTable], readers: list[UserRowReader]
) -> Iterator[tuple[int, AnnotationRow | str]]:
    for table, reader in zip(tables, readers, strict=True):
        for record, row in parse_records(table.records, reader.rows):
            yield record.line, row
