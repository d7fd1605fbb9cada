"""What the JSON API takes and gives. Times are seconds from the start of the video."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from video_opd.data.samples import MAX_QUERY
from video_opd.grounding.spans import Span
from video_opd.review.items import Counts, Item, Kind, Status
from video_opd.server.catalog import Catalog

MAX_SECONDS = 1e8  # three years
_MAX_NAME = 200


def _encodable(text: str) -> str:
    """Return the text with "?" for each byte of a file's name that was not UTF-8."""
    return text.encode(errors="replace").decode()


Text = Annotated[str, AfterValidator(_encodable)]
Name = Annotated[str, StringConstraints(max_length=_MAX_NAME)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS, allow_inf_nan=False)]
Version = Annotated[int, Field(ge=0)]


class _Body(BaseModel):
    # A misspelt `span` would otherwise accept the item with its old edges.
    model_config = ConfigDict(extra="forbid")


class MomentBody(_Body):
    """A span of a video, for a query."""

    video: Name
    query: Annotated[str, StringConstraints(min_length=1, max_length=MAX_QUERY)]
    span: tuple[Seconds, Seconds]


class TabBody(_Body):
    """A request from one browser tab, which has its own history to undo."""

    tab: Name = ""


class DecisionBody(TabBody):
    """A decision on an item, by its id or by a search result's `hit`, at the version last seen."""

    item: Name | MomentBody
    version: Version


class AcceptBody(DecisionBody):
    """An acceptance, with the corrected span if there is one."""

    span: tuple[Seconds, Seconds] | None = None


class AddBody(TabBody, MomentBody):
    """A span that the person has found."""


class ItemRecord(BaseModel):
    """One thing to decide."""

    id: str
    version: int
    kind: Kind
    status: Status
    query: Text
    video: str | None  # its id, or None if it was not found
    video_name: Text
    span: Span | None
    proposed: Span | None
    stretch: Span | None
    confidence: float | None
    labelled_by: Text
    problem: Text | None

    @classmethod
    def of(cls, item: Item, catalog: Catalog, **overrides: object) -> Self:
        """Return an item's record, and have its video served."""
        video_id = None
        if item.path:
            video_id = catalog.admit(item.path, item.frame_rate)

        video_fields = {"video": video_id, "video_name": catalog.short_name(item.video)}
        return cls.model_validate(vars(item) | video_fields | overrides)


class HitRecord(ItemRecord):
    """A search result, with what has been decided about it."""

    hit: MomentBody | str  # what names it in a decision
    score: float
    best_time: float
    is_learned: bool  # whether the decisions have ranked it


class ItemPage(BaseModel):
    """Some of the items, and how many there are."""

    items: list[ItemRecord]
    total: int


class Outcome(BaseModel):
    """An item after a decision has been saved. It is null if there was nothing to undo."""

    item: ItemRecord | None
    counts: Counts


class VideoRecord(BaseModel):
    """What a player must know of a video."""

    duration: float
    segment_seconds: float


class ChangesRecord(BaseModel):
    """A sentence on the videos that have changed since they were indexed, if any have."""

    message: Text | None


class StatusRecord(BaseModel):
    """What the server offers, and how far the review has come."""

    search: Literal["off", "loading", "ready"]
    has_labels: bool
    counts: Counts
    saved_file: Text
    train_command: Text
