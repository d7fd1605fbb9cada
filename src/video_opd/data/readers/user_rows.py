"""A user's own file has no fixed format: its rows come under any names and in any nesting."""

import datetime
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow
from video_opd.data.readers.clock_times import with_plain_times
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.column_sources import position_of
from video_opd.data.readers.columns import (
    FILE_COLUMN,
    IMPLIED_COLUMNS,
    KEY_COLUMN,
    LABEL_FIELDS,
    field_of,
    match_columns,
)
from video_opd.data.readers.formats.chat_queries import without_prompt
from video_opd.data.readers.nesting import unnest
from video_opd.data.readers.row_filter import RowTest
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample
from video_opd.data.stamps import REVIEW_FORMAT_COLUMN, REVIEW_HISTORY_COLUMN
from video_opd.utils.files import JsonObject

# These are never among a sample's extra columns. The last four belong to the files that we write.
_DROPPED_COLUMNS = {
    "",
    *IMPLIED_COLUMNS,
    "format_version",
    "model_confidence",
    REVIEW_FORMAT_COLUMN,
    REVIEW_HISTORY_COLUMN,
}

# A spreadsheet stores a time as a part of a day, so 1:05 is 0.00075 once its format is lost.
_DAY_FRACTION_LENGTH = 0.016  # which is 23 minutes of a day, and less than a frame at 60 a second


@dataclass
class UserRowReader:
    """It turns the records of a user's own file into rows and samples."""

    overrides: ColumnOverrides
    file_video: str = ""  # the video that the file is named after
    video_column: str | None = None  # what stands in for the video where no column names it
    decimal_marks: str | None = None  # those that the file's times use
    event_length_column: str | None = None  # a column such as "duration", where it is the event's
    may_hold_prompts: bool = False  # whether a query may come wrapped in a model's prompt
    keeps: RowTest | None = None

    def rows(self, value: Any, key: str | None) -> list[AnnotationRow]:
        """Return the chosen rows of a record's value, with all of their columns."""
        rows = []
        for raw_row in self.raw_rows(value, key):
            if not isinstance(raw_row, dict):
                raise cells.RecordError("expected an object with video and query")
            if self.keeps is None or self.keeps(raw_row):
                row = self.standardize(raw_row)
                rows.append(with_plain_times(row, self.overrides.clock))
        return rows

    def samples(self, value: Any, key: str | None, *, keep_extra_columns: bool) -> Iterator[Sample]:
        """Yield the samples of a record's value."""
        for row in self.rows(value, key):
            sample = sample_from_row(row, self.decimal_marks, zeros_are_none=True)
            sample.problem = sample.problem or self._doubt_about(sample, row)
            if self.may_hold_prompts:
                sample.query = without_prompt(sample.query)
            if keep_extra_columns:
                sample.extra_columns = _extra_columns(row)
            yield sample

    def _doubt_about(self, sample: Sample, row: AnnotationRow) -> str | None:
        """Return why a label that can be read is probably not what its row means, if it is not."""
        return (
            _day_fraction_problem(sample)
            or _beyond_clip_problem(sample)
            or _second_label_problem(sample, row, self.decimal_marks)
        )

    def raw_rows(self, value: Any, key: str | None) -> list[Any]:
        """Return a record's rows, under the file's own names. A faulty one may be no object."""
        rows = unnest(value, self.overrides)

        implied_cells = {}
        if key is not None:
            implied_cells[KEY_COLUMN] = key
        if self.file_video:
            implied_cells[FILE_COLUMN] = self.file_video
        if not implied_cells:
            return rows

        full_rows = []
        for row in rows:
            if isinstance(row, dict):
                row = row | implied_cells
            full_rows.append(row)
        return full_rows

    def standardize(self, raw_row: JsonObject) -> AnnotationRow:
        """Return a row under the names that it is read by, with a video if anything names one."""
        row = self.overrides.apply(raw_row)
        if self.event_length_column in row:
            # "Duration (ms)" becomes "event Duration (ms)", and so keeps its unit.
            row = _rename(row, self.event_length_column, f"event {self.event_length_column}")

        if self.video_column in row and not has_video(row):
            row = row | {"video": row[self.video_column]}
        if "sample_fps" in row and _may_be_frames_without_rate(row):
            row = row | {"fps": row["sample_fps"]}
        return row


def has_video(row: AnnotationRow) -> bool:
    """Return whether a column names the video. A URL does not, since nothing is fetched."""
    column = match_columns(tuple(row)).get("video")
    if column is None:
        return False

    if column.spelling != "videourl":
        return True
    return "://" not in str(row[column.name])


def _may_be_frames_without_rate(row: AnnotationRow) -> bool:
    # For a video file, "sample_fps" is only how often some model is to look at it.
    columns = match_columns(tuple(row))
    if "fps" in columns or "video" not in columns:
        return False

    video = str(row[columns["video"].name])
    return not PurePath(video).suffix


def _day_fraction_problem(sample: Sample) -> str | None:
    for start, end in sample.spans:
        has_many_decimals = round(end, 2) != end
        if end < 1 and has_many_decimals and end - start < _DAY_FRACTION_LENGTH:
            return (
                f"the label lasts {1000 * (end - start):.2g} ms; if its cells are a spreadsheet's "
                "fractions of a day, format them as times"
            )
    return None


def _beyond_clip_problem(sample: Sample) -> str | None:
    # A published set's labels are scored as they are, even in the files that `split` makes of it.
    if sample.clip is None or sample.published or sample.in_label_file:
        return None

    for span in sample.spans:
        if span.start >= sample.clip.length:
            return (
                f"the label starts at {span.start:g} s of a clip of {sample.clip.length:g} s; "
                "count from the clip's start, or rename its columns to shown_from and shown_to"
            )
    return None


def _second_label_problem(sample: Sample, row: AnnotationRow, mark: str | None) -> str | None:
    """Return a problem if a start and an end have been read, and a list of spans says more."""
    # In a file that `label` wrote, the stamp has told which of the two a person typed.
    if sample.in_label_file:
        return None

    columns = match_columns(tuple(row))
    if not ("start" in columns and "spans" in columns and len(sample.spans) == 1):
        return None

    # A user's column may only share its name with that of spans.
    try:
        listed_spans = cells.windows(row[columns["spans"].name], mark=mark)
    except cells.RecordError:
        return None
    if len(listed_spans) > 1:
        return "there is a start and an end, and several spans too; empty one or the other"
    return None


def _rename(row: AnnotationRow, old_name: str, new_name: str) -> AnnotationRow:
    """Return a row with one column renamed, and all in their order."""
    renamed_row = {}
    for name, value in row.items():
        renamed_row[new_name if name == old_name else name] = value
    return renamed_row


def _extra_columns(row: AnnotationRow) -> dict[str, object]:
    """Return the row's plain values that its sample does not hold."""
    columns = match_columns(tuple(row))
    used_names = {column.name for column in columns.values()}

    extra_columns: dict[str, object] = {}
    for name, value in row.items():
        # A second column of times would rival the label when the row is written and read again.
        if name in used_names or name in _DROPPED_COLUMNS or field_of(name) in LABEL_FIELDS:
            continue
        if position_of(name) is not None:
            continue

        # Only what both JSON and CSV can hold is kept.
        is_finite_float = isinstance(value, float) and math.isfinite(value)
        if isinstance(value, datetime.date | datetime.time):
            extra_columns[name] = str(value)
        elif isinstance(value, str | int) or is_finite_float:
            extra_columns[name] = value
    return extra_columns
