"""What a file's cells look like is used only to suggest `--columns`, and never to read the file."""

from collections.abc import Sequence
from itertools import chain, combinations
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import is_video_file
from video_opd.data.readers.columns import fields_of, list_names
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
    names = list(dict.fromkeys(chain.from_iterable(rows)))[:_MAX_COLUMNS]

    times_by_column = {}
    for name in names:
        values = [row.get(name) for row in rows]
        if normalize_column_name(name).endswith(_NOT_TIMES):
            continue
        if _mostly([_is_span(value) for value in values if not cells.is_blank(value)]):
            return {"spans": name}
        times_by_column[name] = list(map(_time_or_none, values))

    # Neighbours come first, since a start is nearly always followed by its end.
    pairs = list(combinations(times_by_column, 2))
    pairs.sort(key=lambda pair: names.index(pair[1]) - names.index(pair[0]))
    for start_name, end_name in pairs:
        rises = []
        for start, end in zip(times_by_column[start_name], times_by_column[end_name], strict=True):
            if start is not None and end is not None:
                rises.append(start <= end)
        if _mostly(rises) and times_by_column[start_name] != times_by_column[end_name]:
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
    deeper_places = [place for place in places if len(place.path) > len(top_steps)]
    candidates = [place for place in deeper_places if _has_label(place.first_row)]
    if not candidates:
        return None

    # Of the places that have a label, the innermost has the events.
    place = max(candidates, key=lambda place: len(place.path))
    steps = list(place.path)
    outer_fields = _fields_around(place, places)

    # Failing a column, the video is the innermost key.
    key_indices = [index for index, step in enumerate(steps) if step.startswith("{")]
    if key_indices and "video" not in outer_fields and "{video}" not in steps:
        steps[key_indices[-1]] = "{video}"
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


def _fields_around(place: NestedRows, places: Sequence[NestedRows]) -> set[str]:
    """Return the fields of a place and of those that it lies in."""
    fields = set()
    for other in places:
        if place.path[: len(other.path)] == other.path:
            fields |= fields_of(other.first_row)
    return fields


def _has_label(row: JsonObject) -> bool:
    return not fields_of(row).isdisjoint({"start", "spans"}) or bool(label_columns([row]))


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
