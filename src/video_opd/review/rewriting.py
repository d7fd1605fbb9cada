"""What a decision does to a row. It replaces the cells of the label, and keeps all others."""

from dataclasses import replace

from video_opd.data import stamps
from video_opd.data.readers.columns import LABEL_FIELDS, field_of, match_columns
from video_opd.data.readers.own_rows import show_window, widen_to_label
from video_opd.data.samples import ReviewDecision, Sample, normalize_column_name
from video_opd.grounding.spans import Span
from video_opd.review.history import History
from video_opd.review.rows import Row, line_of
from video_opd.utils.files import JsonObject

# Besides the times, these say what a label means, who made it, and which footage it is about.
_FIELDS_OF_A_LABEL = (
    "clip_start",
    "clip_end",
    "duration",
    "best_of",
    "published_set",
    "labelled_by",
    "confidence",
)
_COLUMNS_OF_A_LABEL = (
    stamps.STAMP_COLUMN,
    stamps.PROBLEM_COLUMN,
    stamps.UNREAD_COLUMN,
    stamps.DECISION_COLUMN,
    *stamps.WINDOW_COLUMNS,
    "model_spans",
)


def accepted_label(
    row: Row, span: Span | None, stretch: Span | None, duration: float | None
) -> JsonObject:
    """Return the cells of a person's label: the span, or none if there is no span.

    The model is shown the `stretch`, or else the whole video, which lasts `duration`.
    """
    sample = _persons_sample(row, ReviewDecision.ACCEPTED)
    sample.spans = (span,) if span else ()
    sample.absent = span is None

    show_window(sample, stretch)
    widen_to_label(sample)
    if not sample.clip:
        sample.duration = duration
    return _label_of(sample)


def rejected_label(row: Row, span: Span) -> JsonObject:
    """Return the cells that say none of this span, and nothing of the rest of the video."""
    sample = _persons_sample(row, ReviewDecision.REJECTED)
    sample.absent = True
    show_window(sample, span)
    return _label_of(sample)


def left_out_label(row: Row) -> JsonObject:
    """Return the cells of a row that every command but a review passes over."""
    if row.sample.problem:
        return present_label(row) | {stamps.DECISION_COLUMN: ReviewDecision.LEFT_OUT}
    return _label_of(_persons_sample(row, ReviewDecision.LEFT_OUT))


def present_label(row: Row) -> JsonObject:
    """Return the cells of the row's label, so written that they need no other row to be read."""
    if row.sample.problem:
        return _label_cells(row.cells())
    return _label_of(replace(row.sample, video=row.name))


def with_label(row: Row, label: JsonObject, history: History | None) -> Row:
    """Return the row with these cells in the place of its label."""
    cells = row.cells()
    for name in _label_cells(cells):
        del cells[name]
    cells.pop(stamps.REVIEW_HISTORY_COLUMN, None)

    # The stamp vouches for these two, however a person has spelt their columns.
    sample = row.sample
    if sample.video and sample.query:
        question = {"video": row.name, "query": sample.query}
        if sample.path:
            question["video_path"] = str(sample.path.absolute())
        cells = _overlaid(question, cells)

    cells = cells | label
    if history:
        cells[stamps.REVIEW_HISTORY_COLUMN] = history.to_text()
    return Row.from_cells(cells, sample.path)


def with_history(row: Row, history: History) -> Row:
    """Return the row with another history, and with every other cell as it stands."""
    cells = row.cells() | {stamps.REVIEW_HISTORY_COLUMN: history.to_text()}
    return replace(row, line=line_of(cells), history=history)


def one_row_for_each_span(row: Row) -> list[Row]:
    """Return rows that mean together what this one does, so that each can be decided alone."""
    if len(row.spans) <= 1:
        return [row]

    rows = []
    for span in row.sample.spans:
        # The rows of a published set would not be joined again.
        sample = replace(row.sample, video=row.name, spans=(span,), published=False)
        rows.append(with_label(row, _label_of(sample), None))
    return rows


def _persons_sample(row: Row, decision: ReviewDecision) -> Sample:
    """Return the row's question with no label, and with nothing that a model said of it."""
    return Sample(row.name, row.sample.query, published=row.sample.published, decision=decision)


def _label_of(sample: Sample) -> JsonObject:
    return _label_cells(replace(sample, in_label_file=True).to_row())


def _label_cells(cells: JsonObject) -> JsonObject:
    """Return those of a row's cells that belong to its label."""
    columns = match_columns(tuple(cells))
    names = {columns[field].name for field in _FIELDS_OF_A_LABEL if field in columns}
    names.update(_COLUMNS_OF_A_LABEL)

    label = {}
    for name, value in cells.items():
        if name in names or field_of(name) in LABEL_FIELDS:
            label[name] = value
    return label


def _overlaid(first_cells: JsonObject, cells: JsonObject) -> JsonObject:
    """Return the first cells, and then those of the others that have other names."""
    taken_names = {normalize_column_name(name) for name in first_cells}

    overlaid = dict(first_cells)
    for name, value in cells.items():
        if normalize_column_name(name) not in taken_names:
            overlaid[name] = value
    return overlaid
