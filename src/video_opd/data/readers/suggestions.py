"""What a file's cells look like is used only to suggest `--columns`, and never to read the file."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import is_video_file
from video_opd.data.readers.columns import fields_of, header_of, list_names
from video_opd.data.readers.nesting import NestedRows, key_step, nested_rows_in
from video_opd.data.readers.timecodes import TIMECODE
from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

_MAX_COLUMNS = 30  # that are compared with one another
_MAX_ROWS = 50

# Numbers under such names rise from one column to the next without being times.
_NOT_TIMES = ("width", "height", "size", "count", "index", "year", "score", "number", "id")


def label_columns(rows: Sequence[JsonObject]) -> dict[str, str]:
    """Return the pairs of `--columns` for the columns that look like a label, if any do."""
    rows = rows[:_MAX_ROWS]
    names = header_of(rows)[:_MAX_COLUMNS]

    times_by_column = {}
    for name in names:
        values = [row.get(name) for row in rows]
        if normalize_column_name(name).endswith(_NOT_TIMES):
            continue
        if _are_mostly_spans(values):
            return {"spans": name}
        times_by_column[name] = list(map(_time_or_none, values))

    # Neighbours come first, since a start is nearly always followed by its end.
    def distance(pair: tuple[str, str]) -> int:
        left, right = pair
        return names.index(right) - names.index(left)

    for start_name, end_name in sorted(combinations(times_by_column, 2), key=distance):
        starts = times_by_column[start_name]
        ends = times_by_column[end_name]

        rises = []
        for start, end in zip(starts, ends, strict=True):
            if start is not None and end is not None:
                rises.append(start <= end)
        if _mostly(rises) and starts != ends:
            return {"start": start_name, "end": end_name}
    return {}


def columns_by_content(rows: Sequence[JsonObject]) -> dict[str, str]:
    """Return the pairs of `--columns` for the video, the query and the label, where they show."""
    suggestion: dict[str, str] = {}
    first_row = rows[0]
    label = label_columns(rows)

    texts = {}
    for name, value in first_row.items():
        if is_video_file(value):
            suggestion.setdefault("video", name)
        elif isinstance(value, str) and name not in label.values() and _time_or_none(value) is None:
            texts[name] = value

    # The query is the wordiest text.
    if any(texts.values()):
        suggestion["query"] = max(texts, key=lambda name: len(texts[name].split()))
    return suggestion | label


def path_to_record(record: Record) -> list[str]:
    """Return the steps from the top of a JSON file to a record."""
    steps = [record.wrapper] if record.wrapper else []
    if record.key is not None:
        steps.append(key_step(record.key, len(steps)))
    return steps


def nested_rows_error(path: Path, record: Record, overrides: ColumnOverrides) -> UserError | None:
    """Return an error with the flag that leads to the rows deep in a record, if it has any."""
    top_steps = tuple(path_to_record(record))
    places = list(nested_rows_in(record.value, top_steps))

    candidates = []
    for place in places:
        is_deeper = len(place.path) > len(top_steps)
        if is_deeper and _has_label(place.first_row):
            candidates.append(place)
    if not candidates:
        return None

    # Of the places that have a label, the innermost has the events.
    place = max(candidates, key=lambda place: len(place.path))
    steps = list(place.path)
    outer_fields = _fields_around(place, places)

    # Failing a column, the video is the innermost key.
    if "video" not in outer_fields and "{video}" not in steps:
        _make_innermost_key_the_video(steps)
    if "{video}" in steps:
        outer_fields.add("video")

    suggestion = {"rows": ".".join(steps)}
    own_fields = overrides.fields_in(place.first_row)
    by_content = columns_by_content([place.first_row])
    if "query" not in own_fields and ("query" in by_content or "query" not in outer_fields):
        suggestion["query"] = by_content.get("query", "NAME")
    if own_fields.isdisjoint({"start", "spans"}):
        suggestion |= label_columns([place.first_row])

    return UserError(
        f"{path} has its rows further down, with the fields {list_names(place.first_row)}. "
        "Each must be one event, with a query and its times. "
        f"If they are, read them with {overrides.flag_with(suggestion)}"
    )


def _make_innermost_key_the_video(steps: list[str]) -> None:
    """Replace the last step that stands for every key, such as {key2}, if there is one."""
    for index in reversed(range(len(steps))):
        if steps[index].startswith("{"):
            steps[index] = "{video}"
            return


def _fields_around(place: NestedRows, places: Sequence[NestedRows]) -> set[str]:
    """Return the fields of a place and of those that it lies in."""
    fields = set()
    for other in places:
        if place.path[: len(other.path)] == other.path:
            fields |= fields_of(other.first_row)
    return fields


def _has_label(row: JsonObject) -> bool:
    fields = fields_of(row)
    if "start" in fields or "spans" in fields:
        return True
    return bool(label_columns([row]))


def _are_mostly_spans(values: Sequence[Any]) -> bool:
    """Return whether most of a column's filled cells hold spans."""
    are_spans = []
    for value in values:
        if not cells.is_blank(value):
            are_spans.append(_is_span(value))
    return _mostly(are_spans)


def _is_span(value: Any) -> bool:
    """Return whether a cell is one or more starts with later ends."""
    # "3,52" is a time with a decimal comma.
    if cells.time_if_any(value) is not None:
        return False

    try:
        spans = cells.windows(value)
    except cells.RecordError:
        return False
    return bool(spans) and all(start < end for start, end in spans)


def _time_or_none(value: Any) -> float | None:
    # Only the order of two times matters here, so a timecode's frames can pass for hundredths.
    if isinstance(value, str):
        value = TIMECODE.sub(r"\1:\2:\3.\5", value)
    return cells.time_if_any(value)


def _mostly(facts: Sequence[bool]) -> bool:
    """Return whether there are any, and at least four in five are true."""
    return bool(facts) and 5 * sum(facts) >= 4 * len(facts)
