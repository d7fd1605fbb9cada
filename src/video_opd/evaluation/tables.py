"""A user's own table of predictions, which often holds the labels too. Taking one for the other would score 100."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers import Rows, cells
from video_opd.data.readers.columns import recognise
from video_opd.data.readers.rows import sample_from
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.grounding.answers import parse_spans
from video_opd.grounding.spans import Span, iou
from video_opd.inference.prediction import Prediction
from video_opd.utils.errors import UserError

Row = dict[str, Any]
Columns = dict[
    str, str
]  # for each name, what else it says: start, for pred_start; nothing, for text

_PREDICTED = "prediction|predicted|pred|guessed|guess"
_PERHAPS_PREDICTED = (
    "model|hypothesis|hyp|estimated?|est|output|response|completion|generated|generation"
)
_TRUE = "gt|groundtruth|true|truth|gold|label|target|reference|ref|solution|actual|expected"
_TIMES = {"start", "end", "spans"}
_ENOUGH_TO_TELL = 100  # rows


def table_predictions(path: Path, table: Rows) -> tuple[list[Prediction], list[str]]:
    """With why each other row cannot be read."""
    first = list(islice(table.rows, _ENOUGH_TO_TELL))
    sampled = [row for _, row in first if isinstance(row, dict)]
    guesses, labels = predicted_columns(sampled), _named(_names(sampled), _TRUE)
    if not guesses:
        guesses = {
            name: ""
            for name in _names(sampled)
            if normalize_column_name(name) in ("answer", "answers")
        }
        refuse_unknown_spans(path, sampled, guesses)
    predictions, faults = [], []
    for line, row in chain(first, table.rows):
        try:
            if isinstance(row, str):
                raise cells.Unreadable(row)
            predictions.append(_prediction(row, guesses, labels, table.mark))
        except cells.Unreadable as error:
            faults.append(f"line {line}: {error}")
    # Times that mostly say what the answer says were read from it, and are no labels.
    if not labels and _mostly(
        _alike(p.spans, p.sample.spans) for p in predictions if p.sample.spans
    ):
        predictions = [
            replace(p, sample=replace(p.sample, spans=(), absent=False)) for p in predictions
        ]
    return predictions, faults


def predicted_columns(rows: Sequence[Row]) -> Columns:
    """A name such as `output` counts only if there are times under it."""
    names = _names(rows)
    perhaps = _named(names, _PERHAPS_PREDICTED).items()
    timed = {
        name: rest
        for name, rest in perhaps
        if rest or any(_spans_in(row.get(name)) for row in rows)
    }
    return _named(names, _PREDICTED) or {
        name: rest for name, rest in timed.items() if normalize_column_name(name) != "model"
    }


def refuse_unknown_spans(path: Path, rows: Sequence[Row], answers: Collection[str]) -> None:
    """A further column of spans may be the predictions, or the labels. One that repeats an answer does no harm."""
    known = {*answers, *_named(_names(rows), _TRUE), "prompt", "instruction"}
    others = [name for name in _names(rows) if name not in known and not recognise((name,))]

    def is_news(row: Row, name: str) -> bool:
        spans = _spans_in(row.get(name))
        return bool(spans) and not any(
            _alike(spans, _spans_in(row.get(answer))) for answer in answers
        )

    found = [name for name in others if _mostly(is_news(row, name) for row in rows)]
    bounds = [
        name
        for name in others
        if re.search(r"start|begin|end(?!e)|stop|t[012]$", normalize_column_name(name))
    ]
    if found := found + bounds * (len(bounds) > 1):
        raise UserError(
            f"{path} has spans under {' and '.join(map(repr, found))} too, so which are the predictions? Name those "
            "prediction, or pred_start and pred_end; or name the labels gt_spans, or gt_start and gt_end."
        )


def refuse_two_readings(path: Path, rows: Sequence[Row]) -> None:
    """In our own shape, `spans` is what `answer` says. Where it is not, one of the two is the label."""
    refuse_unknown_spans(path, rows, ["answer", "spans"])
    pairs = [(_spans_in(row.get("spans")), _spans_in(row.get("answer"))) for row in rows]
    if _mostly(not _alike(spans, said) for spans, said in pairs if spans and said):
        raise UserError(
            f"In {path}, answer and spans disagree. Name the one that is predicted prediction."
        )


def without_confidences(value: Any) -> Any:
    """A third number in a window is one."""
    return (
        [w[:2] if isinstance(w, list) and len(w) == 3 else w for w in value]
        if isinstance(value, list)
        else value
    )


def _named(names: Iterable[str], words: str) -> Columns:
    """Those that begin or end with one of the words."""
    found = {}
    for name in names:
        if match := re.fullmatch(
            rf"(?:{words})(?:e?s$)?(.*)|(.*?)(?:{words})s?", normalize_column_name(name)
        ):
            rest = match[1] or match[2] or ""
            if _TIMES & recognise((rest,)).keys():
                found[name] = rest
            elif rest in ("", "answer", "text", "output", "response", "model", "raw"):
                found[name] = ""
    return found


def _prediction(row: Row, guesses: Columns, labels: Columns, mark: str | None) -> Prediction:
    own = {name: value for name, value in row.items() if name not in guesses}
    sample = sample_from(own, mark)
    if not guesses:
        return _taken_from(replace(sample, spans=(), absent=False), sample)
    about = {
        column.name: own[column.name]
        for field, column in recognise(tuple(own)).items()
        if field not in _TIMES
    }
    if times := {rest: row.get(name) for name, rest in labels.items() if rest}:
        sample = sample_from(about | times, mark)
    said = next((row.get(name) for name, rest in guesses.items() if not rest), None)
    times = {rest: row.get(name) for name, rest in guesses.items() if rest}
    if not times and not isinstance(said, list | dict):
        return Prediction.from_text(sample, cells.name(said))
    times = {name: without_confidences(value) for name, value in (times or {"spans": said}).items()}
    return _taken_from(sample, sample_from(about | times, mark))


def _taken_from(sample: Sample, read: Sample) -> Prediction:
    return Prediction.from_spans(sample, read.spans if read.labelled else None)


def _spans_in(value: Any) -> list[Span]:
    text = str(value)[:10_000] if isinstance(value, str | list | dict) else ""
    is_a_name_or_date = re.fullmatch(
        r"[^\s/_]*+[/_]\S*|\S*\.[a-z]\w+|\d{4}-\d\d-\d\d.*|\d\d?-\d\d?-\d{4}.*", text
    )
    return [] if is_a_name_or_date else parse_spans(text)


def _alike(one: Sequence[Span], other: Sequence[Span]) -> bool:
    return bool(one and other) and (one[0] == other[0] or iou(one[0], other[0]) > 0.9)


def _mostly(facts: Iterable[bool]) -> bool:
    return sum(1 if fact else -1 for fact in facts) > 0


def _names(rows: Sequence[Row]) -> list[str]:
    return list({name: None for row in rows for name in row})
