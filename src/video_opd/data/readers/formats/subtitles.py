"""In a SubRip or WebVTT file, each cue is a query about the video that has the file's name."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from video_opd.data.readers.base import Record
from video_opd.utils.errors import UserError

# The start of a SubRip cue's times, as in "00:00:02,000 --> 00:00:06,000".
_CUE_TIMES = re.compile(r"\s*\d+:\d+:\d+[,.]\d+\s*-->\s*\d")
_LINES_TO_FIRST_CUE = 4

# The language at the end of a name such as "talk.en" or "talk.pt-BR".
_LANGUAGE_SUFFIX = re.compile(r"\.[a-z]{2}(?:-\w+)?$")


def kind_of(opening: str) -> str | None:
    """Return FFmpeg's name for the format of subtitles that begin like this, or else None."""
    if opening.startswith("WEBVTT"):
        return "webvtt"

    for line in opening.split("\n")[:_LINES_TO_FIRST_CUE]:
        if _CUE_TIMES.match(line):
            return "srt"
    return None


def read_records(path: Path, kind: str, lines: Iterable[Record]) -> Iterator[Record]:
    """Yield a row for each cue, as FFmpeg parses it."""
    import av  # slow to import

    video = _LANGUAGE_SUFFIX.sub("", path.stem)

    # FFmpeg tells a cue's position in bytes, from which its line is looked up.
    encoded_lines = [line.value.encode() for line in lines]
    line_ends = list(accumulate(map(len, encoded_lines)))

    try:
        with av.open(io.BytesIO(b"".join(encoded_lines)), "r", format=kind) as file:
            for cue in file.demux():
                # An empty packet marks the end of the stream.
                if cue.size:
                    line_number = bisect_right(line_ends, cue.pos or 0) + 1
                    yield _record_of_cue(cue, video, line_number)
    except av.FFmpegError as error:
        raise UserError(
            f"{path} is not a subtitle file that can be read ({error.strerror})."
        ) from None


def _record_of_cue(cue: Any, video: str, line_number: int) -> Record:
    # A subtitle's dialogue is its text without any markup.
    dialogues = [getattr(subtitle, "dialogue", b"") for subtitle in cue.decode()]
    text = b" ".join(dialogues).decode(errors="replace")

    end = (cue.pts or 0) + (cue.duration or 0)
    row = {"video": video, "query": text, "start_ms": cue.pts, "end_ms": end}

    # FFmpeg takes times that it cannot parse for more text of the cue before them.
    if "-->" in text:
        return Record(line_number, row, error="the next cue's times cannot be read")
    return Record(line_number, row)
