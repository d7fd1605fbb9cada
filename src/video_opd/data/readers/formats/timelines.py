"""The files that we write for ELAN and Label Studio hold a record of the rows that they show.

A timeline knows only texts and times. The record has the rest of each row, such as its labeller and
its window, with the marks that were drawn for it. A mark that is still there is that row's label.
Any other was drawn or changed by a person.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow
from video_opd.data.samples import BY_MODEL
from video_opd.data.stamps import STAMP_COLUMN, UNREAD_COLUMN, WINDOW_COLUMNS, Stamp
from video_opd.grounding.spans import Span, intersection
from video_opd.storage.schemas import LABELS

RECORD_KEY = "video_opd"
NONE_PREFIX = "[none] "  # before a query that does not occur
UNREAD_TEXT = "[unread]"  # where the video could not be read

# What a person's new mark shares with the row whose query and window it has.
_INHERITED_COLUMNS = (*WINDOW_COLUMNS, UNREAD_COLUMN, "source", "id", "fps")


class Mark(NamedTuple):
    """A text on a timeline. Its times are whole milliseconds, so that marks can be compared."""

    text: str
    start: int
    end: int

    @classmethod
    def of(cls, text: object, span: Span) -> "Mark":
        """Return the mark of a text and a span in seconds."""
        return cls(
            text=cells.text(text),
            start=round(1000 * span.start),
            end=round(1000 * span.end),
        )

    @property
    def span(self) -> Span:
        """Its times in seconds."""
        return Span(self.start / 1000, self.end / 1000)


@dataclass(frozen=True)
class Region:
    """A mark as a tool has saved it."""

    mark: Mark
    is_accepted: bool  # whether a person has made it theirs, by the tool's own means
    confidence: object = None
    source: str | None = None


@dataclass(frozen=True)
class WrittenRow:
    """A row of the record, with a mark for each of its spans, or one for "none"."""

    row: AnnotationRow
    stamp: Stamp
    marks: list[Mark]

    @property
    def by_model(self) -> bool:
        """Whether a model made its label."""
        return self.stamp.model.startswith(BY_MODEL)

    @property
    def query(self) -> str:
        """Its query, as a mark's text has it."""
        return cells.text(self.row["query"])

    def covers(self, span: Span) -> bool:
        """Return whether the span lies at least partly in the row's window."""
        window = self.stamp.window
        return window is None or intersection(window, span) is not None


def write_record(written: Sequence[WrittenRow]) -> str:
    """Return the record as text, which both tools keep as it is."""
    rows = [{"row": entry.row, "marks": entry.marks} for entry in written]
    return json.dumps(LABELS.with_version({"rows": rows}))


def read_record(text: str, where: object) -> list[WrittenRow]:
    """Return the rows of a record, or raise `ValueError` if it is damaged."""
    try:
        written = []
        for entry in LABELS.upgrade(json.loads(text), where)["rows"]:
            written.append(_written_row(entry["row"], entry["marks"]))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"its {RECORD_KEY} entry is damaged; restore it from a copy") from None
    return written


def _written_row(row: AnnotationRow, stored_marks: list[list[Any]]) -> WrittenRow:
    stamp = Stamp.from_text(row[STAMP_COLUMN])
    if stamp is None or "query" not in row:
        raise ValueError(row)
    if stamp.label and len(stamp.label) != len(stored_marks):
        raise ValueError(row)

    marks = [Mark(*mark) for mark in stored_marks]
    return WrittenRow(row, stamp, marks)


def current_rows(written: Sequence[WrittenRow], regions: Sequence[Region]) -> list[AnnotationRow]:
    """Return the rows that a timeline stands for as it is now."""
    unclaimed: dict[Mark, list[Region]] = defaultdict(list)
    for region in regions:
        if region.mark.text != UNREAD_TEXT:
            unclaimed[region.mark].append(region)

    claims = []
    written_by_query = defaultdict(list)
    for entry in written:
        claims.append(_claim_regions(entry, unclaimed))
        written_by_query[entry.query].append(entry)

    drawn = _drawn_regions(written, unclaimed)
    drawn_spans = defaultdict(list)
    for region in drawn:
        drawn_spans[region.mark.text].append(region.mark.span)

    rows = []
    for entry, claimed in zip(written, claims, strict=True):
        # A person's span overrules "none", and answers a query that had no label.
        spans = drawn_spans[entry.query]
        is_overruled = not entry.stamp.label and any(entry.covers(span) for span in spans)
        if not is_overruled:
            rows += _rows_of_remaining_marks(entry, claimed)

    for region in drawn:
        query = region.mark.text.removeprefix(NONE_PREFIX)
        rows.append(_drawn_row(region, written_by_query[query]))
    return rows


def _drawn_regions(
    written: Sequence[WrittenRow], unclaimed: dict[Mark, list[Region]]
) -> list[Region]:
    """Return the regions that a person made, of those that belong to none of our rows."""
    written_marks: set[Mark] = set()
    for entry in written:
        written_marks.update(entry.marks)

    drawn = []
    for mark, regions in unclaimed.items():
        for region in regions:
            # A mere copy of one of our marks says nothing new.
            if region.is_accepted or mark not in written_marks:
                drawn.append(region)
    return drawn


def problem_without_record(text: object) -> str | None:
    """Return why a mark cannot be read in a file that has no record, or None if it can."""
    # Only the record knows for which part of the video the query does not occur.
    if isinstance(text, str) and text.startswith(NONE_PREFIX):
        return f"it says none, but the {RECORD_KEY} entry that goes with it was deleted"
    return None


def _claim_regions(entry: WrittenRow, unclaimed: dict[Mark, list[Region]]) -> dict[int, Region]:
    """Take the region of each of the row's marks that is still there, by the mark's index."""
    confidence = str(entry.row.get("confidence"))

    claimed = {}
    for index, mark in enumerate(entry.marks):
        # Two rows can have the same mark, as where windows overlap.
        regions = unclaimed[mark]
        if regions:
            claimed[index] = min(regions, key=lambda region: str(region.confidence) != confidence)
            regions.remove(claimed[index])
    return claimed


def _rows_of_remaining_marks(entry: WrittenRow, claimed: dict[int, Region]) -> list[AnnotationRow]:
    """Return the row without its deleted marks. Those that a person accepted get their own."""
    if not entry.marks:
        return [entry.row]

    # An author is a labeller with a confidence, which only a model has.
    author: tuple[str, str | None]
    indices_by_author = defaultdict(list)
    for index, region in claimed.items():
        if not entry.by_model:
            author = (entry.row.get("labelled_by", ""), None)
        elif region.is_accepted:
            author = ("", None)
        else:
            author = (entry.stamp.model, str(region.confidence))
        indices_by_author[author].append(index)

    rows = []
    written_spans = entry.stamp.label
    for (labelled_by, confidence), indices in indices_by_author.items():
        # The record has the times exactly, and a tool only to the frame or the millisecond.
        spans = []
        if written_spans:
            spans = [written_spans[index] for index in indices]
        stamp = replace(entry.stamp, label=tuple(spans))

        row = dict(entry.row)
        row.pop("start", None)
        row.pop("end", None)
        row["spans"] = [list(span) for span in spans]
        row |= {"labelled_by": labelled_by, "confidence": confidence}
        rows.append(row | {STAMP_COLUMN: stamp.to_text()})
    return rows


def _drawn_row(region: Region, same_query: Sequence[WrittenRow]) -> AnnotationRow:
    """Return the row of a mark that a person drew, moved or renamed."""
    mark = region.mark
    row: AnnotationRow = {"query": mark.text, "spans": [list(mark.span)], "labelled_by": ""}
    if mark.text.startswith(NONE_PREFIX):
        row |= {"query": mark.text.removeprefix(NONE_PREFIX), "spans": []}

    # With the same window, the mark is joined with the query's other occurrences there.
    for entry in same_query:
        if entry.covers(mark.span):
            for name in _INHERITED_COLUMNS:
                if name in entry.row:
                    row[name] = entry.row[name]
            break

    if region.source:
        row["source"] = region.source
    return LABELS.with_version(row)
