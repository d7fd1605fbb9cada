"""A JSON record may hold its rows further down, beside what they share, such as their video."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from video_opd.data.readers.base import first_item
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import cells_by_position, is_video_file
from video_opd.data.readers.columns import (
    LABEL_FIELDS,
    PARENT_COLUMN,
    field_of,
    fields_of,
    find_column,
)
from video_opd.utils.files import JsonObject

# In a path, {video} stands for every key of an object, and makes that key the column "video".
_EVERY_KEY = re.compile(r"\{(.+)\}")

_MAX_DEPTH = 8  # to which rows are looked for, to suggest a path


@dataclass(frozen=True)
class NestedRows:
    """A place in a record where there are objects that may be its rows."""

    path: tuple[str, ...]
    first_row: JsonObject


def unnest(record: Any, overrides: ColumnOverrides) -> list[Any]:
    """Return a record's rows, with the file's own column names. Malformed rows pass through."""
    if overrides.rows_path and has_rows_at(record, overrides.rows_path):
        return list(_rows_at(record, overrides.rows_path, {}, overrides))

    # A list of rows, as in {"a.mp4": [{"query": ...}, ...]}, or one row as a list of cells.
    if isinstance(record, list):
        return _as_rows(record, overrides)
    if not isinstance(record, dict):
        return [record]

    # Rows beside what they share, as in {"video": "a.mp4", "events": [{"query": ...}, ...]}.
    list_names = lists_of_rows(record, overrides)
    if list_names:
        return list(_rows_at(record, list_names[:1], {}, overrides, is_plain_key=True))
    return [record]


def lists_of_rows(record: JsonObject, overrides: ColumnOverrides) -> list[str]:
    """Return the keys of the lists of objects that have a query."""
    names = []
    for name, value in record.items():
        is_list_of_objects = isinstance(value, list) and value and isinstance(value[0], dict)
        if is_list_of_objects and overrides.columns_of({"query"}, tuple(value[0])):
            names.append(name)
    return names


def has_rows_at(value: Any, path: Sequence[str]) -> bool:
    """Return whether a path leads to an object or a list in a value."""
    if not path:
        return isinstance(value, dict | list)
    if isinstance(value, list):
        return any(has_rows_at(item, path) for item in value)
    if not isinstance(value, dict):
        return False

    step = path[0]
    later_steps = path[1:]
    if _EVERY_KEY.fullmatch(step):
        # The first key decides, since a flat row may have one list or object among its cells.
        first_entry = next(iter(value.values()), None)
        return has_rows_at(first_entry, later_steps)
    return step in value and has_rows_at(value[step], later_steps)


def _rows_at(
    value: Any,
    path: Sequence[str],
    outer: JsonObject,
    overrides: ColumnOverrides,
    *,
    is_plain_key: bool = False,
) -> Iterator[Any]:
    """Yield the rows at the end of a path, each with what it takes from the objects around it."""
    if not path:
        rows = _as_rows(value, overrides) if isinstance(value, list) else [value]
        yield from _inherit(outer, rows, overrides)
        return

    if isinstance(value, list):
        for item in value:
            yield from _rows_at(item, path, outer, overrides)
        return

    step = path[0]
    later_steps = path[1:]
    every_key = None if is_plain_key else _EVERY_KEY.fullmatch(step)
    if not isinstance(value, dict):
        yield value
    elif every_key:
        key_column = every_key[1]
        for key, entry in value.items():
            yield from _rows_at(entry, later_steps, outer | {key_column: key}, overrides)
    elif value.get(step) is not None:
        siblings = dict(value)
        inner = siblings.pop(step)
        shared = outer | _shared_with_inner_rows(siblings, overrides)
        yield from _rows_at(inner, later_steps, shared, overrides)


def _named_keys(value: JsonObject, overrides: ColumnOverrides) -> set[str | None]:
    """Return the object's key for each column that `--columns` mentions, or None if it has none."""
    return {find_column(name, value) for name in overrides.named_columns}


def _shared_with_inner_rows(siblings: JsonObject, overrides: ColumnOverrides) -> JsonObject:
    """Return what an object says that also holds for the rows inside it."""
    named_columns = _named_keys(siblings, overrides)

    shared = {}
    for name, value in siblings.items():
        # The outer id may name the video, so it is passed on. The outer times are no row's label.
        field = field_of(name)
        if field == "id":
            shared[PARENT_COLUMN] = value
        if name in named_columns or (field != "id" and field not in LABEL_FIELDS):
            shared[name] = value
    return shared


def _inherit(outer: JsonObject, rows: list[Any], overrides: ColumnOverrides) -> Iterator[Any]:
    """Yield each row with the outer values for which it has nothing of its own."""
    objects = [row for row in rows if isinstance(row, dict)]
    named_columns = _named_keys(outer, overrides)

    # Beside rows with queries of their own, an outer text describes the whole video.
    rows_have_queries = any("query" in fields_of(row) for row in objects)

    for row in rows:
        if not isinstance(row, dict):
            yield row
            continue

        own_fields = fields_of(row)
        if rows_have_queries:
            own_fields.add("query")

        # Beside a lone start, the video's duration would be taken for the event's.
        if "start" in own_fields and "end" not in own_fields:
            own_fields.add("duration")

        inherited = {}
        for name, value in outer.items():
            if name in named_columns or field_of(name) not in own_fields:
                inherited[name] = value
        yield inherited | row


def _as_rows(items: list[Any], overrides: ColumnOverrides) -> list[Any]:
    """Return a list's rows. With positions in `--columns`, a row may be a list of cells."""
    if not (items and overrides.positions) or isinstance(items[0], dict):
        return items

    # A list of plain values is the cells of one row.
    if not isinstance(items[0], list):
        return [cells_by_position(items)]

    rows = []
    for row in items:
        if isinstance(row, list):
            row = cells_by_position(row)
        rows.append(row)
    return rows


def nested_rows_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[NestedRows]:
    """Yield each place in a record that has objects, from the outside inwards."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or not value or len(path) > _MAX_DEPTH:
        return

    if is_keyed(value):
        key, entry = next(iter(value.items()))
        step = key_step(key, len(path))
        yield from nested_rows_in(entry, (*path, step))
        return

    yield NestedRows(path, value)
    for name, inner in value.items():
        yield from nested_rows_in(inner, (*path, name))


def key_step(key: str, depth: int) -> str:
    """Return the step of a path that stands for this key and all beside it."""
    return "{video}" if is_video_file(key) else f"{{key{depth + 1}}}"


def is_keyed(value: JsonObject) -> bool:
    """Return whether an object's keys are identifiers, such as "a.mp4", and not column names."""
    if not all(isinstance(entry, dict | list) for entry in value.values()):
        return False
    if any(map(is_video_file, value)) or all(map(str.isdigit, value)):
        return True

    # Things of one kind have the same fields.
    shapes = set()
    for entry in value.values():
        first = first_item(entry)
        shapes.add(tuple(first) if isinstance(first, dict) else None)
    return len(value) > 1 and len(shapes) == 1 and not fields_of(value)
