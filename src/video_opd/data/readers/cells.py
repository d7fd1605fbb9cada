"""Reading one value of a record. What cannot be read raises `Unreadable`, which names it."""

import datetime
import json
import math
import re
import reprlib
import unicodedata
from decimal import Decimal
from typing import Any

from video_opd.grounding.spans import Span
from video_opd.grounding.times import TIME, seconds
from video_opd.utils.errors import UserError

_NEVER = {
    "[]",
    "[ ]",
    "none",
    "n/a",
    "absent",
    "never",
    "does not occur",
}  # as a label; elsewhere, they are blank
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "\\n", "[]"}
_TIME = re.compile(TIME)
_TO = re.compile(r"-+>?|[–—~]| to ")
_PLAIN = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([ ,.'’])\d{3})(?:\1\d{3}){0,3}(?:(?!\1)[.,]\d{1,20})?")
_MARK = re.compile(r"\d([.,])(?:\d{1,2}|\d{4,20})(?![\d.,])|(?:^0|\d{4}|:\d\d)([.,])\d{3}")


class Unreadable(ValueError):
    """One record is faulty. The file goes on, and the sample keeps the message."""


class Incomplete(UserError):
    """No record of the file can be read, until the user gives what the message asks for."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _BLANKS
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def says_none(value: Any) -> bool:
    """What people write for "does not occur", and not what programs write for a missing value."""
    return value.strip().rstrip(".").lower() in _NEVER if isinstance(value, str) else value == []


def text(value: Any) -> str:
    """With single spaces, as the benchmarks' own loaders give queries."""
    return " ".join(name(value).split())


def name(value: Any) -> str:
    if isinstance(value, str) and value.isascii():
        return value.strip()
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value != value:  # pandas writes NaN for nothing
        return ""
    if isinstance(value, float) and value.is_integer():  # and an id as a float
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Unreadable(f"expected text, not {reprlib.repr(value)}")
    # Half of a surrogate pair, which JSON can spell, cannot be written or tokenized.
    return str(value).strip().encode(errors="replace").decode()


def decimal_mark(value: Any) -> str | None:
    """The decimal mark that a time surely has: 1,5 has one, and 1,500 may not."""
    match = _MARK.search(value[:64]) if isinstance(value, str) else None
    return (match[1] or match[2]) if match else None


def time(value: Any, unit: float = 1.0, mark: str | None = None) -> float:
    """In seconds. `mark` holds the file's decimal marks, where they are known."""
    if isinstance(value, str) and _PLAIN.fullmatch(value):  # nearly every cell of a CSV file
        value = float(value)
    if (
        isinstance(value, int | float | Decimal)
        and not isinstance(value, bool)
        and -1e12 < value < 1e12
    ):
        return float(value) if unit == 1 else round(float(value) * unit, 9)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, str | datetime.time):
        return _written_time(str(value), unit, mark)
    raise Unreadable(f"{reprlib.repr(value)} is not a time")


def windows(value: Any, unit: float = 1.0, mark: str | None = None) -> tuple[Span, ...]:
    """[1, 2], [[1, 2], [5, 9]], {"start": 1, "end": 2}, or any of them as text, or "1-2; 5-9"."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = _written_windows(value)
    if isinstance(value, dict) or (
        isinstance(value, list) and value and not isinstance(value[0], list | dict)
    ):
        value = [value]
    if not isinstance(value, list):
        raise Unreadable(f"{reprlib.repr(value)} is not a start and a later end")
    pairs = [
        [pair.get("start"), pair.get("end")] if isinstance(pair, dict) else pair for pair in value
    ]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unreadable(f"{reprlib.repr(value)} is not a list of starts and ends")
    return tuple(Span(time(start, unit, mark), time(end, unit, mark)) for start, end in pairs)


def _written_windows(value: str) -> list[list[str]]:
    """Every part must be a window. Unlike an answer, a label is never searched for what looks like one."""
    if bracketed := re.findall(
        r"[\[(]([^\[\]()]*)[\])]", value
    ):  # "[1. 2.]" is how pandas writes an array
        return [re.split(r"\s*[,;–-]\s*|\s+", part.strip(), maxsplit=2) for part in bracketed]
    parts = re.split(r"[;|\n]| and ", value)
    parts = [
        piece
        for part in parts
        for piece in (part.split(",") if len(_TO.findall(part)) > 1 else [part])
    ]
    return [
        (_TO.split(part) if _TO.search(part) else re.split("[, ]+", part.strip()))
        for part in parts
        if part.strip()
    ]


def _written_time(value: str, unit: float, mark: str | None) -> float:
    written = " ".join(unicodedata.normalize("NFKC", value[:200]).lower().replace("−", "-").split())
    written = written.removeprefix("'").removeprefix("+")
    if grouped := _GROUPED.fullmatch(written):
        whole = written.replace(grouped[1], "")
        if unit < 1 or grouped[1] not in (mark or ".,") or len(re.findall("[.,]", written)) > 1:
            written = whole  # milliseconds and frames come whole
        elif grouped[1] == "," and mark is None:
            small = written.replace(",", ".")
            raise Unreadable(
                f"{value!r} could be {small} or {whole} seconds; write it as one of those"
            )
    written = written.replace(",", ".")
    try:
        return time(float(written), unit)
    except ValueError:
        if _TIME.fullmatch(written):
            return seconds(written, unit)
    raise Unreadable(
        f"{reprlib.repr(value)} is not a time; write seconds, or a clock time such as 1:05.5"
    )
