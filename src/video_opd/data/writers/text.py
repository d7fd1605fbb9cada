"""These functions give rows and spans as the text of a file: a table, JSON Lines or subtitles."""

import csv
import io
import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError, is_text

# Excel runs a cell as a formula if it begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

# Players take these signs for tags and know no way to escape them, so they get look-alikes.
_SUBTITLE_MARKUP = str.maketrans("<>{}\\", "‹›()∖")

# Most file systems allow 255 bytes for a name, and a name can have several slugs in it.
_MAX_SLUG_BYTES = 80

# Unicode's categories for letters, marks (such as Devanagari's vowels), digits and emoji.
_SLUG_CATEGORIES = ("L", "M", "N", "So")
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # which are parts of words in Persian


class _Caption(NamedTuple):
    """A line of text, and when it is shown, in milliseconds."""

    start: int
    end: int
    text: str


def checked_suffix(out: Path, kinds: Sequence[str]) -> str:
    """Return the output's suffix in lower case, or raise if it is none of `kinds`."""
    suffix = out.suffix.lower()
    if suffix not in kinds:
        choices = f"{', '.join(kinds[:-1])} or {kinds[-1]}"
        raise UserError(f"--out {out} must end in {choices}, which tells what to write.")
    return suffix


def json_lines(rows: Iterable[Mapping[str, object]]) -> str:
    """Return the rows as JSON Lines."""
    lines = []
    for row in rows:
        lines.append(json.dumps(row, allow_nan=False) + "\n")
    return "".join(lines)


def csv_text(rows: Sequence[Mapping[str, object]], first_columns: Sequence[str]) -> str:
    """Return the rows as CSV that Excel opens safely. Further columns follow `first_columns`."""
    columns = dict.fromkeys(first_columns)
    for row in rows:
        columns.update(dict.fromkeys(row))

    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for row in rows:
        cells = {name: _cell(value) for name, value in row.items()}
        writer.writerow(cells)

    # Without the mark, Excel does not take the file for UTF-8.
    return "\N{BYTE ORDER MARK}" + text.getvalue()


def _cell(value: object) -> object:
    """Return a value as a table holds it: a list as JSON, and no text as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value
    if isinstance(value, list | tuple):
        return json.dumps(value)
    return value


def subtitles(moments: Sequence[tuple[Span, str]]) -> str:
    """Return a SubRip file that shows each text during its span."""
    captions = []
    boundaries: set[int] = set()
    for (start, end), text in moments:
        # A blank line in the text would end its cue.
        one_line = " ".join(text.split())
        caption = _Caption(round(1000 * start), round(1000 * end), one_line)
        captions.append(caption)
        boundaries.update((caption.start, caption.end))

    # Many players show one cue at a time. So time is cut wherever a caption starts or ends, and
    # each piece gets one cue with all the captions that are showing.
    upcoming = sorted(captions, reverse=True)
    showing: list[_Caption] = []
    cues: list[str] = []
    for start, end in pairwise(sorted(boundaries)):
        while upcoming and upcoming[-1].start <= start:
            showing.append(upcoming.pop())
        showing = [caption for caption in showing if caption.end > start]
        if showing:
            number = len(cues) + 1
            cues.append(_cue(number, start, end, showing))
    return "".join(cues)


def _cue(number: int, start: int, end: int, captions: Sequence[_Caption]) -> str:
    lines = [str(number), f"{_timestamp(start)} --> {_timestamp(end)}"]
    for caption in captions:
        lines.append(caption.text.translate(_SUBTITLE_MARKUP))
    return "\n".join(lines) + "\n\n"


def _timestamp(total_milliseconds: int) -> str:
    """Return a time as SubRip writes it, as in 01:02:03,450."""
    total_seconds, milliseconds = divmod(total_milliseconds, 1000)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02},{milliseconds:03}"


def slug(text: str) -> str:
    """Return the text as a part of a file's name that every system takes."""
    characters = []
    for character in unicodedata.normalize("NFC", text):
        category = unicodedata.category(character)
        if category.startswith(_SLUG_CATEGORIES) or character in _JOINERS:
            characters.append(character)
        elif is_text(character):
            characters.append(" ")
        else:
            # A byte of a name that is not UTF-8 is written as in a URL: "caf%E9".
            characters.append(quote(os.fsencode(character)))
    words = "".join(characters).split()
    hyphenated = "-".join(words)

    # The cut can fall inside a character, whose first bytes are then dropped.
    return hyphenated.encode()[:_MAX_SLUG_BYTES].decode(errors="ignore")


def short_names(videos: Sequence[str]) -> dict[str, str]:
    """Return a name for each video's files: its stem, and what tells it from its namesakes.

    The names do not depend on how the videos' folders are spelt.
    """
    names = {}
    for video in videos:
        stem = Path(video).stem
        names[video] = slug(stem) or "video"

    # x/a.mp4 and y/a.mp4 become x-a and y-a, and a.mp4 and a.mov become a-mp4 and a-mov.
    for distinguish in (_with_folders, _with_suffix, _with_hash):
        for namesakes in _namesakes(names):
            for video, path in _below_shared_folder(namesakes).items():
                names[video] = distinguish(names[video], path).strip("-")
    return names


def _namesakes(names: Mapping[str, str]) -> list[list[str]]:
    """Return the groups of videos that have one name."""
    videos_by_name = defaultdict(list)
    for video, name in names.items():
        videos_by_name[name.casefold()].append(video)  # some file systems ignore case
    return [videos for videos in videos_by_name.values() if len(videos) > 1]


def _below_shared_folder(videos: Sequence[str]) -> dict[str, Path]:
    """Return each video's path from the deepest folder that holds them all."""
    folders = {video: Path(video).parent.resolve() for video in videos}
    shared_folder = os.path.commonpath(list(folders.values()))

    paths = {}
    for video, folder in folders.items():
        paths[video] = folder.relative_to(shared_folder) / Path(video).name
    return paths


def _with_folders(name: str, path: Path) -> str:
    return f"{slug(str(path.parent))}-{name}"


def _with_suffix(name: str, path: Path) -> str:
    return f"{name}-{slug(path.suffix)}"


def _with_hash(name: str, path: Path) -> str:
    return f"{name}-{short_hash(path.as_posix())}"


def short_hash(*values: object) -> str:
    """Return a short hash of the values, to tell two files' names apart."""
    return sha256(ascii(values).encode()).hexdigest()[:8]
