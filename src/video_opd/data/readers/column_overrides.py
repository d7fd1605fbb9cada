"""With `--columns`, users say which of their columns is which, and what a file leaves unsaid."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, cast

from video_opd.config.data import ColumnOptions
from video_opd.data.readers.column_sources import ColumnSource, column_in, parse_source, position_of
from video_opd.data.readers.columns import (
    FIELD_SPELLINGS,
    LABEL_FIELDS,
    MAX_NAME_LENGTH,
    TIME_FIELDS,
    field_of,
    fields_of,
    match_columns,
)
from video_opd.data.readers.row_filter import FILTER_PREFIX, HeldOut, RowFilter
from video_opd.data.samples import normalize_column_name
from video_opd.data.stamps import STAMP_COLUMN
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

# The value of --columns: "video=Film,query=Action", or {"video": "Film", "query": "Action"}.
ColumnNames = str | Mapping[str, Any] | None

# For each name that a row is read by: one of its columns, or else how the value is put together.
Renaming = dict[str, str | ColumnSource]

# A frame rate, such as 25, 29.97 or 30000/1001.
_FRAME_RATE = re.compile(r"\d{1,6}(\.\d{1,9}|/[1-9]\d{0,5})?")

# The gap between two words of a name: punctuation, or the step to a capital in "startFrame".
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


class ColumnOverrides:
    """What `--columns` says.

    Attributes:
        given: The flag's pairs, as the user wrote them.
        sources: The source of each standard name, as in "start_ms=Von". A standard name is any
            spelling that we know of a field, with or without a unit.
        clock: What a spreadsheet's 1:05 means: "mm:ss" or "hh:mm".
        encoding: The encoding of the text files that are not Unicode.
        fps: The frame rate of the rows that state none.
        rows_path: The keys that lead from the top of a JSON file to its rows.
        unlabelled: Whether the file has no labels, though some of its columns look like them.
        row_filter: Which rows are read.
    """

    def __init__(self, columns: ColumnNames = None, held_out: HeldOut | None = None) -> None:
        # The option's validator parses the text form, which its annotation does not admit.
        options = ColumnOptions(columns=cast(Any, columns or {}))
        self.given = dict(options.columns)
        self.row_filter = RowFilter(self.given, held_out)

        pairs = dict(self.given)
        self.clock = pairs.pop("clock", None)
        self.encoding = pairs.pop("encoding", None)
        self.unlabelled = pairs.pop("unlabelled", "no").lower() in ("yes", "true")
        self.rows_path: list[str] = []
        if "rows" in pairs:
            self.rows_path = pairs.pop("rows").split(".")

        # fps=25 is a rate, and fps=Bildrate names a column.
        self.fps: float | None = None
        if _FRAME_RATE.fullmatch(pairs.get("fps", "")):
            self.fps = float(Fraction(pairs.pop("fps")))

        self.sources: dict[str, ColumnSource] = {}
        for name, text in pairs.items():
            if not name.startswith(FILTER_PREFIX):
                self.sources[name] = parse_source(text)
        self._validate()

        # Every row asks, and nearly all rows of a file have the same header.
        self._cached_renaming = lru_cache(maxsize=256)(self._make_renaming)

    def _validate(self) -> None:
        for name in self.sources:
            if not field_of(name):
                row_filter = flag_text({FILTER_PREFIX + name: self.given[name]})
                raise UserError(
                    f"--columns knows no {name!r}. It names {', '.join(FIELD_SPELLINGS)}, clock, "
                    f"encoding, rows and unlabelled. To read only some rows, write {row_filter}"
                )

        if self.clock not in (None, "mm:ss", "hh:mm"):
            raise UserError("In --columns, clock is mm:ss or hh:mm.")

    @property
    def named_columns(self) -> list[str]:
        """Every column that the flag mentions, as the user wrote it."""
        names = [condition.column for condition in self.row_filter.conditions]
        for source in self.sources.values():
            names += source.columns
        return names

    @property
    def positions(self) -> set[int]:
        """The indices of the columns that the flag gives by position."""
        indices = set()
        for name in self.named_columns:
            index = position_of(name)
            if index is not None:
                indices.add(index)
        return indices

    def source_of(self, field: str) -> ColumnSource | None:
        """Return where the user says that a field comes from, if they say so."""
        for standard_name, source in self.sources.items():
            if field_of(standard_name) == field:
                return source
        return None

    def flag_with(self, pairs: Mapping[str, str]) -> str:
        """Return the flag that the user gave, with further pairs, as it is typed in a shell."""
        return flag_text(self.given | dict(pairs))

    def missing_from(self, header: Sequence[str]) -> list[str]:
        """Return the standard names whose columns the header does not have."""
        missing_names = []
        for standard_name, source in self.sources.items():
            if source.missing_from(header):
                missing_names.append(standard_name)
        return missing_names

    def applies_to(self, header: Sequence[str]) -> bool:
        """Return whether the overrides give a new meaning to one of the header's columns.

        If they do not, they may be meant for another of the command's files.
        """
        for standard_name, source in self.sources.items():
            has_a_column = len(source.missing_from(header)) < len(source.columns)
            is_plain_name = source.template is None
            keeps_meaning = is_plain_name and field_of(source.text) == field_of(standard_name)
            if has_a_column and not (source.is_constant or keeps_meaning):
                return True
        return False

    def renaming(self, header: Iterable[str]) -> Renaming:
        """Return the header's columns, each under the name that it is read by."""
        return self._cached_renaming(tuple(header))

    def fields_in(self, header: Iterable[str]) -> set[str]:
        """Return the fields that a row under this header has."""
        return fields_of(self.renaming(header))

    def columns_of(self, fields: set[str], header: Sequence[str]) -> list[str]:
        """Return the header's columns whose cells go into any of these fields."""
        columns = []
        for name, source in self.renaming(header).items():
            if field_of(name) not in fields:
                continue

            source_names = (source,) if isinstance(source, str) else source.columns
            for source_name in source_names:
                column = column_in(source_name, header)
                if column is not None and column not in columns:
                    columns.append(column)
        return columns

    def apply(self, row: JsonObject) -> JsonObject:
        """Return a row with its columns renamed, and with the frame rate if it states none."""
        if self.sources:
            renamed_row = {}
            for name, source in self.renaming(row).items():
                if isinstance(source, str):
                    renamed_row[name] = row[source]
                else:
                    renamed_row[name] = source.value_in(row)
            row = renamed_row

        if self.fps and "fps" not in match_columns(tuple(row)):
            row = row | {"fps": self.fps}
        return row

    def _make_renaming(self, header: tuple[str, ...]) -> Renaming:
        named_columns: Renaming = {}
        for standard_name, source in self.sources.items():
            # One video for all rows must not replace the videos of the command's other files.
            has_own_column = field_of(standard_name) in fields_of(header)
            is_for_other_file = (
                source.is_constant and has_own_column and not self.applies_to(header)
            )
            if is_for_other_file or source.missing_from(header):
                continue
            if _is_our_time_column(source.text, header):
                continue

            if source.template is not None or source.is_constant:
                named_columns[standard_name] = source
                continue

            # "time.begin" is a value inside the column "time".
            column = column_in(source.text, header) or ""
            if column and source.text.startswith(f"{column}."):
                named_columns[_with_unit(standard_name, source.text)] = source
            else:
                named_columns[_with_unit(standard_name, column)] = column

        # If the user has named a whole label, no other column is a part of the label.
        taken_fields = fields_of(named_columns)
        if "spans" in taken_fields or {"start", "duration"} <= taken_fields:
            taken_fields |= LABEL_FIELDS

        # The other columns keep their names, but one that would rival a named column is left out.
        other_columns: Renaming = {}
        for column in header:
            if column not in named_columns.values() and field_of(column) not in taken_fields:
                other_columns[column] = column
        return other_columns | named_columns


def flag_text(pairs: Mapping[str, str]) -> str:
    """Return `--columns` with these pairs, as it is typed in a shell."""
    value = ",".join(f"{name}={text}" for name, text in pairs.items())
    return f"--columns {shlex.quote(value)}"


def _is_our_time_column(name: str, header: tuple[str, ...]) -> bool:
    """Return whether we wrote a column of times, which is in seconds whatever the user's were."""
    is_written_by_us = "format_version" in header or STAMP_COLUMN in header
    return is_written_by_us and field_of(name) in TIME_FIELDS


def _with_unit(standard_name: str, column: str) -> str:
    """Return a standard name with the unit that the column ends in, as "Von (ms)" does."""
    field = field_of(standard_name)
    if field not in TIME_FIELDS:
        return standard_name

    # The unit may be several words, as in "Von (in ms)", so each ending is tried.
    name_end = column[-MAX_NAME_LENGTH:].strip(" )]")
    words = _WORD_BOUNDARY.split(name_end)
    candidates = []
    for first_word in range(1, len(words)):
        ending = " ".join(words[first_word:])
        candidates.append(f"{standard_name} {ending}")

    # A column such as "startframe" has no second word, but may be a standard name by itself. A
    # column such as "frame_start" has its unit first. Both count only if the user gave a field's
    # plain name, so that they never overrule a stated unit.
    if normalize_column_name(standard_name) not in FIELD_SPELLINGS:
        return standard_name
    candidates.append(column)
    if len(words) > 1:
        candidates.append(f"{standard_name} {words[0]}")

    for candidate in candidates:
        if field_of(candidate) == field:
            return candidate
    return standard_name
