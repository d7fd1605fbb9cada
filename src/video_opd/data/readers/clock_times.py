"""Some clock times need more than their own cell: a frame rate, or what a spreadsheet made of them.

A spreadsheet takes a typed 1:05 for an hour and five minutes. It stores that, and may save it in a
CSV file as 01:05:00. Only the user knows whether minutes and seconds were meant.
"""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow, Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import TIME_FIELDS, match_columns
from video_opd.data.readers.sheets import StoredClock
from video_opd.data.readers.timecodes import TIMECODE, timecode_seconds
from video_opd.utils.errors import UserError

_MINUTE = 60  # seconds
_HOUR = 3600
_DAY = 86_400

# A whole clock time in a text, such as 1:05 or 01:05:00.5. The groups are its parts.
_CLOCK = re.compile(r"(?<![\d:.])(\d{1,4}):(\d\d)(?::(\d\d(?:[.,]\d{1,20})?))?(?![\d:]|[.,]\d)")


@dataclass(frozen=True)
class _Clock:
    """A clock time in a row, apart from 0:00, which is the same however it is read."""

    column: str
    seconds: float  # as it is stored
    shows_seconds: bool | None = None  # as for a `StoredClock`

    @property
    def is_whole_minutes(self) -> bool:
        """Whether it could have been typed as two numbers."""
        return self.seconds % _MINUTE == 0


@dataclass(frozen=True)
class _ClockRow:
    """A row's clock times."""

    record: Record
    clocks: list[_Clock]

    @property
    def is_whole_minutes(self) -> bool:
        """Whether it has clock times, and none of them has seconds."""
        return bool(self.clocks) and _are_whole_minutes(self.clocks)

    @property
    def has_typed_seconds(self) -> bool:
        """Whether one of its times was surely typed as hours, minutes and seconds."""
        for clock in self.clocks:
            # 0:05.5 is typed as two numbers too, so it says nothing about the cell beside it.
            if clock.seconds.is_integer() and not clock.is_whole_minutes:
                return True
        return False


def _are_whole_minutes(clocks: Sequence[_Clock]) -> bool:
    return all(clock.is_whole_minutes for clock in clocks)


def with_plain_times(row: AnnotationRow, clock: str | None) -> AnnotationRow:
    """Return a row with its timecodes in seconds, and so too the times that `clock` settles."""
    # A spreadsheet saves a typed 1:05 as 01:05:00, which leaves no time in the row with seconds.
    is_resaved = clock == "mm:ss" and _are_whole_minutes(_written_clocks(row))

    for column in _time_columns(tuple(row)):
        value = row[column]

        # Nearly every cell is a plain number.
        is_plain_text = isinstance(value, str) and ":" not in value and ";" not in value
        if is_plain_text or isinstance(value, int | float):
            continue

        try:
            plain_value = _plain_time(value, row, clock, is_resaved=is_resaved)
        except cells.RecordError as error:
            plain_value = cells.Unreadable(str(error))
        row = row | {column: plain_value}
    return row


def check_written_clocks(path: Path, rows: Sequence[Record], overrides: ColumnOverrides) -> None:
    """Raise if a file's first rows have times that the user has yet to say something about."""
    _refuse_timecodes_without_rate(path, rows, overrides)
    if not overrides.clock:
        _refuse_resaved_clocks(path, rows, overrides)


def _refuse_timecodes_without_rate(
    path: Path, rows: Sequence[Record], overrides: ColumnOverrides
) -> None:
    for row in rows:
        header = tuple(row.value)
        if "fps" in match_columns(header):
            continue
        for column in _time_columns(header):
            timecode = TIMECODE.search(str(row.value[column]))
            if timecode:
                raise UserError(
                    f"In {path}, {timecode[0]} on line {row.line} ends in a count of frames. "
                    f"Give their rate, with {overrides.flag_with({'fps': 'RATE'})}"
                )


def _refuse_resaved_clocks(path: Path, rows: Sequence[Record], overrides: ColumnOverrides) -> None:
    """Raise if times such as 01:05:00 are so long and round that they were probably typed 1:05."""
    filled_rows = []
    for row in rows:
        clocks = _written_clocks(row.value)
        if clocks:
            filled_rows.append(_ClockRow(row, clocks))
    all_are_whole = len(filled_rows) > 1 and all(row.is_whole_minutes for row in filled_rows)

    # A typed 24:05 is saved as 24:05:00, even by a spreadsheet that leaves 23:10 as it is.
    limit = _HOUR if all_are_whole else _DAY
    for clock_row in filled_rows:
        for clock in clock_row.clocks:
            if clock_row.is_whole_minutes and clock.seconds >= limit:
                raise _question(path, clock_row, clock, overrides)


def resolve_stored_clocks(path: Path, records: list[Record], overrides: ColumnOverrides) -> None:
    """Turn a sheet's clock cells into times, or raise if it is unclear how some were meant."""
    if not records:
        return
    time_columns = overrides.columns_of(TIME_FIELDS, tuple(records[0].value))

    rows = []
    for record in records:
        clocks = _stored_clocks(record.value, time_columns)
        rows.append(_ClockRow(record, clocks))

    # They become text with a unit, which says the same under any header and any `clock`.
    for record in records:
        for column, value in record.value.items():
            if isinstance(value, StoredClock) and column in time_columns:
                record.value[column] = _in_seconds(cells.time(value.time))
            elif isinstance(value, StoredClock):
                record.value[column] = value.time

    for row, clock in _doubtful_clocks(rows):
        if overrides.clock is None:
            raise _question(path, row, clock, overrides)
        if overrides.clock == "mm:ss":
            row.record.value[clock.column] = _in_seconds(clock.seconds / _MINUTE)


def _doubtful_clocks(rows: list[_ClockRow]) -> Iterator[tuple[_ClockRow, _Clock]]:
    """Yield the clock cells that may have been typed as minutes and seconds."""
    clocks: list[_Clock] = []
    for row in rows:
        clocks += row.clocks

    # If some cells show no seconds, the spreadsheet shows them only where they were typed.
    has_short_formats = any(clock.shows_seconds is False for clock in clocks)
    are_plausible = _are_plausible(rows, clocks)

    for row in rows:
        has_typed_seconds = row.has_typed_seconds
        for clock in row.clocks:
            if not clock.is_whole_minutes:
                continue

            # From 24:00, a spreadsheet shows seconds whether or not they were typed.
            format_tells = has_short_formats or (clock.shows_seconds and are_plausible)
            had_seconds = has_typed_seconds or (format_tells and clock.seconds < _DAY)
            if clock.shows_seconds is False or not had_seconds:
                yield row, clock


def _are_plausible(rows: list[_ClockRow], clocks: list[_Clock]) -> bool:
    """Return whether a sheet's times are believable as they are stored.

    A format that was set beforehand shows seconds for a typed 1:05 too, which then gives itself
    away in times that are long and round.
    """
    whole_row_count = 0
    for row in rows:
        if not row.is_whole_minutes:
            continue
        whole_row_count += 1
        if any(clock.seconds >= _HOUR for clock in row.clocks):
            return False
    return whole_row_count < 2 or not _are_whole_minutes(clocks)


def _question(path: Path, row: _ClockRow, clock: _Clock, overrides: ColumnOverrides) -> UserError:
    hours, minutes = divmod(int(clock.seconds) // _MINUTE, 60)
    return UserError(
        f"In {path}, times such as {hours}:{minutes:02} in row {row.record.line} are stored as "
        "hours and minutes. If they are minutes and seconds, give "
        f"{overrides.flag_with({'clock': 'mm:ss'})} and otherwise "
        f"{overrides.flag_with({'clock': 'hh:mm'})}"
    )


def _stored_clocks(row: AnnotationRow, time_columns: Sequence[str]) -> list[_Clock]:
    clocks = []
    for column in time_columns:
        value = row[column]
        if isinstance(value, StoredClock) and cells.time(value.time):
            clocks.append(_Clock(column, cells.time(value.time), value.shows_seconds))
    return clocks


def _written_clocks(row: AnnotationRow) -> list[_Clock]:
    """Return the times that have hours, minutes and seconds, as text or as a program's objects."""
    columns = match_columns(tuple(row))

    clocks = []
    for column in _time_columns(tuple(row)):
        # A video's length is not typed along with the label, and says nothing about it.
        if "duration" in columns and column == columns["duration"].name:
            continue

        value = row[column]
        if isinstance(value, datetime.time | datetime.timedelta):
            clocks.append(_Clock(column, cells.time(value)))
        elif isinstance(value, str):
            for hours, minutes, seconds in _CLOCK.findall(value):
                if seconds:
                    total = _HOUR * int(hours) + _MINUTE * int(minutes)
                    total_seconds = total + float(seconds.replace(",", "."))
                    clocks.append(_Clock(column, total_seconds))
    return [clock for clock in clocks if clock.seconds]


def _plain_time(value: Any, row: AnnotationRow, clock: str | None, *, is_resaved: bool) -> Any:
    """Return a cell with its timecodes in seconds. `is_resaved` says that 01:05:00 means 1:05."""
    if isinstance(value, list):
        return [_plain_time(item, row, clock, is_resaved=is_resaved) for item in value]
    if isinstance(value, datetime.time | datetime.timedelta) and is_resaved:
        minutes, seconds = divmod(cells.time(value), _MINUTE)
        return value if seconds else _in_seconds(minutes)
    if not isinstance(value, str):
        return value

    def plain_clock(match: re.Match[str]) -> str:
        first, second, third = match.groups()
        if is_resaved and third and not third.strip("0.,"):
            return f"{first}:{second}"
        if not third and clock == "hh:mm":
            return f"{first}:{second}:00"
        return match[0]

    def plain_timecode(match: re.Match[str]) -> str:
        return _in_seconds(timecode_seconds(match, _rate(row)))

    value = TIMECODE.sub(plain_timecode, value)
    return _CLOCK.sub(plain_clock, value)


def _rate(row: AnnotationRow) -> float:
    column = match_columns(tuple(row)).get("fps")
    if column is None or cells.is_blank(row[column.name]):
        raise cells.RecordError("a timecode counts frames, and the row has no fps")
    return cells.time(row[column.name], mark=".,")


def _in_seconds(seconds: float) -> str:
    return f"{seconds:.6f}s"


# Every row asks, and nearly all rows of a file have the same names.
@lru_cache(maxsize=256)
def _time_columns(names: tuple[str, ...]) -> list[str]:
    time_columns = []
    for field, column in match_columns(names).items():
        if field in TIME_FIELDS:
            time_columns.append(column.name)
    return time_columns
