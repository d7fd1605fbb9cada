"""What a review shows to a person, and what it refuses."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from video_opd.grounding.spans import Span
from video_opd.utils.errors import UserError


class Kind(StrEnum):
    """What an item asks of the person."""

    SPAN = "span"  # does the query happen in this span?
    NONE = "none"  # the label says that the query does not occur in the stretch
    UNLABELLED = "unlabelled"  # a query with no label yet
    FAULTY = "faulty"  # a row that cannot be trained on, for the reason in `problem`


class Status(StrEnum):
    """What the person has decided."""

    PENDING = "pending"
    ACCEPTED = "accepted"
    REJECTED = "rejected"


@dataclass(frozen=True)
class Moment:
    """A span of a video that is proposed for a query, such as a search hit."""

    video: Path
    query: str
    span: Span


@dataclass(frozen=True)
class Item:
    """One thing to decide. Its times count from the video's start, as a player shows them."""

    id: str
    version: int  # changes with every decision and undo; 0 if there has been none
    kind: Kind
    status: Status
    query: str
    video: str  # as the labels name it
    path: Path | None  # None if the video was not found
    span: Span | None  # as the person left it, or else as it was proposed
    proposed: Span | None  # as the labels or the search gave it
    stretch: Span | None = None  # the part of the video that the row is about; None is all of it
    confidence: float | None = None
    labelled_by: str = ""  # who proposed it, such as "model:NAME"
    problem: str | None = None
    frame_rate: float | None = None  # if the video is a folder of frames


@dataclass(frozen=True)
class Counts:
    """How far a review has come."""

    pending: int
    accepted: int
    rejected: int


class Conflict(UserError):
    """Another tab has changed the item since the caller saw it. `item` is its present state."""

    def __init__(self, item: Item) -> None:
        super().__init__("Another tab has changed this item. Look at it again, and decide anew.")
        self.item = item
