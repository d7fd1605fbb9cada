"""A column or a key is matched to the field that it means, however it is spelled.

A field is our name for something that a row can say, such as "video" or "start". A column is a
file's name for it, such as "File name" or "Start (ms)".
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError

# Each field's spellings, without case and punctuation. The likeliest comes first, so a table with
# video_path and video_id uses the path.
FIELD_SPELLINGS = {
    "video": (
        "videopath", "videofile", "videofilename", "video", "filepath", "filename", "file", "path",
        "videoname", "videoid", "vid", "videos", "videouid", "clipname", "clipid", "clip",
        "videotitle", "videourl",
    ),
    "query": (
        "query", "sentence", "querytext", "description", "eventdescription", "caption", "question",
        "text", "event", "action", "label",
    ),
    "start": (
        "start", "starttime", "timestart", "starttimestamp", "tstart", "starts", "begin",
        "begintime", "from", "onset", "in",
    ),
    "end": (
        "end", "endtime", "timeend", "endtimestamp", "tend", "ends", "stop", "stoptime", "finish",
        "to", "offset", "out",
    ),
    "spans": (
        "spans", "span", "windows", "window", "relevantwindows", "timestamps", "timestamp",
        "segments", "segment", "moments", "moment", "times",
    ),
    "clip_start": ("clipstart", "videostart"),
    "clip_end": ("clipend", "videoend"),
    "duration": ("duration", "videoduration", "videolength", "length"),
    "event_length": ("eventduration", "eventlength"),
    "source": ("source", "dataset", "datasetname"),
    "id": ("qid", "queryid", "id"),
    "fps": ("fps", "framerate"),
    "best_of": ("bestof",),
    "published_set": ("publishedset",),
    "labelled_by": ("labelledby", "labeledby"),
    "confidence": ("confidence",),
}  # fmt: skip


def _index_spellings() -> dict[str, str]:
    field_of_spelling: dict[str, str] = {}
    for field, spellings in FIELD_SPELLINGS.items():
        field_of_spelling |= dict.fromkeys(spellings, field)
    return field_of_spelling


_FIELD_OF_SPELLING = _index_spellings()

LABEL_FIELDS = {"start", "end", "spans", "event_length"}
TIME_FIELDS = LABEL_FIELDS | {"clip_start", "clip_end", "duration"}

# Where a row stands says something too, and `--columns` can name that as if it were a column.
FILE_COLUMN = "@file"  # the file's name, without its ending
SHEET_COLUMN = "@sheet"
KEY_COLUMN = "@key"  # in JSON such as {key: [rows]}
PARENT_COLUMN = "@parent"  # the id of the object around a nested row
IMPLIED_COLUMNS = {FILE_COLUMN, SHEET_COLUMN, KEY_COLUMN, PARENT_COLUMN}

# What may follow a time column's name, and the seconds in one such unit.
_UNIT_SUFFIXES = {
    # "start (s)" or "start in seconds"; or a clock's format, such as "start (HH:MM:SS.mmm)".
    "(?:in)?(?:seconds?|secs?|s)|h{0,2}mm?ss(?:ms|msec|f{1,3}|m{1,3}|s{1,3})?|minsec": 1.0,
    # Seconds with their decimals, as in "Begin Time - ss.msec"; or an editor's "Start TC".
    "(?:ss|secs?|seconds)(?:milliseconds|millis|msecs?|ms|f{1,3}|m{3})|timecode|tc": 1.0,
    "(?:in)?(?:milliseconds?|millis|millisecs?|msecs?|ms)": 0.001,
    # "Tons" is not "to" in nanoseconds.
    "(?:in)?(?:microseconds|micros|usecs?|(?<=...)[uµμ]s)": 1e-6,
    "(?:in)?(?:nanoseconds|nanos|nsecs?|(?<=...)ns)": 1e-9,
    "(?:in)?(?:minutes?|mins?)": 60.0,
    "(?:in)?(?:hours|hrs)": 3600.0,
    # The length of a frame depends on each row's frame rate.
    "(?:in)?frames?(?:number|num|no|index|idx|id)?": None,
}

# How a message writes each unit other than seconds.
UNIT_NAMES = {0.001: "ms", 1e-6: "us", 1e-9: "ns", 60.0: "min", 3600.0: "hours", None: "frame"}

# "mm.ss" in a name says that a point stands between minutes and seconds.
_DOTTED_CLOCK = re.compile(r"\bmm?\.ss\b")

MAX_NAME_LENGTH = 80  # the characters of a column's name that count
_MAX_LISTED_NAMES = 60  # in a message
_MAX_LISTED_LENGTH = 60  # characters of each


@dataclass(frozen=True)
class MatchedColumn:
    """A file's column, with the field that its name stands for."""

    name: str
    field: str
    spelling: str  # which of the field's spellings its name has
    unit: float | None  # in seconds; None for frames

    @property
    def states_unit(self) -> bool:
        """Whether its name has a unit. Without one, it is taken to count seconds."""
        # "Start (s)" and "End (s)" are spelled as the plurals are.
        is_plural = self.spelling in ("starts", "ends")
        return is_plural or normalize_column_name(self.name) != self.spelling

    @property
    def priority(self) -> tuple[bool, int]:
        """A sort key, lowest for the best column. Frames come last, since they need a rate."""
        rank = FIELD_SPELLINGS[self.field].index(self.spelling)
        return self.unit is None, rank


# Every row asks, and nearly all rows of a file have the same names.
@lru_cache(maxsize=256)
def match_columns(names: tuple[str, ...]) -> dict[str, MatchedColumn]:
    """Return the best column for each field that has one, or raise if two are equally good."""
    best_columns: dict[str, MatchedColumn] = {}
    for name in names:
        if _DOTTED_CLOCK.search(name[:MAX_NAME_LENGTH].lower()):
            raise UserError(
                f"Under {name!r}, 1.05 could be seconds or 1:05. "
                "Write the times as mm:ss, and rename it."
            )

        column = _match_column(name)
        if column is None:
            continue

        if "%" in name and column.field in LABEL_FIELDS:
            raise UserError(f"{name!r} holds percentages. Write seconds, and rename it.")

        rival = best_columns.get(column.field)
        if rival and _may_be_minutes_and_seconds(rival, column):
            raise UserError(
                f"{rival.name!r} and {name!r} may be two parts of one time. Rename one, or give "
                f"--columns '{column.field}=NAME', or for both '{column.field}={{MIN}}:{{SEC}}'."
            )

        if rival is None or column.priority < rival.priority:
            best_columns[column.field] = column
        elif column.spelling == rival.spelling and column.unit == rival.unit:
            raise UserError(
                f"Both {rival.name!r} and {name!r} could be the {column.field}. "
                f"Rename one, or give --columns {column.field}=NAME."
            )
    return best_columns


def _may_be_minutes_and_seconds(first: MatchedColumn, second: MatchedColumn) -> bool:
    """Return whether two columns of one field are like "Start (min)" and "Start (s)"."""
    units = {first.unit, second.unit}
    return units == {1.0, 60.0} and second.field in ("start", "end")


def header_of(rows: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Return the names that any of the rows has, in the order of their first appearance."""
    return tuple(dict.fromkeys(chain.from_iterable(rows)))


def field_of(name: str) -> str | None:
    """Return the field that a column's name stands for, if it stands for one."""
    column = _match_column(name)
    return column.field if column else None


def fields_of(names: Iterable[str]) -> set[str]:
    """Return the fields that the names stand for. Two names may stand for the same one."""
    fields = set()
    for name in names:
        column = _match_column(name)
        if column:
            fields.add(column.field)
    return fields


def find_column(name: str, header: Collection[str]) -> str | None:
    """Return the column of this name, or else one that differs only in case and punctuation."""
    if name in header:
        return name
    if name in IMPLIED_COLUMNS:
        return None

    spelling = normalize_column_name(name)
    for column in header:
        if normalize_column_name(column) == spelling and column not in IMPLIED_COLUMNS:
            return column
    return None


def list_names(names: Iterable[str]) -> str:
    """Return the names as a message lists them: in quotes, and not too many or too long."""
    filled_names = [name for name in names if name and name not in IMPLIED_COLUMNS]
    if not filled_names:
        return "none"

    shown_names = []
    for name in filled_names[:_MAX_LISTED_NAMES]:
        shown_names.append(repr(name[:_MAX_LISTED_LENGTH]))
    listing = ", ".join(shown_names)

    num_hidden = len(filled_names) - len(shown_names)
    if num_hidden:
        listing += f" and {num_hidden} more"
    return listing


@lru_cache(maxsize=1024)
def _match_column(name: str) -> MatchedColumn | None:
    if name in IMPLIED_COLUMNS:
        return None

    spelling = normalize_column_name(name)
    if spelling in _FIELD_OF_SPELLING:
        return MatchedColumn(name, _FIELD_OF_SPELLING[spelling], spelling, unit=1.0)

    # Failing that, it may be a time's name and then a unit. The longest name is tried first.
    for unit_pattern, unit in _UNIT_SUFFIXES.items():
        for stem_length in range(len(spelling) - 1, 1, -1):
            stem = spelling[:stem_length]
            is_time = _FIELD_OF_SPELLING.get(stem) in TIME_FIELDS
            if is_time and re.compile(unit_pattern).fullmatch(spelling, stem_length):
                return MatchedColumn(name, _FIELD_OF_SPELLING[stem], stem, unit)
    return None
