"""What a column or a key means, however it is spelled."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from video_opd.errors import UserError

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
    "source": "source dataset datasetname",
    "id": "qid queryid id",
    "fps": "fps framerate",
    "best_of": "bestof",
    "labelled_by": "labelledby labeledby",
    "confidence": "confidence",
}
_FIELDS = {name: (field, rank) for field, names in _NAMES.items() for rank, name in enumerate(names.split())}
_TIMES = {"start", "end", "spans", "clip_start", "clip_end", "duration"}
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
            raise UserError(f"Under {name!r}, 1.05 could be seconds or 1:05. Write the times as mm:ss, and rename it.")
        for field, rank, unit in _meanings(re.sub(r"[\W_]", "", name[:80].lower())):
            order = (unit is None, rank)
            if field in best and best[field][0] == order and best[field][1].unit == unit:
                raise UserError(f"Both {best[field][1].name!r} and {name!r} could be the {field}. Rename one.")
            if field not in best or order < best[field][0]:
                best[field] = order, Column(name, unit)
    return {field: column for field, (_, column) in best.items()}


def _meanings(name: str) -> Iterable[tuple[str, int, float | None]]:
    if name in _FIELDS:
        return [(*_FIELDS[name], 1.0)]
    for pattern, unit in _UNITS.items():
        for cut in range(len(name) - 1, 1, -1):
            if _FIELDS.get(name[:cut], ("",))[0] in _TIMES and re.fullmatch(pattern, name[cut:]):
                return [(*_FIELDS[name[:cut]], unit)]
    return []
