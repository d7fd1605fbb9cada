"""What a person changed in a file that we wrote is found here, and made that person's label.

It takes the whole file: only the other rows tell a rounded column from a corrected time, a deleted
column from an emptied cell, and where the video of an added row lies.
"""

import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from video_opd.data.readers.edited_videos import read_video_cells
from video_opd.data.readers.own_rows import show_window, widen_to_label
from video_opd.data.samples import MIN_CONFIDENCE, ReviewDecision, Sample, shift_spans
from video_opd.data.stamps import WINDOW_COLUMNS, OwnCells, Stamp, hash_of_question
from video_opd.grounding.spans import Span

_MAX_DECIMALS = 3  # a change of less than a millisecond is none
_FLOAT_NOISE = 1e-9

_LABEL_COLUMNS = ("start", "end")


class _Number(NamedTuple):
    """A time or a confidence, as the file has it and as it was written."""

    current: float
    written: float

    @property
    def decimals(self) -> int:
        """How many decimals the file's value has."""
        for decimals in range(_MAX_DECIMALS):
            if abs(round(self.current, decimals) - self.current) < _FLOAT_NOISE:
                return decimals
        return _MAX_DECIMALS

    def is_rounding(self, column_decimals: int = 0) -> bool:
        """Return whether rounding explains the file's value, in a column with so many decimals."""
        decimals = max(self.decimals, column_decimals)
        max_error = 0.5 / 10**decimals + _FLOAT_NOISE
        return abs(self.current - self.written) <= max_error


class _StampedRow(NamedTuple):
    sample: Sample
    cells: OwnCells
    stamp: Stamp


def apply_edits(samples: Sequence[Sample]) -> None:
    """Give each of one file's samples the video that its row names, and its true labeller."""
    file_columns: set[str] = set()
    rows = []
    for sample in samples:
        cells = sample.own_cells
        if cells:
            file_columns |= cells.columns
            if cells.stamp:
                rows.append(_StampedRow(sample, cells, cells.stamp))
    if not file_columns:
        return

    read_video_cells(samples)
    for row in rows:
        _restore_deleted_columns(row, file_columns)

    decimals = _decimals_of_columns(rows)
    for row in rows:
        if _is_edited(row, decimals):
            _mark_as_human_labelled(row.sample)
        else:
            _restore_confidence(row)

    for sample in samples:
        _check_confidence(sample)
        _check_decision(sample)
        sample.own_cells = None


def _restore_deleted_columns(row: _StampedRow, file_columns: set[str]) -> None:
    """Take from the stamp what the row has lost only because a whole column is gone."""
    sample, cells, stamp = row
    if "labelled_by" not in file_columns:
        sample.labelled_by = stamp.model
    if sample.problem:
        return

    had_several_spans = stamp.label is not None and len(stamp.label) > 1
    if had_several_spans and "spans" not in file_columns and not sample.labelled:
        offset = sample.clip.start if sample.clip else 0.0
        sample.spans = shift_spans(stamp.label or (), -offset)

    if stamp.window and not sample.clip and file_columns.isdisjoint(WINDOW_COLUMNS):
        cells.window = stamp.window
        show_window(sample, stamp.window)


def _decimals_of_columns(rows: Sequence[_StampedRow]) -> dict[str, int]:
    """Return how many decimals each column of times has kept.

    A spreadsheet rounds a whole column. So 24.5 that became 25 was rounded if no time in its column
    has a decimal left, and was typed otherwise.
    """
    times_by_column: dict[str, list[_Number]] = defaultdict(list)
    for sample, cells, stamp in rows:
        # Several spans are text in one cell, which says nothing of how numbers were saved.
        label = sample.label_in_video
        if label and stamp.label and len(label) == len(stamp.label) == 1:
            _add_times(times_by_column, _LABEL_COLUMNS, label[0], stamp.label[0])
        if cells.window and stamp.window:
            _add_times(times_by_column, WINDOW_COLUMNS, cells.window, stamp.window)

    decimals = {}
    for start_column, end_column in (_LABEL_COLUMNS, WINDOW_COLUMNS):
        both_columns = times_by_column[start_column] + times_by_column[end_column]
        for column in (start_column, end_column):
            # One altered cell is too little to say that its column alone was rounded.
            times = times_by_column[column]
            altered_count = sum(time.current != time.written for time in times)
            if altered_count < 2:
                times = both_columns
            decimals[column] = max((time.decimals for time in times), default=_MAX_DECIMALS)
    return decimals


def _add_times(
    times_by_column: Mapping[str, list[_Number]],
    columns: Sequence[str],
    current: Span,
    written: Span,
) -> None:
    """Add a span's two times to their columns, unless they were plainly typed."""
    for column, time in zip(columns, map(_Number, current, written), strict=True):
        if time.is_rounding():
            times_by_column[column].append(time)


def _is_edited(row: _StampedRow, decimals: Mapping[str, int]) -> bool:
    """Return whether the row differs from its stamp by more than saving it again can explain."""
    sample, cells, stamp = row
    question_hash = hash_of_question(cells.video or sample.video, sample.query)
    if question_hash != stamp.question_hash or cells.names_another_video:
        return True

    label = sample.label_in_video
    if (label is None) != (stamp.label is None):
        return True
    if not _are_same(label or (), stamp.label or (), _LABEL_COLUMNS, decimals):
        return True

    windows = [cells.window] if cells.window else []
    written_windows = [stamp.window] if stamp.window else []
    return not _are_same(windows, written_windows, WINDOW_COLUMNS, decimals)


def _are_same(
    current: Sequence[Span],
    written: Sequence[Span],
    columns: Sequence[str],
    decimals: Mapping[str, int],
) -> bool:
    if len(current) != len(written):
        return False

    for current_span, written_span in zip(current, written, strict=True):
        for column, time in zip(columns, map(_Number, current_span, written_span), strict=True):
            if not time.is_rounding(decimals[column]):
                return False
    return True


def _mark_as_human_labelled(sample: Sample) -> None:
    # A name that the person put there stays.
    if sample.by_model:
        sample.labelled_by = ""
    if sample.in_label_file and not sample.problem:
        widen_to_label(sample)


def _restore_confidence(row: _StampedRow) -> None:
    """Keep an unsure label unsure, if its confidence was deleted or rounded up to the threshold."""
    sample, _, stamp = row
    if not sample.labelled or stamp.confidence is None:
        return

    if sample.confidence is None:
        sample.confidence = stamp.confidence
        return

    was_unsure = stamp.confidence < MIN_CONFIDENCE
    has_reached_threshold = was_unsure and sample.confidence == MIN_CONFIDENCE
    if has_reached_threshold and _Number(sample.confidence, stamp.confidence).is_rounding():
        sample.confidence = stamp.confidence


def _check_decision(sample: Sample) -> None:
    """Take a span that was typed into a reviewed row as accepted, and refuse a bare rejection."""
    if sample.decision and sample.spans and not (sample.problem or sample.by_model):
        sample.decision = ReviewDecision.ACCEPTED

    # Without its stretch, a rejection would say none of the whole video.
    if sample.is_rejected_stretch and not (sample.clip or sample.problem):
        sample.problem = (
            "a rejection needs the stretch that it is about; fill shown_from and shown_to, "
            "or empty review_decision to say none of the whole video"
        )


def _check_confidence(sample: Sample) -> None:
    """Make a model's row faulty if its confidence cannot be read. A person's label has none."""
    if not sample.by_model:
        sample.confidence = None
        return

    written = sample.own_cells.unreadable_confidence if sample.own_cells else None
    if written and not sample.problem:
        sample.faulty_cells = {"confidence": written}
        sample.problem = (
            f"the confidence {reprlib.repr(written)} is not a number from 0 to 1; "
            "correct it, or empty labelled_by to make the label yours"
        )
