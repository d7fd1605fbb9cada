"""With `--columns`, users say which of their columns is which, and what a file leaves unsaid."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, cast

from video_opd.config.data import ColumnOptions
from video_opd.data.readers.columns import (
    FIELD_SPELLINGS,
    LABEL_FIELDS,
    MAX_NAME_LENGTH,
    TIME_FIELDS,
    field_of,
    fields_of,
    find_column,
    match_columns,
)
from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

# The value of --columns: "video=Film,query=Action", or {"video": "Film", "query": "Action"}.
ColumnNames = str | Mapping[str, Any] | None

# A frame rate, such as 25, 29.97 or 30000/1001.
_FRAME_RATE = re.compile(r"\d{1,6}(\.\d{1,9}|/[1-9]\d{0,5})?")

# The gap between two words of a name: punctuation, or the step to a capital in "startFrame".
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


class ColumnOverrides:
    """What `--columns` says.

    Attributes:
        user_names: The user's column for each standard name, as in {"start_ms": "Von"}. A standard
            name is any spelling that we know of a field, with or without a unit.
        clock: What a spreadsheet's 1:05 means: "mm:ss" or "hh:mm".
        fps: The frame rate of the rows that state none.
    """

    def __init__(self, columns: ColumnNames = None) -> None:
        # The option's validator parses the text form, which its annotation does not admit.
        self.user_names = dict(ColumnOptions(columns=cast(Any, columns or {})).columns)
        self.clock = self.user_names.pop("clock", None)

        # fps=25 is a rate, and fps=Bildrate names a column.
        self.fps: float | None = None
        if _FRAME_RATE.fullmatch(self.user_names.get("fps", "")):
            self.fps = float(Fraction(self.user_names.pop("fps")))

        self._validate()

        # Every row asks, and nearly all rows of a file have the same header.
        self._cached_renaming = lru_cache(maxsize=256)(self._make_renaming)

    def _validate(self) -> None:
        for name in self.user_names:
            if not match_columns((name,)):
                raise UserError(
                    f"--columns knows no {name!r}. It names {', '.join(FIELD_SPELLINGS)} and clock."
                )

        if self.clock not in (None, "mm:ss", "hh:mm"):
            raise UserError("In --columns, clock is mm:ss or hh:mm.")

    def missing_from(self, header: Sequence[str]) -> list[str]:
        """Return the standard names whose column the header does not have."""
        spellings = set(map(normalize_column_name, header))

        missing_names = []
        for standard_name, user_name in self.user_names.items():
            if normalize_column_name(user_name) not in spellings:
                missing_names.append(standard_name)
        return missing_names

    def applies_to(self, header: Sequence[str]) -> bool:
        """Return whether they give one of the header's columns a meaning that it would not have.

        If they do not, they may be meant for another of the command's files.
        """
        missing_names = self.missing_from(header)
        for standard_name, user_name in self.user_names.items():
            changes_meaning = field_of(standard_name) != field_of(user_name)
            if changes_meaning and standard_name not in missing_names:
                return True
        return False

    def renaming(self, header: Iterable[str]) -> dict[str, str]:
        """Return the header's columns, each under the name that it is read by."""
        return self._cached_renaming(tuple(header))

    def fields_in(self, header: Iterable[str]) -> set[str]:
        """Return the fields that the header has a column for."""
        return fields_of(self.renaming(header))

    def apply(self, row: JsonObject) -> JsonObject:
        """Return a row with its columns renamed, and with the frame rate if it states none."""
        if self.user_names:
            row = {name: row[column] for name, column in self.renaming(row).items()}
        if self.fps and "fps" not in match_columns(tuple(row)):
            row = row | {"fps": self.fps}
        return row

    def _make_renaming(self, header: tuple[str, ...]) -> dict[str, str]:
        named_columns = {}
        for standard_name, user_name in self.user_names.items():
            column = find_column(user_name, header)
            if column:
                named_columns[_with_unit(standard_name, column)] = column

        # If the user has named a whole label, no other column is a part of the label.
        taken_fields = fields_of(named_columns)
        if "spans" in taken_fields or {"start", "duration"} <= taken_fields:
            taken_fields |= LABEL_FIELDS

        # The other columns keep their names, but one that would rival a named column is left out.
        other_columns = {}
        for column in header:
            if column not in named_columns.values() and field_of(column) not in taken_fields:
                other_columns[column] = column
        return other_columns | named_columns


def _with_unit(standard_name: str, column: str) -> str:
    """Return a standard name with the unit that the column ends in, as "Von (ms)" does."""
    field = field_of(standard_name)
    if field not in TIME_FIELDS:
        return standard_name

    # The unit may be several words, as in "Von (in ms)", so each ending is tried.
    words = _WORD_BOUNDARY.split(column[-MAX_NAME_LENGTH:].strip(" )]"))
    candidates = []
    for first_word in range(1, len(words)):
        ending = " ".join(words[first_word:])
        candidates.append(f"{standard_name} {ending}")

    # A column such as "startframe" has no second word, but may be a standard name by itself. It
    # counts only if the user gave a field's plain name, so that it never overrules a stated unit.
    if normalize_column_name(standard_name) in FIELD_SPELLINGS:
        candidates.append(column)

    for candidate in candidates:
        if field_of(candidate) == field:
            return candidate
    return standard_name
