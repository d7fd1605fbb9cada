"""These functions read one value of a record. What they cannot read raises `RecordError`."""

import datetime
import json
import math
import re
import reprlib
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from video_opd.grounding.spans import Span
from video_opd.grounding.times import TIME, seconds
from video_opd.utils.errors import UserError

# What people write for "does not occur". In a label's cell, it overrules the meaning "blank".
_ABSENT_WORDS = {"[]", "[ ]", "none", "n/a", "absent", "never", "does not occur"}

# What people and programs write for a missing value. \N is a database's.
_BLANK_WORDS = {"", "na", "n/a", "nan", "null", "none", "-", "–", "—", "\\n", "[]"}

# What a spreadsheet shows in place of a formula's result, or of a value that does not fit.
_SPREADSHEET_ERROR = re.compile(
    r"#(?:REF!|VALUE!|DIV/0!|NAME\?|NULL!|NUM!|N/A|SPILL!|CALC!|ERROR!|#{3,99})|Err:\d{3}"
    # The first two again, as Excel saves them to a CSV file in other languages.
    r"|#¡?(?:BEZUG|REF|RIF|VERW|ССЫЛКА|WERT|VALEUR|VALOR|VALORE|WAARDE|ЗНАЧ)!"
)

# No time is this large. The bound also keeps out infinity, NaN, and integers too long for a float.
_MAX_NUMBER = 1e12

# Only this many characters of a cell are examined, so that a huge cell costs no time.
_MAX_TIME_LENGTH = 200
_MAX_MARK_SEARCH_LENGTH = 64

# A time as an answer would have it, such as "1:05.5" or "1 min 5 s".
_WRITTEN_TIME = re.compile(TIME)

# Minutes or seconds that no clock shows, as in "1:75".
_OVERFULL_CLOCK = re.compile(r":[6-9]\d(?!\d)")

# A number that can mean only one thing. With three decimals, its point might separate thousands.
_PLAIN_NUMBER = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,2})?")

# A number that may be in groups of thousands, such as 1,250 or 1.200.000 or 1 250,25.
_GROUPED_NUMBER = re.compile(
    r"[1-9]\d{0,2}"
    r"(?:([ ,.'’])\d{3})"  # group 1 is the separator
    r"(?:\1\d{3}){0,3}"
    r"(?:(?!\1)[.,]\d{1,20})?"  # decimals follow another mark than the separator
)

# A point or a comma that cannot separate thousands.
_SURE_DECIMAL_MARK = re.compile(
    r"\d([.,])(?:\d{1,2}|\d{4,20})(?![\d.,])"  # other than three digits follow it: 1,5
    r"|(?:^0|\d{4}|:\d\d)([.,])\d{3}"  # or it follows no leading group: 0,250, 1200,500, 1:05,500
)

# What stands between a start and an end: "1-2", "1 --> 2", "1~2" or "1 to 2".
_RANGE_SEPARATOR = re.compile(r"-+>?|[–—~]| to ")

# What stands between two spans: "1-2; 5-9", "1-2 | 5-9" or "1-2 and 5-9".
_SPAN_SEPARATOR = re.compile(r"[;|\n]| and ")

# The innermost brackets, and what separates two times in them. pandas writes an array as [1. 2.].
_BRACKETED = re.compile(r"[\[(]([^\[\]()]*)[\])]")
_SEPARATOR_IN_BRACKETS = re.compile(r"\s*[,;–-]\s*|\s+")


class RecordError(ValueError):
    """One record is faulty. The rest of the file is read, and the sample keeps the message."""


class IncompleteRecordError(UserError):
    """No record of the file can be read until the user gives what the message asks for."""


@dataclass(frozen=True)
class Unreadable:
    """It stands in for a cell that has a fault, so that the fault costs only that cell's sample."""

    reason: str


def is_spreadsheet_error(value: Any) -> bool:
    """Return whether a value is an error such as #REF!."""
    return isinstance(value, str) and bool(_SPREADSHEET_ERROR.fullmatch(value))


def _refuse_fault(value: Any) -> None:
    if isinstance(value, Unreadable):
        raise RecordError(value.reason)
    if is_spreadsheet_error(value):
        raise RecordError(f"a cell holds the spreadsheet's error {value}")


def is_blank(value: Any) -> bool:
    """Return whether a value is missing, or stands for a missing one."""
    if isinstance(value, str):
        return value.strip().lower() in _BLANK_WORDS
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == []


def says_none(value: Any) -> bool:
    """Return whether a value says "does not occur", which a program's missing value does not."""
    if isinstance(value, str):
        return value.strip().rstrip(".").lower() in _ABSENT_WORDS
    return value == []


def text(value: Any) -> str:
    """Return a value as text with single spaces, as the benchmarks' own loaders give queries."""
    return " ".join(name(value).split())


def name(value: Any) -> str:
    """Return a value as a name or an id, with the spaces inside it as they are."""
    # Nearly every cell takes this way.
    if isinstance(value, str) and value.isascii() and not value.startswith(("#", "Err:")):
        return value.strip()
    _refuse_fault(value)

    if isinstance(value, list) and len(value) == 1:
        value = value[0]

    # pandas writes NaN, which does not equal itself, for nothing, and the id 7 as 7.0.
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)

    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RecordError(f"expected text, not {reprlib.repr(value)}")

    # Half of a surrogate pair, which JSON can spell, cannot be written or tokenized.
    return str(value).strip().encode(errors="replace").decode()


def decimal_mark(value: Any) -> str | None:
    """Return the decimal mark that a time surely has: 1,5 has one, and 1,500 may not."""
    if not isinstance(value, str):
        return None

    # In 1.200.000, the points separate thousands, which leaves the comma.
    if _GROUPED_NUMBER.fullmatch(value) and value.count(".") > 1:
        return ","

    match = _SURE_DECIMAL_MARK.search(value[:_MAX_MARK_SEARCH_LENGTH])
    if not match:
        return None
    return match[1] or match[2]


def time(value: Any, unit: float = 1.0, mark: str | None = None) -> float:
    """Return a time in seconds.

    A bare number counts units of `unit` seconds. `mark` holds the file's decimal marks, if known.
    """
    # Nearly every cell of a CSV file takes this way.
    if isinstance(value, str) and _PLAIN_NUMBER.fullmatch(value):
        value = float(value)

    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if is_number and -_MAX_NUMBER < value < _MAX_NUMBER:
        if unit == 1:
            return float(value)
        # Rounding to nanoseconds removes the error of multiplying by a unit such as 0.001.
        return round(float(value) * unit, 9)

    if isinstance(value, datetime.timedelta):
        return value.total_seconds()

    _refuse_fault(value)
    if isinstance(value, str | datetime.time):
        return _parse_time(str(value), unit, mark)
    raise RecordError(f"{reprlib.repr(value)} is not a time")


def time_if_any(value: Any) -> float | None:
    """Return a time in seconds, with either mark as a decimal one, or None if it is no time."""
    try:
        return time(value, mark=".,")
    except RecordError:
        return None


def _parse_time(cell: str, unit: float, mark: str | None) -> float:
    """Return the seconds of a time as a person or a spreadsheet wrote it."""
    # NFKC turns wide digits and non-breaking spaces into plain ones.
    written = unicodedata.normalize("NFKC", cell[:_MAX_TIME_LENGTH])
    written = written.lower().replace("−", "-")
    written = " ".join(written.split())

    # An apostrophe in front is how a spreadsheet is told to keep a cell as text.
    written = written.removeprefix("'").removeprefix("+")

    written = _without_thousands_separators(written, cell, unit, mark)
    written = written.replace(",", ".")

    try:
        return time(float(written), unit)
    except ValueError:
        if _WRITTEN_TIME.fullmatch(written) and not _OVERFULL_CLOCK.search(written):
            return seconds(written, unit)
    raise RecordError(
        f"{reprlib.repr(cell)} is not a time; write seconds, or a clock time such as 1:05.5"
    )


def _without_thousands_separators(written: str, cell: str, unit: float, mark: str | None) -> str:
    """Return 1,250 as 1250, unless its separator is a decimal mark. Raise if it may be either."""
    grouped = _GROUPED_NUMBER.fullmatch(written)
    if not grouped:
        return written

    separator = grouped[1]
    ungrouped = written.replace(separator, "")

    # Milliseconds and frames come whole, unless the file's other times show that they do not.
    is_unsettled_point = separator == "." and mark is None
    is_whole = unit < 1 and mark != separator and not is_unsettled_point

    # No number has two decimal marks.
    has_several_marks = written.count(".") + written.count(",") > 1
    may_be_decimal_mark = separator in (mark or ".,")
    if is_whole or has_several_marks or not may_be_decimal_mark:
        return ungrouped

    # Where nothing settles it, a point in seconds is a decimal mark. The rest is anyone's guess.
    if mark is None and (separator == "," or unit < 1):
        as_decimal = written.replace(",", ".")
        noun = " seconds" if unit == 1 else ""
        raise RecordError(
            f"{cell!r} could be {as_decimal} or {ungrouped}{noun}; write it as one of those"
        )
    return written


def windows(value: Any, unit: float = 1.0, mark: str | None = None) -> tuple[Span, ...]:
    """Return the spans of a cell, in seconds.

    It may be [1, 2], [[1, 2], [5, 9]], {"start": 1, "end": 2}, any of those as text, or "1-2; 5-9".
    """
    _refuse_fault(value)
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = _split_spans(value)

    if _is_single_span(value):
        value = [value]
    if not isinstance(value, list):
        raise RecordError(f"{reprlib.repr(value)} is not a start and a later end")

    # A fault in the shape is reported before one in a time.
    pairs = []
    for pair in value:
        if isinstance(pair, dict):
            pair = [pair.get("start"), pair.get("end")]
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"{reprlib.repr(value)} is not a list of starts and ends")
        pairs.append(pair)

    spans = []
    for start, end in pairs:
        start_seconds = time(start, unit, mark)
        end_seconds = time(end, unit, mark)
        spans.append(Span(start_seconds, end_seconds))
    return tuple(spans)


def _is_single_span(value: Any) -> bool:
    """Return whether a value is like [1, 2] or {"start": 1, "end": 2}, and not a list of such."""
    if isinstance(value, list) and value:
        return not isinstance(value[0], list | dict)
    return isinstance(value, dict)


def _split_spans(cell: str) -> list[list[str]]:
    """Return the times of each span in a text that is not JSON.

    Every part must be a span. Unlike an answer, a label is never searched for what looks like one.
    """
    pairs = []
    for bracketed in _BRACKETED.findall(cell):
        pairs.append(_SEPARATOR_IN_BRACKETS.split(bracketed.strip(), maxsplit=2))
    if pairs:
        return pairs

    # A comma separates spans in "1-2,5-9". In "1,5-2,5" it is a decimal mark.
    parts: list[str] = []
    for part in _SPAN_SEPARATOR.split(cell):
        if len(_RANGE_SEPARATOR.findall(part)) > 1:
            parts += part.split(",")
        else:
            parts.append(part)

    pairs = []
    for part in parts:
        if _RANGE_SEPARATOR.search(part):
            pairs.append(_RANGE_SEPARATOR.split(part))
        elif part.strip():
            # As in "1, 2" or "1 2".
            pairs.append(re.split("[, ]+", part.strip()))
    return pairs
