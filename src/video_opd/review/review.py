"""`Review` lists what there is to decide, and saves each decision at once."""

from collections.abc import Mapping
from pathlib import Path

from video_opd.grounding.spans import Span
from video_opd.review.items import Counts, Item, Moment


class Review:
    """The decisions on a file of labels and on search hits. Threads and processes may share it.

    A decision names its item by id, or by the `Moment` of a search hit. It carries the `version`
    that the person saw, and raises `Conflict` if that is stale. `tab` is any short name that a
    browser tab keeps for itself. Every other mistake, such as an unknown id, is a `UserError`.
    """

    path: Path  # the saved file, which `train --data` reads; it exists from the first decision

    def __init__(
        self,
        labels: str | Path | None = None,
        *,
        videos: str | Path | None = None,
        columns: str | Mapping[str, str] | None = None,
        index: str | Path | None = None,
        out: str | Path | None = None,
    ) -> None:
        """Open the labels, if any. The `index` folder only says where to save without them."""
        raise NotImplementedError

    @property
    def videos(self) -> list[Path]:
        """The videos that the items name, as absolute paths, without those that were not found."""
        raise NotImplementedError

    def items(self, offset: int = 0, limit: int = 50, *, pending_only: bool = False) -> list[Item]:
        """Return a page of the items, least confident first. A decision moves no item.

        Added spans and decided search hits come last, in the order in which they were made.
        """
        raise NotImplementedError

    def counts(self) -> Counts:
        """Return how many items are pending, accepted and rejected."""
        raise NotImplementedError

    def item(self, target: str | Moment) -> Item:
        """Return an item's present state. A hit that nobody has decided is pending, at version 0."""
        raise NotImplementedError

    def accept(
        self, target: str | Moment, version: int, span: Span | None = None, *, tab: str = ""
    ) -> Item:
        """Say that the query happens in `span`, which by default is the item's own.

        Without a span, a NONE item is confirmed, and an UNLABELLED or FAULTY one is refused.
        """
        raise NotImplementedError

    def reject(self, target: str | Moment, version: int, *, tab: str = "") -> Item:
        """Say that the query does not happen in the item's span.

        An item that has no span is only left out of training.
        """
        raise NotImplementedError

    def add(self, moment: Moment, *, tab: str = "") -> Item:
        """Add an accepted span. The caller makes sure that its video is one that was given."""
        raise NotImplementedError

    def undo(self, *, tab: str = "") -> Item | None:
        """Take back the tab's last decision that still stands, or return None if it has none.

        If another tab has since changed that item, this raises `Conflict` and changes no item, and
        the next call goes on to the decision before it. An added span that is undone comes back as
        pending, and is no longer listed.
        """
        raise NotImplementedError

    def undo_item(self, target: str | Moment, version: int, *, tab: str = "") -> Item:
        """Take back the last decision on one item, whichever tab or earlier session made it."""
        raise NotImplementedError
