"""In a SubRip or WebVTT file, each cue is a query about the video that has the file's name.

The cues are read directly, because FFmpeg passes over or repairs a faulty one without a word.
"""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from video_opd.data.readers import cells
from video_opd.data.readers.base import Record

# A cue's times, as in "00:00:02,000 --> 00:00:06,000". The hours may be left out.
_TIME = r"(\d+:\d+(?::\d+)?(?:[,.]\d+)?)"
_CUE_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?!\S)")
_LINES_TO_FIRST_CUE = 4

# WebVTT escapes any "<" that is text. SubRip has no escapes, so only its known tags are markup.
_MARKUP = {
    "webvtt": re.compile(r"<[^<>]*>"),
    "srt": re.compile(r"</?(?:[ibus]|font\b[^<>]*)>|\{\\[^{}]*\}", re.IGNORECASE),
}

# Between two rolling captions, YouTube shows the line that they share for 10 ms.
_BLINK_SECONDS = 0.05


@dataclass
class _Cue:
    """A text, and when it is shown."""

    line: int
    span: tuple[float, float] | None  # None if its times cannot be read
    lines: list[str] = field(default_factory=list)


def kind_of(opening: str) -> str | None:
    """Return the format of subtitles that begin like this, or else None."""
    if opening.startswith("WEBVTT"):
        return "webvtt"

    for line in opening.split("\n")[:_LINES_TO_FIRST_CUE]:
        if _CUE_TIMES.match(line):
            return "srt"
    return None


def read_records(video: str, kind: str, lines: Iterable[Record]) -> Iterator[Record]:
    """Yield a row for each cue. Of captions that roll, each gives only the lines that it adds."""
    cues = _parse_cues(kind, lines)
    num_repeated_lines = [0]  # the first cue has none before it
    for previous, cue in pairwise(cues):
        num_repeated_lines.append(_num_repeated_lines(previous, cue))
    are_rolling = _are_rolling(cues, num_repeated_lines)

    for cue, num_repeated in zip(cues, num_repeated_lines, strict=False):
        new_lines = cue.lines[num_repeated:] if are_rolling else cue.lines
        if cue.span is None:
            yield Record(cue.line, None, error="the cue's times cannot be read")
        elif new_lines:
            start, end = cue.span
            row = {"video": video, "query": " ".join(new_lines), "start": start, "end": end}
            yield Record(cue.line, row)


def _parse_cues(kind: str, lines: Iterable[Record]) -> list[_Cue]:
    cues: list[_Cue] = []
    is_in_cue = False
    for line in lines:
        text = line.value.rstrip("\n")
        if _is_timing(text):
            if is_in_cue:
                _drop_cue_number(cues[-1].lines)
            cues.append(_Cue(line.line, _span_of(text)))
            is_in_cue = True
        elif not text and kind == "webvtt":
            # What follows is a note, a style or the next cue's name.
            is_in_cue = False
        elif is_in_cue:
            text = _MARKUP[kind].sub("", text)
            if kind == "webvtt":
                text = html.unescape(text)
            if text.strip():
                cues[-1].lines.append(" ".join(text.split()))
    return cues


def _drop_cue_number(lines: list[str]) -> None:
    """Remove the next cue's number, which was taken for text if no empty line came before it."""
    if lines and lines[-1].isdigit():
        lines.pop()


def _is_timing(line: str) -> bool:
    """Return whether a line is meant as a cue's times, even if they are mistyped."""
    before_arrow, arrow, _ = line.partition("->")
    starts_with_digit = before_arrow.lstrip()[:1].isdigit()
    return bool(arrow) and ":" in before_arrow and starts_with_digit


def _span_of(timing: str) -> tuple[float, float] | None:
    times = _CUE_TIMES.match(timing)
    if not times:
        return None

    start = cells.time_if_any(times[1])
    end = cells.time_if_any(times[2])
    if start is None or end is None:
        return None
    return start, end


def _num_repeated_lines(previous: _Cue, cue: _Cue) -> int:
    """Return how many of a cue's first lines are the last lines of the cue before it."""
    max_count = min(len(previous.lines), len(cue.lines))
    for count in range(max_count, 0, -1):
        if previous.lines[-count:] == cue.lines[:count]:
            return count
    return 0


def _are_rolling(cues: list[_Cue], num_repeated_lines: list[int]) -> bool:
    """Return whether the cues scroll, so that each shows again what came before it."""
    num_scrolls = 0
    for cue, num_repeated in zip(cues, num_repeated_lines, strict=False):
        if not (num_repeated and cue.span):
            continue

        start, end = cue.span
        if 0 <= end - start < _BLINK_SECONDS:
            return True
        if num_repeated < len(cue.lines):
            num_scrolls += 1

    # Captions that only overlap now and then repeat a line too.
    return num_scrolls > 1 and 2 * num_scrolls > len(cues)
