"""These functions read a user's own table of predictions, which often holds the labels too.

Taking the labels for the predictions would score 100. So columns are told apart by their names,
and a table in which that leaves a doubt is refused.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers import Rows, cells
from video_opd.data.readers.columns import match_columns
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.grounding.answers import parse_spans
from video_opd.grounding.spans import Span, iou
from video_opd.inference.prediction import Prediction
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

# Columns whose names have a marker word such as "pred" or "gt", each with the rest of its name.
# That is "start" for pred_start, and empty for a column that holds a whole answer.
MarkedColumns = dict[str, str]

# The marker words, as alternatives of a regular expression.
_PREDICTION_WORDS = "prediction|predicted|pred|guessed|guess"
_WEAK_PREDICTION_WORDS = (
    "model|hypothesis|hyp|estimated?|est|output|response|completion|generated|generation"
)
_LABEL_WORDS = "gt|groundtruth|true|truth|gold|label|target|reference|ref|solution|actual|expected"

_TIME_FIELDS = {"start", "end", "spans"}

# Beside a marker word, these still name a whole answer, as in model_output or raw_prediction.
_ANSWER_WORDS = ("", "answer", "text", "output", "response", "model", "raw")

# A name that could be one edge of a span, such as my_start or t1. "Gender" is not one.
_EDGE_NAME = re.compile(r"start|begin|end(?!e)|stop|t[012]$")

# Text that can look like a span to the parser, and is none.
_NAME_OR_DATE = re.compile(
    r"""
      [^\s/_]*+ [/_] \S*       # one word with a slash or an underscore: clip_1-2
    | \S* \.[a-z]\w+           # a file's name: 1-2.mp4
    | \d{4}-\d\d-\d\d .*       # 2026-01-05
    | \d\d?-\d\d?-\d{4} .*     # 5-1-2026
    """,
    re.VERBOSE,
)

_ROWS_TO_RECOGNISE = 100
_MAX_CELL_LENGTH = 10_000  # the characters that are searched for spans
_MIN_IOU_OF_SAME_SPAN = 0.9  # which leaves room for rounding


@dataclass(frozen=True)
class _Layout:
    """Where a table has its predictions and its labels."""

    predicted: MarkedColumns  # if there are none, the plain start and end are the prediction
    labels: MarkedColumns
    decimal_mark: str | None


def table_predictions(path: Path, table: Rows) -> tuple[list[Prediction], list[str]]:
    """Return the table's predictions, and why each of its other rows cannot be read."""
    first_rows = list(islice(table.rows, _ROWS_TO_RECOGNISE))
    readable_rows = []
    for _, row in first_rows:
        if isinstance(row, dict):
            readable_rows.append(row)
    layout = _recognise_layout(path, readable_rows, table.mark)

    predictions = []
    faults = []
    for line, row in chain(first_rows, table.rows):
        # The reader gives text in the place of a row that it could not read.
        if isinstance(row, str):
            faults.append(f"line {line}: {row}")
            continue
        try:
            predictions.append(_read_row(row, layout))
        except cells.RecordError as error:
            faults.append(f"line {line}: {error}")

    # Plain times that mostly say what the answer says were parsed from it, and are no labels.
    if not layout.labels and _labels_repeat_answers(predictions):
        for index, prediction in enumerate(predictions):
            predictions[index] = replace(prediction, sample=_without_label(prediction.sample))
    return predictions, faults


def predicted_columns(rows: Sequence[JsonObject]) -> MarkedColumns:
    """Return the columns whose names say that they hold predictions."""
    names = _column_names(rows)
    columns = _marked_columns(names, _PREDICTION_WORDS)
    if columns:
        return columns

    for name, rest in _marked_columns(names, _WEAK_PREDICTION_WORDS).items():
        # A model's name, such as qwen-2-7b, can look like a span.
        if normalize_column_name(name) == "model":
            continue
        # A name such as `output` counts only if there are times under it.
        if rest or _column_has_spans(rows, name):
            columns[name] = rest
    return columns


def refuse_two_readings(path: Path, rows: Sequence[JsonObject]) -> None:
    """Raise if rows in our own shape leave a doubt about which field is the prediction."""
    _refuse_unknown_spans(path, rows, ["answer", "spans"])

    # In our own files, `spans` is what `answer` says. Where it is not, one of them is the label.
    disagreements = []
    for row in rows:
        listed_spans = _spans_in(row.get("spans"))
        answer_spans = _spans_in(row.get("answer"))
        if listed_spans and answer_spans:
            disagreements.append(not _begin_alike(listed_spans, answer_spans))

    if _mostly(disagreements):
        raise UserError(
            f"In {path}, answer and spans disagree. Name the one that is predicted prediction."
        )


def without_confidences(value: Any) -> Any:
    """Return a list of spans with each [start, end, confidence] cut to [start, end]."""
    if not isinstance(value, list):
        return value

    spans = []
    for span in value:
        has_confidence = isinstance(span, list) and len(span) == 3
        spans.append(span[:2] if has_confidence else span)
    return spans


def _recognise_layout(path: Path, rows: Sequence[JsonObject], decimal_mark: str | None) -> _Layout:
    names = _column_names(rows)
    predicted = predicted_columns(rows)

    # "Answer" can be the true one too, so it is the prediction only if nothing else could be.
    if not predicted:
        for name in names:
            if normalize_column_name(name) in ("answer", "answers"):
                predicted[name] = ""
        _refuse_unknown_spans(path, rows, predicted)
    return _Layout(predicted, _marked_columns(names, _LABEL_WORDS), decimal_mark)


def _marked_columns(names: Iterable[str], words: str) -> MarkedColumns:
    """Return the columns of times or answers whose names begin or end with one of the words."""
    # The word comes first and may be a plural by itself (predstart, guesses), or last (startpred).
    pattern = re.compile(rf"(?:{words})(?:e?s$)?(?P<after>.*)|(?P<before>.*?)(?:{words})s?")

    columns = {}
    for name in names:
        match = pattern.fullmatch(normalize_column_name(name))
        if match is None:
            continue

        rest = match["after"] or match["before"] or ""
        named_fields = match_columns((rest,)).keys()
        if _TIME_FIELDS & named_fields:
            columns[name] = rest
        elif rest in _ANSWER_WORDS:
            columns[name] = ""
    return columns


def _refuse_unknown_spans(
    path: Path, rows: Sequence[JsonObject], answer_columns: Collection[str]
) -> None:
    """Raise if a column that means nothing to us holds spans, which may be the predictions."""
    names = _column_names(rows)

    label_columns = _marked_columns(names, _LABEL_WORDS)

    # A prompt often shows a span as an example.
    known_names = {*answer_columns, *label_columns, "prompt", "instruction"}

    span_columns = []
    edge_columns = []
    for name in names:
        if name in known_names or match_columns((name,)):
            continue

        has_own_spans = [_has_spans_of_its_own(row, name, answer_columns) for row in rows]
        if _mostly(has_own_spans):
            span_columns.append(name)
        if _EDGE_NAME.search(normalize_column_name(name)):
            edge_columns.append(name)

    # It takes two edges to make a span.
    if len(edge_columns) > 1:
        span_columns += edge_columns
    if span_columns:
        quoted_names = " and ".join(repr(name) for name in span_columns)
        raise UserError(
            f"{path} has spans under {quoted_names} too, so which are the predictions? "
            "Name those prediction, or pred_start and pred_end; "
            "or name the labels gt_spans, or gt_start and gt_end."
        )


def _has_spans_of_its_own(row: JsonObject, column: str, answer_columns: Collection[str]) -> bool:
    """Return whether a cell holds spans that do not just repeat the row's answer."""
    spans = _spans_in(row.get(column))
    if not spans:
        return False

    # A column such as `reasoning` often repeats the answer, and does no harm.
    for answer_column in answer_columns:
        answer_spans = _spans_in(row.get(answer_column))
        if _begin_alike(spans, answer_spans):
            return False
    return True


def _read_row(row: JsonObject, layout: _Layout) -> Prediction:
    """Return a row's prediction, whose sample has the row's label if it holds one."""
    other_cells = dict(row)
    for name in layout.predicted:
        other_cells.pop(name, None)
    sample = sample_from_row(other_cells, layout.decimal_mark)

    # With no column marked as predicted, the plain start and end are the prediction.
    if not layout.predicted:
        return _prediction_from_label(_without_label(sample), sample)

    # Marked times are read as a label would be: under their plain names, beside the video, the
    # query and the frame rate. That gives them the same units and clock formats.
    context = {}
    for field, column in match_columns(tuple(other_cells)).items():
        if field not in _TIME_FIELDS:
            context[column.name] = other_cells[column.name]

    label_times = _time_cells(row, layout.labels)
    if label_times:
        sample = sample_from_row(context | label_times, layout.decimal_mark)

    predicted_times = _time_cells(row, layout.predicted)
    if not predicted_times:
        # Then every predicted column holds a whole answer, and the first counts.
        answer_column = next(iter(layout.predicted))
        answer = row.get(answer_column)
        if not isinstance(answer, list | dict):
            return Prediction.from_text(sample, cells.name(answer))
        predicted_times = {"spans": answer}

    for name, value in predicted_times.items():
        predicted_times[name] = without_confidences(value)
    parsed = sample_from_row(context | predicted_times, layout.decimal_mark)
    return _prediction_from_label(sample, parsed)


def _time_cells(row: JsonObject, columns: MarkedColumns) -> JsonObject:
    """Return the cells of the columns that hold times, under their names without the marker."""
    # {"pred_start": 2, "pred_text": "..."} gives {"start": 2}.
    times = {}
    for name, rest in columns.items():
        if rest:
            times[rest] = row.get(name)
    return times


def _prediction_from_label(sample: Sample, parsed: Sample) -> Prediction:
    """Return the prediction for `sample` that was read as the label of `parsed`."""
    spans = parsed.spans if parsed.labelled else None
    return Prediction.from_spans(sample, spans)


def _without_label(sample: Sample) -> Sample:
    return replace(sample, spans=(), absent=False)


def _labels_repeat_answers(predictions: Sequence[Prediction]) -> bool:
    agreements = []
    for prediction in predictions:
        if prediction.sample.spans:
            agreements.append(_begin_alike(prediction.spans, prediction.sample.spans))
    return _mostly(agreements)


def _column_has_spans(rows: Sequence[JsonObject], name: str) -> bool:
    return any(_spans_in(row.get(name)) for row in rows)


def _spans_in(cell: object) -> list[Span]:
    """Return the spans that a cell holds, if it is read as a model's answer."""
    if not isinstance(cell, str | list | dict):
        return []
    text = str(cell)[:_MAX_CELL_LENGTH]
    if _NAME_OR_DATE.fullmatch(text):
        return []
    return parse_spans(text)


def _begin_alike(spans: Sequence[Span], other_spans: Sequence[Span]) -> bool:
    """Return whether two lists begin with the same span, or nearly."""
    if not (spans and other_spans):
        return False
    span = spans[0]
    other_span = other_spans[0]

    # A span of no length has no IoU, even with itself.
    if span == other_span:
        return True
    return iou(span, other_span) > _MIN_IOU_OF_SAME_SPAN


def _mostly(facts: Sequence[bool]) -> bool:
    """Return whether more than half are true."""
    return 2 * sum(facts) > len(facts)


def _column_names(rows: Sequence[JsonObject]) -> list[str]:
    """Return the names that any row has, in the order of their first appearance."""
    return list(dict.fromkeys(chain.from_iterable(rows)))
