"""In `--columns`, the text after a field's name says where that field's value comes from.

It is a column ("Von", "#3", "time.begin"), a text with columns in braces ("{Subject} {Verb}"), or
one value for all rows ('"a goal"', "hall.mp4").
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.columns import FILE_COLUMN, SHEET_COLUMN, find_column
from video_opd.data.video_lookup import VIDEO_SUFFIXES
from video_opd.utils.files import JsonObject

# These say where a row stands, so no header needs to have them.
_LOCATION_COLUMNS = frozenset((FILE_COLUMN, SHEET_COLUMN))

_POSITION = re.compile(r"#([1-9]\d{0,3})")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_QUOTED = re.compile(r"""(["'])(.+)\1""")


@dataclass(frozen=True)
class ColumnSource:
    """Where a field's value comes from."""

    text: str  # as the user wrote it
    columns: tuple[str, ...]  # those that it takes values from
    template: str | None = None  # None if the value is one column's, as it is

    @property
    def is_constant(self) -> bool:
        """Whether it takes nothing from a row's own cells, and so would fit any file."""
        return _LOCATION_COLUMNS.issuperset(self.columns)

    def missing_from(self, header: Collection[str]) -> list[str]:
        """Return its columns that a header does not have."""
        missing_columns = []
        for name in self.columns:
            if name not in _LOCATION_COLUMNS and column_in(name, header) is None:
                missing_columns.append(name)
        return missing_columns

    def value_in(self, row: JsonObject) -> Any:
        """Return its value in a row."""
        if self.template is None:
            return value_under(self.text, row)

        try:
            return _PLACEHOLDER.sub(lambda match: _text_under(match[1], row), self.template)
        except cells.RecordError as error:
            return cells.Unreadable(str(error))


def parse_source(text: str) -> ColumnSource:
    """Return what the text after a field's name in `--columns` stands for."""
    quoted = _QUOTED.fullmatch(text)
    template = quoted[2] if quoted else text

    columns = tuple(_PLACEHOLDER.findall(template))
    if columns or quoted or is_video_file(text):
        return ColumnSource(text, columns, template)
    return ColumnSource(text, (text,))


def is_video_file(value: Any) -> bool:
    """Return whether a value is a name that ends as a video file's does."""
    if not isinstance(value, str):
        return False

    suffix = value[value.rfind(".") :]
    return suffix.lower() in VIDEO_SUFFIXES


def position_of(name: str) -> int | None:
    """Return the index that a name such as "#3" stands for, or None for any other name."""
    match = _POSITION.fullmatch(name)
    return int(match[1]) - 1 if match else None


def cells_by_position(row: Iterable[Any]) -> JsonObject:
    """Return a row that has no header with its cells under "#1", "#2" and so on."""
    return {f"#{number}": cell for number, cell in enumerate(row, 1)}


def column_in(name: str, header: Collection[str]) -> str | None:
    """Return the header's column that holds a name's value. For "time.begin", that is "time"."""
    path = _path_in(name, tuple(header))
    return path[0] if path else None


def value_under(name: str, row: Any) -> Any:
    """Return what a row has under a name, however that is spelled, or None if it has nothing."""
    if not isinstance(row, dict):
        return None
    if name in row:
        return row[name]

    path = _path_in(name, tuple(row))
    if not path:
        return None
    if len(path) == 1:
        return row[path[0]]
    return value_under(path[1], row[path[0]])


def _text_under(name: str, row: JsonObject) -> str:
    return cells.name(value_under(name, row))


# Every row asks, and nearly all rows of a file have the same header.
@lru_cache(maxsize=256)
def _path_in(name: str, header: tuple[str, ...]) -> tuple[str, ...]:
    """Return the column for a name, and after it any rest of the name to look for in its value."""
    # A table's column that is wanted by its position has that in front of its name: "#3 Start".
    if position_of(name) is not None:
        for numbered_column in header:
            position, _, _ = numbered_column.partition(" ")
            if position == name:
                return (numbered_column,)
        return ()

    column = find_column(name, header)
    if column is not None:
        return (column,)

    outer_name, _, inner_name = name.partition(".")
    if inner_name and outer_name in header:
        return (outer_name, inner_name)
    return ()
