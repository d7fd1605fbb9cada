"""A row becomes a sample here. Every format turns its records into such rows."""

import re

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow
from video_opd.data.readers.cells import RecordError
from video_opd.data.readers.columns import match_columns
from video_opd.data.readers.own_rows import (
    OwnRow,
    own_columns,
    parse_confidence,
    show_window,
    widen_to_label,
    without_formula_guard,
)
from video_opd.data.samples import MAX_QUERY, Sample
from video_opd.grounding.spans import Span

# A scheme and its slashes, as in "https://".
_URL_START = re.compile(r"\w{2,10}://")

_LABEL_FIELDS = ("start", "end", "spans", "event_length")


def sample_from_row(
    row: AnnotationRow, mark: str | None = None, *, zeros_are_none: bool = False
) -> Sample:
    """Return a row's sample. If a value is faulty, it has what was read, and its first problem.

    `mark` holds the file's decimal marks, if known. With `zeros_are_none`, the spans [[0, 0]] say
    that the query does not occur. `edits.apply_edits` finishes the rows of a file that we wrote.
    """
    parser = _RowParser(row, mark)
    try:
        # The label comes after the frame rate, since its times may count frames.
        parser.read_video_and_query()
        parser.read_metadata()
        parser.read_clip()
        parser.read_label(zeros_are_none=zeros_are_none)
        parser.read_labeller()
        _validate(parser.sample)
        parser.read_window()
    except RecordError as error:
        parser.sample.problem = str(error)
        parser.keep_faulty_cells()
    return parser.sample


class _RowParser:
    """It fills in a sample from a row, step by step."""

    __slots__ = ("_columns", "_filled", "_mark", "_own", "_row", "sample")

    def __init__(self, row: AnnotationRow, mark: str | None) -> None:
        self.sample = Sample("", "")
        self._own = None
        if own_columns(tuple(row)):
            self._own = OwnRow(row, mark)
            self.sample.own_cells = self._own.cells
            self.sample.in_label_file = self._own.is_in_label_file
            self.sample.decision = self._own.decision
            row = self._own.with_one_label()

        self._row = row
        self._mark = mark
        self._columns = match_columns(tuple(row))

        # The cells that are not blank, by their fields.
        self._filled = {}
        for field, column in self._columns.items():
            value = row[column.name]
            if not cells.is_blank(value):
                self._filled[field] = value

    def read_video_and_query(self) -> None:
        """Read what is asked."""
        # These are taken even if they look blank, because a query may well be "None".
        if "video" in self._columns:
            self.sample.video = cells.name(self._cell("video"))
        if "query" in self._columns:
            self.sample.query = cells.text(self._cell("query"))

        # A row that a person added to our table has a video, and no video_path.
        if self._own:
            is_blank = "video" not in self._filled and "video_path" in self._own.cells.columns
            if is_blank:
                self.sample.video = self._own.cells.video
            if "labelled_by" in self._columns or self.sample.in_label_file:
                self.sample.video = without_formula_guard(self.sample.video)
                self.sample.query = without_formula_guard(self.sample.query)

    def read_metadata(self) -> None:
        """Read the optional fields, which never make a sample faulty."""
        sample = self.sample
        filled = self._filled

        if "source" in filled:
            sample.source = self._optional_name("source") or ""
        if "id" in filled:
            sample.id = self._optional_name("id")
        if "published_set" in filled:
            sample.published = str(filled["published_set"]).lower() in ("true", "1")
        if "best_of" in filled:
            best_of = self._optional_number("best_of") or 1
            sample.best_of = max(1, int(best_of))

        if "fps" in filled:
            sample.frame_rate = _if_positive(self._optional_number("fps", mark=self._mark))
        if "duration" in filled:
            # A duration that counts frames has no unit, and is not read.
            unit = self._columns["duration"].unit
            if unit:
                sample.duration = _if_positive(self._optional_number("duration", unit, self._mark))

    def read_clip(self) -> None:
        """Read the part of the video that the model sees, whose length is then the duration."""
        clip = self._span("clip_start", "clip_end")
        if clip:
            _validate_span(clip, "the clip")
            self.sample.clip = clip
            self.sample.duration = round(clip.end - clip.start, 6)

    def read_label(self, *, zeros_are_none: bool) -> None:
        """Read the spans, or that the query does not occur. A row may have neither."""
        sample = self.sample
        if self._says_absent():
            sample.absent = True
            return

        # A start, with its end or its length, overrules a column of spans.
        spans = self._spans_from_starts()
        if spans:
            sample.spans = spans
        elif "spans" in self._filled:
            sample.spans = cells.windows(self._filled["spans"], self._unit("spans"), self._mark)
            if zeros_are_none and sample.spans == (Span(0, 0),):
                sample.spans = ()
                sample.absent = True
        else:
            sample.spans = self._nested_spans()

    def read_labeller(self) -> None:
        """Read who made the label. The files that say so are those that we wrote."""
        sample = self.sample
        if self._own:
            self._own.read_labeller(sample)

        # Another tool's table may give a confidence too, and name no model.
        if sample.labelled and sample.confidence is None and "confidence" in self._filled:
            sample.stated_confidence = parse_confidence(self._filled["confidence"])

    def read_window(self) -> None:
        """Read the part of the video that the model sees, in a row that has the player's times."""
        if not self._own:
            return

        window = self._own.window()
        if window and self.sample.clip:
            raise RecordError("there is a clip_start and a shown_from too; empty one or the other")
        self._own.cells.window = window or self.sample.clip
        if not window:
            return

        _validate_span(window, "the window")
        show_window(self.sample, window)

        # A label that we wrote may end after its window, and widens it only once it is edited.
        starts_early = any(span.start < 0 for span in self.sample.spans)
        if starts_early or not self._own.cells.stamp:
            widen_to_label(self.sample)

    def keep_faulty_cells(self) -> None:
        """Keep what the sample lacks of its row, so that `label` can write the row again."""
        sample = self.sample
        kept = self._own.window_cells() if self._own else {}
        if "query" in self._filled and not sample.query:
            kept["query"] = str(self._filled["query"])

        if not sample.clip:
            kept |= self._time_cells(("clip_start", "clip_end"), offset=0.0)
        if not sample.labelled:
            clip_start = sample.clip.start if sample.clip else 0.0
            kept |= self._time_cells(_LABEL_FIELDS, offset=clip_start)
        sample.faulty_cells = kept

    def _time_cells(self, fields: tuple[str, ...], offset: float) -> dict[str, object]:
        """Return the fields' filled cells: in seconds where they can be read, and else as text."""
        times: dict[str, object] = {}
        for field in fields:
            if field not in self._filled:
                continue
            try:
                seconds = cells.time(self._filled[field], self._unit(field), self._mark)
            except RecordError:
                times[field] = str(self._filled[field])
                continue

            # A length is the same wherever the clip starts.
            if field == "event_length":
                times[field] = seconds
            else:
                times[field] = round(seconds + offset, 6)
        return times

    def _says_absent(self) -> bool:
        """Return whether one of the label's cells says "none", and no other holds anything."""
        is_absent = False
        for field in ("start", "end", "spans"):
            if field not in self._columns:
                continue
            if cells.says_none(self._cell(field)):
                is_absent = True
            elif field in self._filled:
                return False
        return is_absent

    def _spans_from_starts(self) -> tuple[Span, ...]:
        """Return the spans that the start column gives, with the end or with the event's length."""
        # A list in each of the two cells: [1, 5] and [2, 9].
        starts = self._filled.get("start")
        ends = self._filled.get("end")
        if isinstance(starts, list) and isinstance(ends, list):
            if len(starts) != len(ends):
                raise RecordError("there are not as many starts as ends")
            pairs = [list(pair) for pair in zip(starts, ends, strict=True)]
            return cells.windows(pairs, self._unit("start"), self._mark)

        # A start and a length.
        if "event_length" in self._columns and "end" not in self._columns:
            start_and_length = self._span("start", "event_length")
            if not start_and_length:
                return ()
            start, length = start_and_length
            return (Span(start, round(start + length, 9)),)

        # A start and an end.
        span = self._span("start", "end")
        if not span:
            return ()

        # We never write both, so someone corrected our file by hand, and either may be the label.
        is_ours = "labelled_by" in self._columns or self.sample.in_label_file
        if is_ours and self._has_spans_label():
            raise RecordError("there is a start and an end, and spans too; empty one or the other")
        return (span,)

    def _has_spans_label(self) -> bool:
        if "spans" not in self._columns:
            return False
        return bool(self._filled.get("spans")) or cells.says_none(self._cell("spans"))

    def _nested_spans(self) -> tuple[Span, ...]:
        """Return the span of the first cell, under any name, like {"start": 1, "end": 2}."""
        for value in self._row.values():
            if isinstance(value, dict) and "start" in value and "end" in value:
                return cells.windows(value, 1.0, self._mark)
        return ()

    def _span(self, start_field: str, end_field: str) -> Span | None:
        """Return the times of two fields, or None if both are blank. Raise if only one is."""
        start = self._filled.get(start_field)
        end = self._filled.get(end_field)
        if start is None and end is None:
            return None
        if start is None or end is None:
            blank_field = end_field if end is None else start_field
            raise RecordError(f"the {blank_field.replace('_', ' ')} is missing")

        start_seconds = cells.time(start, self._unit(start_field), self._mark)
        end_seconds = cells.time(end, self._unit(end_field), self._mark)
        return Span(start_seconds, end_seconds)

    def _unit(self, field: str) -> float:
        """Return the seconds in one unit of a field's column."""
        column = self._columns[field]
        if column.unit is not None:
            return column.unit

        if not self.sample.frame_rate:
            raise RecordError(
                f"{column.name!r} counts frames, which needs an fps column, or --columns fps=RATE"
            )
        return 1 / self.sample.frame_rate

    def _cell(self, field: str) -> object:
        return self._row[self._columns[field].name]

    # A column that only shares its name with an optional field must not cost the sample, so these
    # two give None for what they cannot read.
    def _optional_name(self, field: str) -> str | None:
        if field not in self._filled:
            return None
        try:
            return cells.name(self._filled[field])
        except RecordError:
            return None

    def _optional_number(
        self, field: str, unit: float = 1.0, mark: str | None = None
    ) -> float | None:
        if field not in self._filled:
            return None
        try:
            return cells.time(self._filled[field], unit, mark)
        except RecordError:
            return None


def _if_positive(number: float | None) -> float | None:
    if number is not None and number > 0:
        return number
    return None


def _validate(sample: Sample) -> None:
    """Raise if a sample cannot be put to a model, or has a label that makes no sense."""
    if not sample.video:
        raise RecordError("the video is missing")
    if not sample.query:
        raise RecordError("the query is missing")

    query_length = len(sample.query)
    if query_length > MAX_QUERY:
        # An evaluation still counts a faulty sample, so the query must not stay in it.
        sample.query = ""
        raise RecordError(f"the query has {query_length:,} characters; the limit is {MAX_QUERY:,}")

    if _URL_START.match(sample.video):
        raise RecordError("the video is a URL; download it, since nothing is fetched")
    for span in sample.spans:
        _validate_span(span, "the label")


def _validate_span(span: Span, subject: str) -> None:
    if span.start >= span.end:
        raise RecordError(
            f"{subject} starts at {span.start:g} s, which is not before its end at {span.end:g} s"
        )
    if span.start < 0:
        raise RecordError(f"{subject} starts at {span.start:g} s, before the video does")
