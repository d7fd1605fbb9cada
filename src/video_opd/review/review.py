"""`Review` lists what there is to decide, and saves each decision at once."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from video_opd.data.readers import ColumnNames, annotation_files
from video_opd.data.samples import Sample, check_queries
from video_opd.grounding.spans import Span
from video_opd.review import rewriting
from video_opd.review.history import History, Step
from video_opd.review.items import Conflict, Counts, Item, Kind, Moment, Status
from video_opd.review.original import read_original
from video_opd.review.recognition import recognise
from video_opd.review.rows import Row
from video_opd.review.saved_file import SavedFile, default_place, is_saved_review
from video_opd.review.store import Store
from video_opd.review.table import Entry, Table
from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.utils.errors import UserError, VideoError, printable
from video_opd.utils.files import JsonObject
from video_opd.video.clip_ref import ClipRef

_DECIMALS = 3
_MIN_SECONDS = 0.02  # the readers take a shorter span for a spreadsheet's fraction of a day


class Review:
    """The decisions on a file of labels and on search hits. Threads and processes may share it.

    A decision names its item by id, or by the `Moment` of a search hit. It carries the `version`
    that the person saw, and raises `Conflict` if that is stale. `tab` is any short name that a
    browser tab keeps for itself. Every other mistake, such as an unknown id, is a `UserError`.
    """

    path: Path  # the saved file, which `train --data` reads; it exists from the first decision

    def __init__(
        self,
        labels: PathLike | None = None,
        *,
        videos: PathLike | None = None,
        columns: ColumnNames = None,
        index: PathLike | None = None,
        out: PathLike | None = None,
    ) -> None:
        """Open the labels, if any. The `index` folder only says where to save without them."""
        labels_path = _as_path(labels)
        videos_folder = _as_path(videos)
        if videos_folder and not videos_folder.is_dir():
            raise UserError(f"--videos {videos_folder} is not a folder.")

        file = SavedFile(_as_path(out) or default_place(labels_path, _as_path(index)))
        self.path = file.path

        # The saved file is its own labels when a review is continued from it.
        original = None
        if labels_path and not (labels_path.resolve() == file.path and is_saved_review(file.path)):
            original = read_original(labels_path, videos_folder, columns)
            check_overwrite([file.path], annotation_files(labels_path), is_own_output=True)

        beside = (labels_path or file.path).parent
        self._store = Store(file, original, videos_folder, beside)

        # A saved file that cannot be used shows now, and not at the first decision.
        self.counts()

    @property
    def videos(self) -> list[Path]:
        """The videos that the items name, as absolute paths, without those that were not found."""
        with self._store.reading() as table:
            paths = {row.sample.path for row in table.rows}
        return sorted(path for path in paths if path)

    @property
    def samples(self) -> list[Sample]:
        """The rows as they stand now, with every decision in them."""
        with self._store.reading() as table:
            return [row.sample for row in table.rows]

    def items_of(self, hits: Sequence[Moment]) -> list[Item]:
        """Return the item that each hit shows, which may have been decided with other edges.

        A search moves its edges as it learns, and nobody should have to decide a moment twice.
        """
        with self._store.reading() as table:
            return recognise([_find(table, hit).item for hit in hits], table)

    def items(self, offset: int = 0, limit: int = 50, *, pending_only: bool = False) -> list[Item]:
        """Return a page of the items, least confident first. A decision moves no item.

        Added spans and decided search hits come last, in the order in which they were made.
        """
        with self._store.reading() as table:
            items = (entry.item for entry in table.entries.values())
            if pending_only:
                items = (item for item in items if item.status == Status.PENDING)
            return list(islice(items, offset, offset + limit))

    def counts(self) -> Counts:
        """Return how many items are pending, accepted and rejected."""
        with self._store.reading() as table:
            counts = Counter(entry.item.status for entry in table.entries.values())
        return Counts(counts[Status.PENDING], counts[Status.ACCEPTED], counts[Status.REJECTED])

    def item(self, target: str | Moment) -> Item:
        """Return an item's present state. An undecided hit is pending, at version 0."""
        with self._store.reading() as table:
            return _find(table, target).item

    def accept(
        self, target: str | Moment, version: int, span: Span | None = None, *, tab: str = ""
    ) -> Item:
        """Say that the query happens in `span`, which by default is the item's own.

        Without a span, a NONE item is confirmed, and an UNLABELLED or FAULTY one is refused.
        """
        with self._store.writing() as table:
            entry = _find_unchanged(table, target, version)
            return self._accept(table, entry, span or entry.item.span, tab)

    def reject(self, target: str | Moment, version: int, *, tab: str = "") -> Item:
        """Say that the query does not happen in the item's span.

        An item that has no span is only left out of training.
        """
        with self._store.writing() as table:
            entry = _find_unchanged(table, target, version)
            span = entry.item.span
            duration = _duration_of(entry.item) or math.inf

            # A label after the video's end has no footage to say none of.
            if span and span.start + _MIN_SECONDS <= duration:
                stretch = Span(span.start, min(span.end, duration))
                label = rewriting.rejected_label(entry.row, stretch)
            else:
                label = rewriting.left_out_label(entry.row)
            return self._decide(table, entry, label, tab)

    def add(self, moment: Moment, *, tab: str = "") -> Item:
        """Add an accepted span. The caller makes sure that its video is one that was given."""
        with self._store.writing() as table:
            entry = _find(table, moment)
            item = entry.item
            if item.status != Status.ACCEPTED:
                return self._accept(table, entry, moment.span, tab)

            # This very span was accepted before, and someone may have moved its edges since.
            if item.span != item.proposed:
                raise Conflict(item)
            return item

    def undo(self, *, tab: str = "") -> Item | None:
        """Take back the tab's last decision that still stands, or return None if it has none.

        If another tab has since changed that item, this raises `Conflict` and changes no item, and
        the next call goes on to the decision before it. An added span that is undone comes back as
        pending, and is no longer listed.
        """
        tab = printable(tab)
        with self._store.writing() as table:
            entry = _last_decided_by(table, tab)
            if entry is None:
                return None

            history = entry.row.history
            assert history is not None
            if history.steps[-1].tab == tab and not entry.row.is_edited:
                return self._undo(table, entry)

            # The tab gives up this item, or it could never undo anything earlier.
            steps = [replace(step, tab=None) if step.tab == tab else step for step in history.steps]
            row = rewriting.with_history(entry.row, replace(history, steps=tuple(steps)))
            self._store.save(entry.row, {entry.item.id: row})
            raise Conflict(entry.item)

    def undo_item(self, target: str | Moment, version: int) -> Item:
        """Take back the last decision on one item, whichever tab or earlier session made it."""
        with self._store.writing() as table:
            return self._undo(table, _find_unchanged(table, target, version))

    def _accept(self, table: Table, entry: Entry, span: Span | None, tab: str) -> Item:
        item = entry.item
        if not (item.video and item.query):
            raise UserError(
                "This row lacks its video or its query. Correct it in the labels, or reject it."
            )
        if span is None and item.kind != Kind.NONE:
            raise UserError("This item has no span to accept. Mark where it happens, or reject it.")

        duration = _duration_of(item)
        if span:
            span = _checked_span(span, duration)
        label = rewriting.accepted_label(entry.row, span, item.stretch, duration)

        problem = rewriting.with_label(entry.row, label, None).sample.problem
        if problem:
            raise UserError(f"This row cannot be accepted, since {problem}.")
        return self._decide(table, entry, label, tab)

    def _decide(self, table: Table, entry: Entry, label: JsonObject, tab: str) -> Item:
        """Give an item this label, in a row of its own."""
        item_id = entry.item.id
        item_ids = table.ids_of(entry.row) or [item_id]
        row_of_id = dict(zip(item_ids, rewriting.one_row_for_each_span(entry.row), strict=True))
        row = row_of_id[item_id]

        steps = list(row.history.steps) if row.history else []
        if steps and row.is_edited:
            # To undo one of these would now take an edit by hand with it.
            steps = [replace(step, tab=None) for step in steps]

        version = _next_version(table)
        steps.append(Step(version, printable(tab), rewriting.present_label(row)))
        history = History(version, entry.proposal, tuple(steps))

        row_of_id[item_id] = rewriting.with_label(row, label, history)
        self._store.save(entry.row, row_of_id)
        return table.entries[item_id].item

    def _undo(self, table: Table, entry: Entry) -> Item:
        history = entry.row.history
        if not (history and history.steps):
            raise UserError("This item has no decision to take back. Decide it anew instead.")

        *earlier_steps, last_step = history.steps
        item_id = entry.item.id
        if history.proposal.is_added and not earlier_steps:
            self._store.save(entry.row, {})
            return replace(entry.item, version=0, status=Status.PENDING, span=entry.item.proposed)

        history = History(_next_version(table), history.proposal, tuple(earlier_steps))
        row = rewriting.with_label(entry.row, last_step.label_before, history)
        self._store.save(entry.row, {item_id: row})
        return table.entries[item_id].item


def _as_path(name: PathLike | None) -> Path | None:
    return Path(name).expanduser().absolute() if name else None


def _find(table: Table, target: str | Moment) -> Entry:
    """Return an item's entry. That of a hit which nobody has decided is not in the table."""
    if isinstance(target, Moment):
        row = _row_of_moment(table, target)
        proposal = replace(row.proposals()[0], is_added=True)
        item_id = table.key_of(row, proposal)
        return table.entries.get(item_id) or Entry.of(item_id, proposal, row)

    if target not in table.entries:
        raise UserError("This item is no longer in the review. Load the list again.")
    return table.entries[target]


def _find_unchanged(table: Table, target: str | Moment, version: int) -> Entry:
    entry = _find(table, target)
    if entry.item.version != version:
        raise Conflict(entry.item)
    return entry


def _row_of_moment(table: Table, moment: Moment) -> Row:
    check_queries([moment.query])
    path = Path(moment.video).absolute()
    sample = Sample(str(path), moment.query, (_checked_span(moment.span, None),), path=path)

    # Training joins rows by their paths, so a video that has rows is spelt as it is there.
    known_row = table.row_of_video.get(table.real_path(path))
    if known_row:
        sample.video = known_row.name
        sample.path = known_row.sample.path
        sample.frame_rate = known_row.sample.frame_rate

    sample.in_label_file = True
    row = Row.from_cells(sample.to_row(), sample.path)
    if row.sample.problem:
        raise UserError(f"This span cannot be saved, since {row.sample.problem}.")
    return row


def _checked_span(span: Span, duration: float | None) -> Span:
    """Return the span in milliseconds and within its video, or raise if it is no span."""
    start, end = (round(float(time), _DECIMALS) for time in span)
    if duration is not None:
        if start >= duration:
            raise UserError(
                f"The span starts at {start:g} s, after the video's end at {duration:g} s. Move it."
            )
        end = min(end, duration)

    if not (math.isfinite(end) and start >= 0 and end - start >= _MIN_SECONDS):
        raise UserError(
            f"{start:g} to {end:g} s is no span. It must start at 0 or later, and end after that."
        )
    return Span(start, end)


def _duration_of(item: Item) -> float | None:
    """Return the seconds of an item's whole video, or None if that cannot be read."""
    # FFmpeg loads only when there is something to measure.
    from video_opd.video.decoding import duration_of

    if item.path is None:
        return None
    try:
        return round(duration_of(ClipRef(item.path, None, item.frame_rate)), _DECIMALS)
    except VideoError:
        return None


def _next_version(table: Table) -> int:
    """Return a version above all others, which an edit by hand has not taken either."""
    # With the clock in it, the version of a row that was undone and removed never comes again.
    microseconds = time.time_ns() // 1000
    return max(microseconds, table.latest_version + 2)


def _last_decided_by(table: Table, tab: str) -> Entry | None:
    """Return the entry with the tab's latest decision that has not been undone."""
    last_entry = None
    last_version = 0
    for entry in table.entries.values():
        steps = entry.row.history.steps if entry.row.history else ()
        for step in steps:
            if step.tab == tab and step.version > last_version:
                last_entry = entry
                last_version = step.version
    return last_entry
