"""These functions read the cells that only the files written by `label` and `split` have."""

import re
import unicodedata
from functools import lru_cache

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow
from video_opd.data.readers.cells import RecordError
from video_opd.data.samples import ReviewDecision, Sample, Spans, normalize_column_name, shift_spans
from video_opd.data.stamps import (
    DECISION_COLUMN,
    STAMP_COLUMN,
    UNREAD_COLUMN,
    WINDOW_COLUMNS,
    OwnCells,
    Stamp,
)
from video_opd.grounding.spans import Span, hull, overlaps_any

# A file with none of these columns is not ours.
_TELLING_COLUMNS = ("labelled_by", "format_version", STAMP_COLUMN, DECISION_COLUMN, *WINDOW_COLUMNS)
_OTHER_COLUMNS = ("video", "video_path", "start", "end", "spans", "confidence", UNREAD_COLUMN)
_OWN_NAMES = (*_TELLING_COLUMNS, *_OTHER_COLUMNS)
_NAME_OF_SPELLING = {normalize_column_name(name): name for name in _OWN_NAMES}
_NAME_OF_SPELLING["labeledby"] = "labelled_by"

# The apostrophe that we write before "=", "-", "+" or "@", or a spreadsheet would see a formula.
_FORMULA_GUARD = re.compile(r"^'(?=[-=+@])")

# What programs write for a missing number. A dash is not among them: it can be a formatted zero.
_NO_NUMBER = {"", "none", "nan", "na", "null"}

_MAX_ROUNDING_SECONDS = 0.5


class OwnRow:
    """A row that may be in our own format, with its cells under our names for them."""

    def __init__(self, row: AnnotationRow, mark: str | None) -> None:
        self._row = row
        self._mark = mark
        self._columns = own_columns(tuple(row))

        # A table has the stamp twice, so that either column can be deleted.
        stamp = Stamp.from_text(self._cell(STAMP_COLUMN))
        self._labellers_stamp = Stamp.from_text(self._cell("labelled_by"))
        self.cells = OwnCells(
            columns=frozenset(self._columns),
            video=without_formula_guard(self._name("video")),
            video_path=self._name("video_path"),
            stamp=stamp or self._labellers_stamp,
            is_versioned=str(self._cell("format_version")).isdigit(),
        )

    @property
    def is_in_label_file(self) -> bool:
        """Whether `label` wrote the row, or a person added it to a table that `label` wrote."""
        has_label_columns = STAMP_COLUMN in self._columns or WINDOW_COLUMNS[0] in self._columns
        return has_label_columns or self.cells.stamp is not None

    @property
    def decision(self) -> ReviewDecision | None:
        """What a person decided about the row in a review, if anything."""
        try:
            return ReviewDecision(self._name(DECISION_COLUMN).lower())
        except ValueError:
            return None

    def with_one_label(self) -> AnnotationRow:
        """Return the row without the label that we wrote, if a person typed another beside it."""
        stamp = self.cells.stamp
        if stamp is None or stamp.label is None:
            return self._row

        has_spans = self._holds_label("spans")
        has_times = self._holds_label("start") or self._holds_label("end")
        if has_spans and has_times:
            return self._without_written_label(stamp.label)

        # One "none" is enough, typed over either of the two times.
        if stamp.label and (self._says_none("start") or self._says_none("end")):
            return self._with_cells(start="none", end="none")
        return self._row

    def _without_written_label(self, label: Spans) -> AnnotationRow:
        """Return a row that has two labels without the one that we wrote, if either is that."""
        if self._spans_cell_is(label):
            return self._with_cells(spans=None)
        if self._times_are_near(label):
            return self._with_cells(start=None, end=None)
        return self._row

    def read_labeller(self, sample: Sample) -> None:
        """Read who made the label, how sure a model was of it, and what it could not see."""
        if self._labellers_stamp:
            sample.labelled_by = self._labellers_stamp.model
        elif not cells.is_blank(self._cell("labelled_by")):
            sample.labelled_by = self._name("labelled_by")

        stamp = self.cells.stamp
        if sample.labelled and (sample.by_model or (stamp and stamp.model)):
            sample.confidence = self._confidence()

        if sample.in_label_file or sample.by_model:
            sample.unread = self._spans(UNREAD_COLUMN) or ()

    def window(self) -> Span | None:
        """Return the part of the video that the model sees, if the row has one."""
        start, end = map(self._cell, WINDOW_COLUMNS)
        if cells.is_blank(start) and cells.is_blank(end):
            return None
        if cells.is_blank(start) or cells.is_blank(end):
            raise RecordError("only one of shown_from and shown_to is filled; fill both or neither")
        return Span(cells.time(start, mark=self._mark), cells.time(end, mark=self._mark))

    def window_cells(self) -> dict[str, object]:
        """Return the window's cells as they stand, without the blank ones."""
        filled: dict[str, object] = {}
        for name in WINDOW_COLUMNS:
            value = self._cell(name)
            if not cells.is_blank(value):
                filled[name] = str(value)
        return filled

    def _confidence(self) -> float | None:
        written = _plain_text(self._cell("confidence"))
        confidence = parse_confidence(written)
        if confidence is None and written.lower() not in _NO_NUMBER:
            self.cells.unreadable_confidence = written
        return confidence

    def _holds_label(self, name: str) -> bool:
        return self._says_none(name) or not cells.is_blank(self._cell(name))

    def _says_none(self, name: str) -> bool:
        # Some programs save every empty cell as N/A, which must not overrule a label.
        value = self._cell(name)
        return cells.says_none(value) and str(value).strip().lower() != "n/a"

    def _spans_cell_is(self, label: Spans) -> bool:
        if self._says_none("spans"):
            return not label
        return self._spans("spans") == label

    def _times_are_near(self, label: Spans) -> bool:
        """Return whether start and end still hold the label, though they may have been rounded."""
        if len(label) != 1:
            return not label and self._says_none("start") and self._says_none("end")
        try:
            start = cells.time(self._cell("start"), mark=self._mark)
            end = cells.time(self._cell("end"), mark=self._mark)
        except RecordError:
            return False

        (written,) = label
        start_error = abs(start - written.start)
        end_error = abs(end - written.end)
        return max(start_error, end_error) <= _MAX_ROUNDING_SECONDS

    def _with_cells(self, **values: object) -> AnnotationRow:
        row = dict(self._row)
        for name, value in values.items():
            if name in self._columns:
                row[self._columns[name]] = value
        return row

    def _cell(self, name: str) -> object:
        if name not in self._columns:
            return None
        return self._row[self._columns[name]]

    # A user's column may only share its name with one of ours, so these two never raise.
    def _name(self, name: str) -> str:
        if cells.is_blank(self._cell(name)):
            return ""
        try:
            return cells.name(self._cell(name))
        except RecordError:
            return ""

    def _spans(self, name: str) -> Spans | None:
        if cells.is_blank(self._cell(name)):
            return None
        try:
            return cells.windows(self._cell(name), mark=self._mark)
        except RecordError:
            return None


# Every row asks, and nearly all rows of a file have the same names.
@lru_cache(maxsize=256)
def own_columns(header: tuple[str, ...]) -> dict[str, str]:
    """Return the header's columns by our names for them, or nothing if the row cannot be ours."""
    columns = {}
    for column in header:
        name = _NAME_OF_SPELLING.get(normalize_column_name(column))
        if name:
            columns[name] = column

    if columns.keys().isdisjoint(_TELLING_COLUMNS):
        return {}
    return columns


def parse_confidence(cell: object) -> float | None:
    """Return a number from 0 to 1, which may be written as a percentage, or else None."""
    written = _plain_text(cell)

    # A confidence has no thousands, so a comma is a decimal mark.
    number = written.removeprefix("'").removesuffix("%").replace(",", ".")
    try:
        confidence = float(number)
    except ValueError:
        return None

    if written.endswith("%"):
        confidence = round(confidence / 100, 9)
    return confidence if 0 <= confidence <= 1 else None


def _plain_text(cell: object) -> str:
    # NFKC turns wide digits and non-breaking spaces into plain ones.
    return unicodedata.normalize("NFKC", str(cell)).strip()


def without_formula_guard(text: str) -> str:
    """Return a cell's text without the apostrophe that kept it from being a formula."""
    return _FORMULA_GUARD.sub("", text)


def show_window(sample: Sample, window: Span | None) -> None:
    """Make the window the sample's clip, and leave its label at the same place in the video."""
    spans = sample.label_in_video or ()
    offset = window.start if window else 0.0

    sample.spans = shift_spans(spans, -offset)
    sample.clip = window
    sample.duration = round(window.length, 6) if window else None


def widen_to_label(sample: Sample) -> None:
    """Widen the sample's clip to hold its label. If they lie apart, the whole video is shown."""
    spans = sample.label_in_video
    if not (sample.clip and spans):
        return

    if overlaps_any(sample.clip, spans):
        show_window(sample, hull([sample.clip, *spans]))
    else:
        show_window(sample, None)
