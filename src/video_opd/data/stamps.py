"""A row of a label file carries a stamp of what it said when it was written.

A person's edit shows as a difference between the row and its stamp. The stamp is text, which a
spreadsheet neither rounds nor reformats, and it moves with its row when that is sorted or copied.
"""

import hashlib
import re
import unicodedata
from dataclasses import dataclass

from video_opd.grounding.spans import Span

STAMP_COLUMN = "as_written"
PROBLEM_COLUMN = "row_problem"
ROW_TEXT_COLUMN = "row_text"  # of a row that could not even be divided into its cells
UNREAD_COLUMN = "unread"

# What a person decided in a review. It stays with its row when `split` or `label` writes that.
DECISION_COLUMN = "review_decision"

# These two belong to a review's own file, and are never copied into another.
REVIEW_FORMAT_COLUMN = "review_format"
REVIEW_HISTORY_COLUMN = "review_history"

# The part of the video that the model sees. Beside clip_start and clip_end, a label counts from
# the clip's start. Beside these two it counts from the video's, and so it does if they are deleted.
WINDOW_COLUMNS = ("shown_from", "shown_to")

_NONE = "none"
_NO_LABEL = "blank"
_NUMBER = r"\d{1,20}(?:\.\d{1,6})?"
_RANGE = rf"{_NUMBER}-{_NUMBER}"

# What follows the bracket in "model:NAME [25-28 30-31.5 in 24-32 at 0.31 #3fa9c28104d7]".
_STAMP = re.compile(
    rf"(?P<label>{_NONE}|{_NO_LABEL}|{_RANGE}(?: {_RANGE})*)"
    rf"(?: in (?P<window>{_RANGE}))?"
    rf"(?: at (?P<confidence>{_NUMBER}))?"
    r" #(?P<question>[\da-f]{8})(?P<name>[\da-f]{4})\]"
)

_EXTENSION = re.compile(r"\.\d?[A-Za-z]\w{1,3}$")


@dataclass(frozen=True, slots=True)
class Stamp:
    """What a row said when it was written. Times count from the video's start."""

    label: tuple[Span, ...] | None  # empty if the query does not occur; None if there is no label
    window: Span | None
    question_hash: str
    name_hash: str
    model: str = ""  # the row's labelled_by, if a model made the label
    confidence: float | None = None

    @classmethod
    def from_text(cls, text: object) -> "Stamp | None":
        """Return the stamp in a cell, or None if the cell holds anything else."""
        if not isinstance(text, str):
            return None

        # Pasting a table through a web page turns spaces into non-breaking ones.
        single_spaced = " ".join(text.split())
        model, _, bracketed = single_spaced.rpartition("[")
        match = _STAMP.fullmatch(bracketed)
        if not match:
            return None

        label: tuple[Span, ...] | None
        if match["label"] == _NO_LABEL:
            label = None
        elif match["label"] == _NONE:
            label = ()
        else:
            label = tuple(map(_parse_range, match["label"].split()))

        window = _parse_range(match["window"]) if match["window"] else None
        confidence = float(match["confidence"]) if match["confidence"] else None
        return cls(label, window, match["question"], match["name"], model.strip(), confidence)

    def to_text(self) -> str:
        """Return the stamp as a cell holds it."""
        if self.label is None:
            text = _NO_LABEL
        else:
            text = " ".join(map(_format_range, self.label)) or _NONE

        if self.window:
            text += f" in {_format_range(self.window)}"
        if self.confidence is not None:
            text += f" at {_format_number(self.confidence)}"
        hashes = self.question_hash + self.name_hash
        return f"{self.model} [{text} #{hashes}]".lstrip()


@dataclass(slots=True)
class OwnCells:
    """The cells of a row in our own format that can be judged only beside the file's other rows."""

    columns: frozenset[str]  # the ones of ours that the row has, filled or not
    video: str
    video_path: str
    stamp: Stamp | None
    is_versioned: bool  # whether it has the format_version of our JSON Lines
    window: Span | None = None
    unreadable_confidence: str | None = None
    names_another_video: bool = False  # than the one that it was written for


def hash_of_question(video: str, query: str) -> str:
    """Return a hash of what is asked, which stays the same when the video moves or is converted."""
    question = f"{video_stem(video)}\n{_as_saved(query)}"
    return _hash(question)[:8]


def hash_of_name(video: str) -> str:
    """Return a hash of a video's name, with its folders and its extension."""
    name = _as_saved(video).replace("\\", "/").strip("/")
    return _hash(name)[:4]


def video_stem(video: str) -> str:
    """Return a video's name without its folders and its extension."""
    # Stored hashes depend on this, so it must not follow the list of extensions that we can read.
    path = video.replace("\\", "/").rstrip("/")
    file_name = path.rpartition("/")[2]
    stem = _EXTENSION.sub("", file_name)
    return _as_saved(stem).removeprefix("v_")


def _as_saved(text: str) -> str:
    """Return a text without what writing it to a table, and saving that again, may change."""
    encodable = text.encode(errors="replace").decode()
    single_spaced = " ".join(unicodedata.normalize("NFC", encodable).split())

    # A leading apostrophe keeps a cell from being a formula, and a number loses its leading zeros.
    unguarded = single_spaced.lstrip("'")
    if unguarded.isdigit():
        return unguarded.lstrip("0")
    return unguarded


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _parse_range(text: str) -> Span:
    start, end = text.split("-")
    return Span(float(start), float(end))


def _format_range(span: Span) -> str:
    return f"{_format_number(span.start)}-{_format_number(span.end)}"


def _format_number(number: float) -> str:
    return f"{number:.6f}".rstrip("0").rstrip(".")
