"""A decided row carries its own history, so that one atomic write saves both."""

from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from video_opd.grounding.spans import Span
from video_opd.review.items import Kind
from video_opd.utils.files import JsonObject


@dataclass(frozen=True, slots=True)
class Proposal:
    """What an item was before anyone decided it. It gives the item its id and its place."""

    kind: Kind
    span: Span | None = None
    stretch: Span | None = None
    confidence: float | None = None
    labelled_by: str = ""
    problem: str | None = None
    is_added: bool = False  # it is a search hit or an added span, and no row of the labels


@dataclass(frozen=True)
class Step:
    """One decision that can still be taken back."""

    version: int
    tab: str | None  # None once it is no longer any tab's to undo
    label_before: JsonObject  # the row's cells that the decision replaced


@dataclass(frozen=True)
class History:
    """The decisions on one row, the oldest first."""

    version: int  # of the last decision or undo
    proposal: Proposal
    steps: tuple[Step, ...] = ()

    @classmethod
    def from_text(cls, text: object) -> "History | None":
        """Return the history in a cell. A damaged one costs only the undo, and gives None."""
        if isinstance(text, str):
            with suppress(ValidationError):
                return _AS_JSON.validate_json(text)
        return None

    def to_text(self) -> str:
        """Return the history as text, since a reader would look for labels in a nested object."""
        return _AS_JSON.dump_json(self, exclude_defaults=True).decode()


_AS_JSON = TypeAdapter(History)
