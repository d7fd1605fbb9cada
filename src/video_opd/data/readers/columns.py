"""What a column or a key means, however it is spelled."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, cast

from video_opd.config.data import ColumnOptions
from video_opd.data.samples import normalize_column_name
from video_opd.utils.errors import UserError

# For each field, its names with the likeliest first: a table with video_path and video_id uses the path.
_NAMES = {
    "video": "videopath videofile videofilename video filepath filename file path videoname videoid vid videos "
    "videouid clipname clipid clip videotitle videourl",
    "query": "query sentence querytext description eventdescription caption question text event action label",
    "start": "start starttime timestart starttimestamp tstart starts begin begintime from onset in",
    "end": "end endtime timeend endtimestamp tend ends stop stoptime finish to offset out",
    "spans": "spans span windows window relevantwindows timestamps timestamp segments segment moments moment times",
    "clip_start": "clipstart videostart",
    "clip_end": "clipend videoend",
    "duration": "duration videoduration videolength length",
    "event_length": "eventduration eventlength",
    "source": "source dataset datasetname",
    "id": "qid queryid id",
    "fps": "fps framerate",
    "best_of": "bestof",
    "published_set": "publishedset",
    "labelled_by": "labelledby labeledby",
    "confidence": "confidence",
}
_FIELDS = {
    name: (field, rank)
    for field, names in _NAMES.items()
    for rank, name in enumerate(names.split())
}
_TIMES = {"start", "end", "spans", "clip_start", "clip_end", "duration", "event_length"}
LABEL = {"start", "end", "spans", "event_length"}
_SHOWN = 60  # columns in a message, and characters of each
_UNITS = {
    "(?:in)?(?:seconds?|secs?|s)|h{0,2}mm?ss(?:ms|f{1,3}|m{1,3}|s{1,3})?|minsec": 1.0,
    "(?:in)?(?:milliseconds|millis|msec|ms)": 0.001,
    "(?:in)?(?:minutes|mins?)": 60.0,
    "(?:in)?frames?": None,
}


class Column(NamedTuple):
    name: str
    unit: float | None = 1.0  # in seconds; None for frames


@lru_cache(maxsize=256)
def recognise(names: tuple[str, ...]) -> dict[str, Column]:
    """The column for each field that has one."""
    best: dict[str, tuple[tuple[bool, int], Column]] = {}
    for name in names:
        if re.search(r"\bmm?\.ss\b", name[:80].lower()):
            raise UserError(
                f"Under {name!r}, 1.05 could be seconds or 1:05. Write the times as mm:ss, and rename it."
            )
        for field, rank, unit in _meanings(name):
            order = (unit is None, rank)
            if field in best and best[field][0] == order and best[field][1].unit == unit:
                remedy = f"Rename one, or give --columns {field}=NAME."
                raise UserError(
                    f"Both {best[field][1].name!r} and {name!r} could be the {field}. {remedy}"
                )
            if field not in best or order < best[field][0]:
                best[field] = order, Column(name, unit)
    return {field: column for field, (_, column) in best.items()}


def fields_of(names: Iterable[str]) -> set[str]:
    """Whether or not two of them name the same."""
    return {field for name in names for field, _, _ in _meanings(name)}


def listed(names: Iterable[str]) -> str:
    filled = [name for name in names if name]
    shown = ", ".join(repr(name[:_SHOWN]) for name in filled[:_SHOWN]) or "none"
    return shown + f" and {len(filled) - _SHOWN} more" * (len(filled) > _SHOWN)


class Columns:
    """What `--columns` says: the user's names for our fields, and what a file may leave unsaid."""

    def __init__(self, given: str | Mapping[str, Any] | None = None) -> None:
        self.names = dict(ColumnOptions(columns=cast(Any, given or {})).columns)
        self.clock = self.names.pop("clock", None)
        is_rate = re.fullmatch(r"\d{1,6}(\.\d{1,9}|/[1-9]\d{0,5})?", self.names.get("fps", ""))
        self.fps = float(Fraction(self.names.pop("fps"))) if is_rate else None
        if unknown := [ours for ours in self.names if not recognise((ours,))]:
            raise UserError(
                f"--columns knows no {unknown[0]!r}. It names {', '.join(_NAMES)} and clock."
            )
        if self.clock not in (None, "mm:ss", "hh:mm"):
            raise UserError("In --columns, clock is mm:ss or hh:mm.")
        self.renamed = lru_cache(256)(self._renamed)

    def lacks(self, header: Sequence[str]) -> list[str]:
        """Ours, of those that the header does not have."""
        there = set(map(normalize_column_name, header))
        return [
            ours
            for ours, theirs in self.names.items()
            if normalize_column_name(theirs) not in there
        ]

    def applies_to(self, header: Sequence[str]) -> bool:
        """It may be meant for another of a command's files."""
        lacking = self.lacks(header)
        return any(
            ours not in lacking and fields_of([ours]) != fields_of([its])
            for ours, its in self.names.items()
        )

    def applied(self, row: dict[str, Any]) -> dict[str, Any]:
        row = (
            {ours: row[theirs] for ours, theirs in self.renamed(tuple(row)).items()}
            if self.names
            else row
        )
        return row | {"fps": self.fps} if self.fps and "fps" not in recognise(tuple(row)) else row

    def _renamed(self, header: tuple[str, ...]) -> dict[str, str]:
        """Each column under the name that it is read by. One that would rival a named column is left out."""
        named = {}
        for ours, theirs in self.names.items():
            if (
                found := theirs
                if theirs in header
                else next(
                    (
                        n
                        for n in header
                        if normalize_column_name(n) == normalize_column_name(theirs)
                    ),
                    None,
                )
            ):
                named[_with_unit(ours, found)] = found
        taken = fields_of(named)
        if "spans" in taken or {"start", "duration"} <= taken:
            taken |= LABEL
        return {
            name: name
            for name in header
            if name not in named.values() and not fields_of([name]) & taken
        } | named


def _with_unit(ours: str, theirs: str) -> str:
    """Our name, with a unit that theirs ends in, as "Von (ms)" and "startFrame" do."""
    words = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", theirs[-80:].strip(" )]"))
    names = [f"{ours} {' '.join(words[at:])}" for at in range(1, len(words))] + [theirs] * (
        normalize_column_name(ours) in _NAMES
    )
    return next((name for name in names if fields_of([name]) == fields_of([ours]) <= _TIMES), ours)


@lru_cache(maxsize=1024)
def _meanings(name: str) -> Iterable[tuple[str, int, float | None]]:
    if (name := normalize_column_name(name)) in _FIELDS:
        return [(*_FIELDS[name], 1.0)]
    for pattern, unit in _UNITS.items():
        for cut in range(len(name) - 1, 1, -1):
            if _FIELDS.get(name[:cut], ("",))[0] in _TIMES and re.fullmatch(pattern, name[cut:]):
                return [(*_FIELDS[name[:cut]], unit)]
    return []
