"""A file's first records tell which format it is in, and so which reader it gets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers.base import AnnotationFormat, Record, first_item
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import fields_of
from video_opd.data.readers.csv_files import read_csv
from video_opd.data.readers.formats import (
    boris,
    charades,
    chats,
    ego4d,
    elan,
    epic_kitchens,
    label_studio,
    next_gqa,
    sets,
    subtitles,
    via,
)
from video_opd.data.readers.nesting import has_rows_at, unnest
from video_opd.data.readers.records import Document
from video_opd.data.readers.sources import video_named_like
from video_opd.data.readers.user_layout import infer_reader
from video_opd.data.readers.user_rows import UserRowReader
from video_opd.storage.schemas import SELECTION
from video_opd.utils.files import JsonObject

# The formats that come as a CSV file or as a sheet.
_TABLE_FORMATS = (*boris.FORMATS, epic_kitchens.FORMAT, via.TABLE_FORMAT)

# The formats whose records have so many objects in them that they look like {video: record}.
_NESTED_FORMATS = (ego4d.FORMAT, chats.FORMAT, via.PROJECT_FORMAT, label_studio.FORMAT)

# A record is taken to be in the first of these that it fits.
_ALL_FORMATS = (*sets.FORMATS, next_gqa.FORMAT, *_NESTED_FORMATS, *_TABLE_FORMATS)

_RECORDS_TO_RECOGNISE = 1000
_LINES_OF_OPENING = 20  # in which an ELAN or a subtitle file shows what it is


@dataclass(frozen=True)
class RecognisedTable:
    """A file, or one sheet of a workbook, with the reader for its records."""

    format_name: str
    records: Iterator[Record]
    reader: AnnotationFormat | UserRowReader


def published_format(row: Any) -> AnnotationFormat | None:
    """Return the set's or the tool's format that a record's value is in, if it is in one."""
    if not isinstance(row, dict):
        return None
    return _first_fitting(_ALL_FORMATS, row)


def is_one_record(value: JsonObject, rows_path: Sequence[str] = ()) -> bool:
    """Return whether an object is one record, though it may look like {video: record}.

    It is if the user's `rows_path` starts from it.
    """
    if rows_path and has_rows_at(value, rows_path):
        return True
    return _first_fitting(_NESTED_FORMATS, value) is not None


def tables_in(
    path: Path, document: Document, overrides: ColumnOverrides, *, expects_labels: bool
) -> Iterator[RecognisedTable]:
    """Yield a document's tables. Only a workbook has more than one.

    With `expects_labels`, a user's file is refused if its labels seem to be overlooked.
    """
    recogniser = _Recogniser(path, overrides, expects_labels)
    if document.kind == "workbook":
        yield from recogniser.workbook_tables(next(document.records).value)
    elif document.kind == "text":
        yield recogniser.text_table(document.records)
    else:
        yield recogniser.object_table(document.kind, document.records)


@dataclass(frozen=True)
class _Recogniser:
    """It chooses the readers for one file."""

    path: Path
    overrides: ColumnOverrides
    expects_labels: bool

    def workbook_tables(self, content: bytes) -> Iterator[RecognisedTable]:
        """Yield a table for each sheet that has a header."""
        # Only a workbook needs the library that this imports.
        from video_opd.data.readers.workbooks import read_sheets

        for records in read_sheets(self.path, content, self.overrides, _TABLE_FORMATS):
            yield self._choose_reader("workbook", iter(records), _TABLE_FORMATS)

    def text_table(self, lines: Iterator[Record]) -> RecognisedTable:
        """Return the table of a text that is not JSON. Failing any other format, it is CSV."""
        first_lines, lines = _peek(lines)
        filled_lines = [line.value for line in first_lines if line.value.strip()]

        if charades.are_charades_lines(filled_lines):
            records = (line for line in lines if line.value.strip())
            return RecognisedTable(charades.FORMAT.name, records, charades.FORMAT)

        # These two give rows under our own names, so of --columns, only the filter applies.
        opening = "".join(filled_lines[:_LINES_OF_OPENING])
        plain_reader = UserRowReader(ColumnOverrides())
        if elan.is_elan(opening):
            return self._filtered("elan", elan.read_records(self.path, lines), plain_reader)

        subtitle_kind = subtitles.kind_of(opening)
        if subtitle_kind:
            cues = subtitles.read_records(self._video_of_subtitles(), subtitle_kind, lines)
            return self._filtered(subtitle_kind, cues, plain_reader)

        # Semicolons are there to free the comma, so with them it may be a decimal mark.
        table = read_csv(self.path, lines, self.overrides, _TABLE_FORMATS)
        default_marks = ".," if table.delimiter == ";" else None
        return self._choose_reader("csv", table.records, _TABLE_FORMATS, default_marks)

    def object_table(self, kind: str, records: Iterator[Record]) -> RecognisedTable:
        """Return the table of JSON, JSON Lines, Parquet or rows in memory."""
        first_records, records = _peek(records)
        if first_records and _is_selection_row(first_records[0].value):
            records = _upgrade_selection(self.path, records)
        return self._choose_reader(kind, records, _ALL_FORMATS)

    def _choose_reader(
        self,
        kind: str,
        records: Iterator[Record],
        formats: Sequence[AnnotationFormat],
        default_marks: str | None = None,
    ) -> RecognisedTable:
        """Return the records with the format that they fit, or else as a user's own rows."""
        first_records, records = _peek(records)

        for record in first_records:
            if not isinstance(record.value, dict):
                continue

            known_format = _first_fitting(formats, record.value)
            if self._is_overruled(known_format, record.value):
                break
            if known_format:
                return self._filtered(known_format.name, records, known_format)

        reader = infer_reader(
            self.path,
            first_records,
            self.overrides,
            default_marks,
            expects_labels=self.expects_labels,
        )
        return RecognisedTable(kind, records, reader)

    def _is_overruled(self, known_format: AnnotationFormat | None, value: JsonObject) -> bool:
        """Return whether the user says how to read a record, whatever format it happens to fit."""
        overrides = self.overrides
        if overrides.rows_path and has_rows_at(value, overrides.rows_path):
            return True

        # A table's format takes the user's query, and goes on reading the rest.
        names_only_query = fields_of(overrides.sources) == {"query"}
        if not overrides.sources or (names_only_query and known_format in _TABLE_FORMATS):
            return False

        names = list(value)
        first_row = first_item(unnest(value, overrides))
        if isinstance(first_row, dict):
            names += first_row
        return overrides.applies_to(names)

    def _filtered(
        self, format_name: str, records: Iterator[Record], reader: AnnotationFormat | UserRowReader
    ) -> RecognisedTable:
        """Return the table of the records that the user's filter keeps."""
        first_records, records = _peek(records)
        first_values = []
        for record in first_records:
            if isinstance(record.value, dict):
                first_values.append(record.value)
        keeps = self.overrides.row_filter.for_table(first_values)

        def is_kept(record: Record) -> bool:
            return not isinstance(record.value, dict) or keeps(record.value)

        return RecognisedTable(format_name, filter(is_kept, records), reader)

    def _video_of_subtitles(self) -> str:
        """Return the one video that the user gives, or else the one with the file's name."""
        source = self.overrides.source_of("video")
        if source and source.template and not source.columns:
            return source.template
        return video_named_like(self.path)


def _peek(records: Iterator[Record]) -> tuple[list[Record], Iterator[Record]]:
    """Return the first records, and an iterator that still gives all of them."""
    first_records = list(islice(records, _RECORDS_TO_RECOGNISE))
    return first_records, chain(first_records, records)


def _first_fitting(
    formats: Sequence[AnnotationFormat], value: JsonObject
) -> AnnotationFormat | None:
    for candidate in formats:
        if candidate.fits(value):
            return candidate
    return None


def _is_selection_row(value: Any) -> bool:
    """Return whether a record's value is a row that `select` wrote."""
    if not isinstance(value, dict):
        return False

    # `isinstance` would take true for an integer.
    has_version = type(value.get("format_version")) is int
    return has_version and "chosen" in value and "video_path" in value


def _upgrade_selection(path: Path, records: Iterator[Record]) -> Iterator[Record]:
    """Yield the records of a selection in the current version of its schema."""
    for record in records:
        if _is_selection_row(record.value):
            yield replace(record, value=SELECTION.upgrade(record.value, path))
        else:
            yield record
