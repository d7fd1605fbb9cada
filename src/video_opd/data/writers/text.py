"""Findings as the text of a file: a table, JSON Lines or subtitles."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import Any

from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError

Row = Mapping[str, Any]

_MARKUP = str.maketrans(
    "<>{}\\", "‹›()∖"
)  # players take these for tags, and know no way to escape them


def kind_of(out: Path, kinds: Sequence[str]) -> str:
    if (kind := out.suffix.lower()) not in kinds:
        raise UserError(
            f"--out {out} must end in {', '.join(kinds[:-1])} or {kinds[-1]}, which tells what to write."
        )
    return kind


def json_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def table(rows: Sequence[Row], first: Sequence[str]) -> str:
    """With the mark by which Excel knows UTF-8, and no cell that it would take for a formula."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
        return json.dumps(value) if isinstance(value, list | tuple) else value

    writer = csv.DictWriter(
        text := io.StringIO(), dict.fromkeys([*first, *(name for row in rows for name in row)])
    )
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return "\N{BYTE ORDER MARK}" + text.getvalue()


def subtitles(moments: Sequence[tuple[Span, str]]) -> str:
    """SubRip. Many players show one cue at a time, so moments that overlap share theirs."""
    timed = sorted(
        (round(1000 * start), round(1000 * end), " ".join(text.split()))
        for (start, end), text in moments
    )
    coming, cues = timed[::-1], list[str]()
    showing: list[tuple[int, int, str]] = []
    for start, end in pairwise(sorted({time for each in timed for time in each[:2]})):
        while coming and coming[-1][0] <= start:
            showing.append(coming.pop())
        if showing := [each for each in showing if each[1] > start]:
            lines = "\n".join(text.translate(_MARKUP) for *_, text in showing)
            cues.append(f"{len(cues) + 1}\n{_clock(start)} --> {_clock(end)}\n{lines}\n\n")
    return "".join(cues)


def slug(text: str) -> str:
    """A part of a file's name that every system takes."""
    return (
        re.sub(r"[\W_]+", "-", text).strip("-").encode(errors="ignore")[:80].decode(errors="ignore")
    )


def short_names(videos: Sequence[str]) -> dict[str, str]:
    """Their stems, told apart where two are alike."""
    stems = {video: slug(Path(video).stem) for video in videos}
    counts = Counter(stem.casefold() for stem in stems.values())
    return {
        video: stem if counts[stem.casefold()] == 1 else f"{stem}-{tag(video)}"
        for video, stem in stems.items()
    }


def tag(*what: object) -> str:
    return sha256(ascii(what).encode()).hexdigest()[:8]


def _clock(milliseconds: int) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{rest:03}"
