"""The first rows of a user's own file tell how to read it, or what the user has yet to say."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from video_opd.config.values import InMemory
from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow, Record, has_keys
from video_opd.data.readers.clock_times import check_written_clocks
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import is_video_file
from video_opd.data.readers.columns import (
    FILE_COLUMN,
    IMPLIED_COLUMNS,
    KEY_COLUMN,
    PARENT_COLUMN,
    UNIT_NAMES,
    field_of,
    header_of,
    list_names,
    match_columns,
)
from video_opd.data.readers.header_errors import (
    check_named_columns,
    check_repeated_columns,
    missing_columns_error,
)
from video_opd.data.readers.nesting import is_keyed, lists_of_rows
from video_opd.data.readers.sources import video_named_like
from video_opd.data.readers.suggestions import label_columns, nested_rows_error, path_to_record
from video_opd.data.readers.user_rows import UserRowReader, has_video
from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

# An id such as "17" or "seg_3" may only number its row. One such as "007" or "cam_3" is a name.
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d*")
_FINAL_NUMBER = re.compile(r"\d+$")
_VIDEO_WORD = re.compile(r"vid|clip|movie|film|cam|rec", re.IGNORECASE)

_BARE_NUMBER = re.compile(r"[\d.,]+")

_NO_NAMES = {"", *IMPLIED_COLUMNS}
_has_start_and_end = has_keys("start", "end")


def infer_reader(
    path: Path,
    first_records: list[Record],
    overrides: ColumnOverrides,
    default_marks: str | None,
    *,
    expects_labels: bool,
) -> UserRowReader:
    """Return a reader that suits a file's first records, or raise if they leave a doubt.

    `default_marks` are the decimal marks to assume if the file's times do not settle them.
    """
    reader = UserRowReader(overrides)
    wants_file = FILE_COLUMN in overrides.named_columns
    is_file = str(path) != InMemory.NAME
    if is_file and (wants_file or _is_one_object_of_rows(first_records, overrides)):
        reader.file_video = video_named_like(path)

    _refuse_several_lists(path, first_records, overrides)
    raw_records = _raw_rows(path, first_records, reader)
    raw_rows = [record.value for record in raw_records]

    # The rows of a JSON file may differ in their keys, so its header is all of them.
    header = header_of(raw_rows)
    if not overrides.rows_path and "query" not in overrides.fields_in(header):
        _refuse_nested_rows(path, first_records, overrides)
    check_named_columns(path, header, overrides)
    check_repeated_columns(path, header, overrides)

    renamed_rows = [overrides.apply(row) for row in raw_rows]
    reader.video_column = _stand_in_for_video(path, first_records, renamed_rows, overrides)

    rows = []
    numbered_rows = []
    for record in raw_records:
        row = reader.standardize(record.value)
        rows.append(row)
        numbered_rows.append(Record(record.line, row))

    column_of_field = _column_of_field(rows)
    reader.event_length_column = _duration_column_of_event(column_of_field)
    reader.decimal_marks = _decimal_marks(rows) or default_marks

    fields = set(column_of_field)
    if reader.event_length_column:
        fields.add("event_length")
    if first_records and not _are_enough(fields):
        raise missing_columns_error(path, header, overrides, fields)

    _refuse_half_a_unit(path, rows, overrides)
    check_written_clocks(path, numbered_rows, overrides)

    # What we wrote has its queries as they were asked, and its labels under our own names.
    is_written_by_us = "format_version" in header or "labelled_by" in fields
    query_source = overrides.source_of("query")
    reader.may_hold_prompts = not (is_written_by_us or (query_source and query_source.template))
    reader.keeps = overrides.row_filter.for_table(raw_rows)

    if expects_labels:
        # A file that `split` or `label` wrote is often read beside the user's own.
        if overrides.sources and not is_written_by_us:
            _warn_if_overrides_are_unused(path, header, overrides)

        has_labels = "start" in fields or "spans" in fields
        if not (has_labels or is_written_by_us or overrides.unlabelled):
            _check_for_overlooked_labels(path, first_records, rows, overrides)
    return reader


def _raw_rows(path: Path, records: list[Record], reader: UserRowReader) -> list[Record]:
    """Return a record for each row that is an object, or if none is, raise the first error."""
    raw_rows = []
    for record in records:
        for raw_row in reader.raw_rows(record.value, record.key):
            if isinstance(raw_row, dict):
                raw_rows.append(Record(record.line, raw_row))

    if not raw_rows:
        for record in records:
            if record.error:
                raise UserError(f"{path}, line {record.line}: {record.error}.")
    return raw_rows


def _is_one_object_of_rows(records: list[Record], overrides: ColumnOverrides) -> bool:
    """Return whether the whole file is one object with a list of rows, as a transcript is."""
    if len(records) != 1:
        return False

    (record,) = records
    if record.key is not None or not isinstance(record.value, dict):
        return False
    return bool(lists_of_rows(record.value, overrides))


def _refuse_several_lists(path: Path, records: list[Record], overrides: ColumnOverrides) -> None:
    if overrides.rows_path:
        return

    for record in records:
        if not isinstance(record.value, dict):
            continue
        names = lists_of_rows(record.value, overrides)

        # In {"day 1": {"a.mp4": [rows]}}, the outer key is not the video.
        if names and is_keyed(record.value):
            _refuse_nested_rows(path, [record], overrides)

        if len(names) > 1:
            steps = path_to_record(record)
            if record.key is not None and "video" not in overrides.fields_in(record.value):
                steps[-1] = "{video}"
            rows_path = ".".join([*steps, names[0]])
            raise UserError(
                f"{path} has rows under each of {list_names(names)}. "
                f"Choose one, as with {overrides.flag_with({'rows': rows_path})}"
            )


def _refuse_nested_rows(path: Path, records: list[Record], overrides: ColumnOverrides) -> None:
    """Raise if the first record has rows further down, which `--columns` could lead to."""
    error = nested_rows_error(path, records[0], overrides) if records else None
    if error:
        raise error


def _stand_in_for_video(
    path: Path, records: list[Record], rows: list[AnnotationRow], overrides: ColumnOverrides
) -> str | None:
    """Return the column that names the video of the rows that have none, if there is one.

    It is the key that the rows stand under, the id of the record around them, the name of a file
    that is one object, or else their own id. Raise if that may only be the number of a row.
    """
    nameless_rows = [row for row in rows if not has_video(row)]
    if not nameless_rows:
        return None

    column = _stand_in_column(nameless_rows[0])
    if column is None:
        return None
    if column == FILE_COLUMN:
        return column

    names = []
    for row in nameless_rows:
        if column in row:
            names.append(str(row[column]))

    keys_hold_single_rows = column == KEY_COLUMN and _hold_single_rows(records, overrides)
    is_doubtful = keys_hold_single_rows or _may_number_rows(names, column)
    if not is_doubtful or any(map(is_video_file, names)):
        return column

    # Among rows that name their videos, the others are only faulty.
    if len(nameless_rows) < len(rows):
        return None
    raise UserError(
        f"{path} has no column for video, and {names[0][:60]!r} may only be a row's number or key. "
        f"If it is the video, give {overrides.flag_with({'video': column})} "
        "and if all rows are about the video that the file is named after, give "
        f"{overrides.flag_with({'video': FILE_COLUMN})}"
    )


def _stand_in_column(row: AnnotationRow) -> str | None:
    """Return the likeliest of a row's keys and ids to name its video, if any may."""
    candidates = [KEY_COLUMN, PARENT_COLUMN, FILE_COLUMN]
    id_column = match_columns(tuple(row)).get("id")
    if id_column and id_column.spelling == "id":
        candidates.append(id_column.name)

    for column in candidates:
        if column not in row:
            continue

        # A video's file under a name that we do not know is surer than any of the candidates.
        if not is_video_file(row[column]) and any(map(is_video_file, row.values())):
            return None
        return column
    return None


def _hold_single_rows(records: list[Record], overrides: ColumnOverrides) -> bool:
    """Return whether each key has one plain row, and not a list of a video's rows."""
    for record in records:
        if not isinstance(record.value, dict) or lists_of_rows(record.value, overrides):
            return False
    return True


def _may_number_rows(names: Sequence[str], column: str) -> bool:
    """Return whether ids are like 0, 1, 2 or like seg_1, seg_2, seg_3."""
    if column in (KEY_COLUMN, PARENT_COLUMN):
        # These hold a list of rows each, so only a count from the start says that they are no ids.
        distinct_names = list(dict.fromkeys(names))
        count_from_zero = [str(number) for number in range(len(distinct_names))]
        return distinct_names == count_from_zero

    # pandas writes the id 7 as 7.0.
    are_integers = all(_PLAIN_INTEGER.fullmatch(name.removesuffix(".0")) for name in names)
    if are_integers:
        return True

    stems = {_FINAL_NUMBER.sub("", name) for name in names}
    are_distinct = len(set(names)) == len(names)
    are_numbered = len(stems) == 1 and len(names) > 1 and are_distinct
    return are_numbered and not _VIDEO_WORD.search(names[0])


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


def _refuse_half_a_unit(path: Path, rows: list[AnnotationRow], overrides: ColumnOverrides) -> None:
    """Raise if a label has a unit under only one of its two names, as in "start_ms" and "end"."""
    if not rows:
        return
    columns = match_columns(tuple(rows[0]))
    start = columns.get("start")
    end = columns.get("end") or columns.get("event_length") or columns.get("duration")
    if start is None or end is None or start.unit == end.unit:
        return

    # The bare column is the one whose name has no unit.
    bare, stated = (end, start) if start.states_unit else (start, end)
    if bare.states_unit or overrides.source_of(bare.field):
        return

    # A short event's length is often given in a finer unit than its start.
    if bare is start and end.field != "end":
        return

    # A time such as 1:05 says by itself what it counts.
    if _has_bare_number(rows, bare.name):
        same_unit = {f"{bare.field}_{UNIT_NAMES[stated.unit]}": bare.name}
        seconds = {f"{bare.field}_sec": bare.name}
        raise UserError(
            f"In {path}, {stated.name!r} names a unit and {bare.name!r} does not. "
            f"If it has the same, give {overrides.flag_with(same_unit)} "
            f"and if it has seconds, give {overrides.flag_with(seconds)}"
        )


def _has_bare_number(rows: list[AnnotationRow], column: str) -> bool:
    for row in rows:
        text = str(row.get(column))
        if _BARE_NUMBER.fullmatch(text):
            return True
    return False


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
    """Log a warning if no pair of `--columns` fits a file, which may mean a misspelt name."""
    # A value for all rows gives way to a file's own column.
    idle_names = set(overrides.missing_from(header))
    for name, source in overrides.sources.items():
        if source.is_constant and source not in overrides.renaming(header).values():
            idle_names.add(name)

    if idle_names == overrides.sources.keys():
        log.warning("--columns does nothing for %s; its fields: %s.", path, list_names(header))


def _check_for_overlooked_labels(
    path: Path, records: list[Record], rows: list[AnnotationRow], overrides: ColumnOverrides
) -> None:
    """Raise if a file has no label's columns, but has others that hold what look like labels."""
    unknown_rows = []
    for row in rows:
        unknown_cells = {}
        for name, value in row.items():
            # A label under any name, such as {"start": 1, "end": 2}, is read as it is.
            if isinstance(value, dict) and _has_start_and_end(value):
                return
            if not (field_of(name) or name in _NO_NAMES):
                unknown_cells[name] = value
        unknown_rows.append(unknown_cells)

    suggestion = label_columns(unknown_rows)
    if suggestion:
        raise UserError(
            f"{path} has no column for start and end, but seems to have times under "
            f"{list_names(suggestion.values())}. If they are the labels, give "
            f"{overrides.flag_with(suggestion)} and otherwise "
            f"{overrides.flag_with({'unlabelled': 'yes'})}"
        )
    if not overrides.rows_path:
        _refuse_nested_rows(path, records, overrides)

    names = header_of(unknown_rows)
    if names:
        log.warning(
            "%s is read as unlabelled, since none of its further fields is start or end: %s. "
            "If two are, give --columns start=NAME,end=NAME",
            path,
            list_names(names),
        )
