"""A user's own file has no fixed format: its rows come under any names and in any nesting."""

import datetime
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import LABEL_FIELDS, field_of, list_names, match_columns
from video_opd.data.readers.header_errors import check_named_columns, missing_columns_error
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

# The column in which a nested row carries the id of the record around it. No file has this name.
_OUTER_ID = "\0"

# These are never among a sample's extra columns. The last two belong to the files that we write.
_DROPPED_COLUMNS = {"", _OUTER_ID, "format_version", "model_confidence"}


@dataclass
class UserRowReader:
    """It turns the records of a user's own file into rows and samples."""

    overrides: ColumnOverrides
    decimal_marks: str | None = None  # those that the file's times use
    event_length_column: str | None = None  # a column such as "duration", where it is the event's

    def rows(self, value: Any, key: str | None) -> list[AnnotationRow]:
        """Return the rows of a record's value, with all of their columns."""
        rows = []
        for raw_row in self.unnest(value):
            if not isinstance(raw_row, dict):
                raise cells.RecordError("expected an object with video and query")
            rows.append(self.standardize(raw_row, key))
        return rows

    def samples(self, value: Any, key: str | None, *, keep_extra_columns: bool) -> Iterator[Sample]:
        """Yield the samples of a record's value."""
        for row in self.rows(value, key):
            sample = sample_from_row(row, self.decimal_marks, zeros_are_none=True)
            if keep_extra_columns:
                sample.extra_columns = _extra_columns(row)
            yield sample

    def unnest(self, value: Any) -> list[Any]:
        """Return a record's rows, under the file's own names. A faulty one may be no object."""
        # A list of rows, as in {"a.mp4": [{"query": ...}, ...]}.
        if isinstance(value, list):
            return value
        if not isinstance(value, dict):
            return [value]

        # A plain row.
        list_name = self._name_of_nested_rows(value)
        if not list_name:
            return [value]

        # Rows beside what they share, as in {"video": "a.mp4", "events": [{"query": ...}, ...]}.
        outer = dict(value)
        rows = []
        for row in outer.pop(list_name):
            if isinstance(row, dict):
                row = self._inherit(outer, row)
            rows.append(row)
        return rows

    def standardize(self, raw_row: JsonObject, key: str | None) -> AnnotationRow:
        """Return a row under the names that it is read by, with a video if anything names one."""
        row = self.overrides.apply(raw_row)
        if self.event_length_column in row:
            # "Duration (ms)" becomes "event Duration (ms)", and so keeps its unit.
            row = _rename(row, self.event_length_column, f"event {self.event_length_column}")

        if _has_video(row):
            return row

        # Failing a column, the video is the key that the row stands under, or else an id.
        if key is not None:
            return row | {"video": key}
        if _OUTER_ID in row:
            return row | {"video": row[_OUTER_ID]}
        id_column = _id_in_place_of_video(row)
        if id_column:
            return row | {"video": row[id_column]}
        return row

    def _name_of_nested_rows(self, record: JsonObject) -> str | None:
        """Return the key of the first list of objects that have a query, if there is one."""
        for name, value in record.items():
            is_list_of_objects = isinstance(value, list) and value and isinstance(value[0], dict)
            if is_list_of_objects and "query" in self.overrides.fields_in(value[0]):
                return name
        return None

    def _inherit(self, outer: JsonObject, row: JsonObject) -> JsonObject:
        """Return a nested row with what it takes from the record around it, such as its video."""
        row_fields = self.overrides.fields_in(row)

        # The outer record's text, id and times describe the whole video, and not this query.
        blocked_fields = {"query", "id"} | LABEL_FIELDS | row_fields
        inherited = {}
        for name, value in outer.items():
            if blocked_fields.isdisjoint(self.overrides.fields_in([name])):
                inherited[name] = value

        # That id may be all that names the video, though.
        if "video" not in row_fields:
            renamed_outer = self.overrides.apply(outer)
            id_column = _id_in_place_of_video(renamed_outer)
            if id_column:
                inherited[_OUTER_ID] = renamed_outer[id_column]

        return inherited | row


def infer_reader(
    path: Path,
    first_records: list[Record],
    overrides: ColumnOverrides,
    default_marks: str | None,
    *,
    expects_labels: bool,
) -> UserRowReader:
    """Return a reader that suits a file's first records, or raise if they lack a column.

    `default_marks` are the decimal marks to assume if the file's times do not settle them.
    """
    reader = UserRowReader(overrides)
    raw_rows = _raw_rows(path, first_records, reader)

    # The rows of a JSON file may differ in their keys, so its header is all of them.
    names: list[str] = []
    for raw_row in raw_rows:
        names += raw_row.value
    header = tuple(dict.fromkeys(names))
    check_named_columns(path, header, overrides)

    rows = [reader.standardize(raw_row.value, raw_row.key) for raw_row in raw_rows]
    column_of_field = _column_of_field(rows)
    reader.event_length_column = _duration_column_of_event(column_of_field)
    reader.decimal_marks = _decimal_marks(rows) or default_marks

    fields = set(column_of_field)
    if reader.event_length_column:
        fields.add("event_length")
    if first_records and not _are_enough(fields):
        raise missing_columns_error(str(path), header, overrides)

    if expects_labels:
        _warn_if_overrides_are_unused(path, header, overrides)
        _warn_if_labels_are_overlooked(path, header, fields, overrides)
    return reader


def _raw_rows(path: Path, records: list[Record], reader: UserRowReader) -> list[Record]:
    """Return a record for each row that is an object, or if none is, raise the first error."""
    raw_rows = []
    for record in records:
        for raw_row in reader.unnest(record.value):
            if isinstance(raw_row, dict):
                raw_rows.append(Record(record.line, raw_row, record.key))

    if not raw_rows:
        for record in records:
            if record.error:
                raise UserError(f"{path}, line {record.line}: {record.error}.")
    return raw_rows


def _column_of_field(rows: list[AnnotationRow]) -> dict[str, str]:
    """Return the column of each field that any of the rows has."""
    column_of_field = {}
    for row in rows:
        for field, column in match_columns(tuple(row)).items():
            column_of_field[field] = column.name
    return column_of_field


def _duration_column_of_event(column_of_field: dict[str, str]) -> str | None:
    """Return the duration's column if it says how long the event lasts, and not the video."""
    # It does beside a start that has no end, unless it has a name such as "video length".
    has_end = "end" in column_of_field or "event_length" in column_of_field
    if has_end or "start" not in column_of_field:
        return None

    column = column_of_field.get("duration")
    if column is None or "video" in normalize_column_name(column):
        return None
    return column


def _are_enough(fields: set[str]) -> bool:
    """Return whether the fields make samples: a video, a query, and no half of a label."""
    times_are_paired = ("start" in fields) == ("end" in fields) or "event_length" in fields
    return "video" in fields and "query" in fields and times_are_paired


def _decimal_marks(rows: list[AnnotationRow]) -> str:
    """Return the marks that the file's times surely use, which settle what "1,250" means."""
    marks = set()
    for row in rows:
        columns = match_columns(tuple(row))
        for field in columns.keys() & {"start", "end", "duration"}:
            mark = cells.decimal_mark(row[columns[field].name])
            if mark:
                marks.add(mark)
    return "".join(sorted(marks))


def _warn_if_overrides_are_unused(
    path: Path, header: tuple[str, ...], overrides: ColumnOverrides
) -> None:
    # A file with our own names, such as one that `split` wrote, may be read beside the user's.
    if not overrides.user_names or ("video" in header and "query" in header):
        return

    if len(overrides.missing_from(header)) == len(overrides.user_names):
        log.warning("--columns does nothing for %s; its fields: %s.", path, list_names(header))


def _warn_if_labels_are_overlooked(
    path: Path, header: tuple[str, ...], fields: set[str], overrides: ColumnOverrides
) -> None:
    """Log a warning if the file has no label's columns, but has unknown ones that may be those."""
    is_written_by_us = "format_version" in header
    if "start" in fields or "spans" in fields or is_written_by_us:
        return

    unknown_names = [name for name in overrides.renaming(header) if name and not field_of(name)]
    if unknown_names:
        log.warning(
            "%s is read as unlabelled, since none of its fields is start or end: %s. "
            "If two are, give --columns start=NAME,end=NAME",
            path,
            list_names(header),
        )


def _rename(row: AnnotationRow, old_name: str, new_name: str) -> AnnotationRow:
    """Return a row with one column renamed, and all in their order."""
    renamed_row = {}
    for name, value in row.items():
        renamed_row[new_name if name == old_name else name] = value
    return renamed_row


def _has_video(row: AnnotationRow) -> bool:
    """Return whether a column names the video. A URL does not, since nothing is fetched."""
    column = match_columns(tuple(row)).get("video")
    if column is None:
        return False

    is_url = column.spelling == "videourl" and "://" in str(row[column.name])
    return not is_url


def _id_in_place_of_video(row: AnnotationRow) -> str | None:
    """Return the column of a row's id, if it has one and no column names its video."""
    id_column = match_columns(tuple(row)).get("id")
    if id_column is None or _has_video(row):
        return None
    return id_column.name


def _extra_columns(row: AnnotationRow) -> dict[str, object]:
    """Return the row's plain values that its sample does not hold."""
    used_names = {column.name for column in match_columns(tuple(row)).values()}

    extra_columns: dict[str, object] = {}
    for name, value in row.items():
        # A second column of times would rival the label when the row is written and read again.
        if name in used_names or name in _DROPPED_COLUMNS or field_of(name) in LABEL_FIELDS:
            continue

        # Only what both JSON and CSV can hold is kept.
        if isinstance(value, datetime.date | datetime.time):
            extra_columns[name] = str(value)
        elif isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            extra_columns[name] = value
    return extra_columns
