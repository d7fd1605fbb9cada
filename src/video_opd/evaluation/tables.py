"""A user's own table of predictions, which often holds the labels too. Taking one for the other would score 100."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.annotations import Rows, cells
from video_opd.data.annotations.columns import recognise
from video_opd.data.annotations.rows import sample_from
from video_opd.errors import UserError
from video_opd.evaluation.predictions import Prediction
from video_opd.grounding.answers import parse_spans

Row = dict[str, Any]

_PREDICTED = (
    "pred|preds|predicted|predictions?|guess|guessed|guesses|model|hyp|est|estimated?|output|response|generated"
)
_TRUE = "gt|groundtruth|true|truth|gold|labels?|target|ref|reference|solution|actual|expected"
_TEXT = "answer|text|output|response"
_ENOUGH_TO_TELL = 100  # rows


def names_predictions(row: Row) -> bool:
    return bool(_columns(row, _PREDICTED))


def table_predictions(path: Path, table: Rows) -> Iterator[Prediction | str]:
    """Or for a row that cannot be read, why. Beside a column that is named as predictions, start and end are labels."""
    first = list(islice(table.rows, _ENOUGH_TO_TELL))
    sampled = [row for _, row in first if isinstance(row, dict)]
    names = {name: None for row in sampled for name in row}
    guesses, labels = _columns(names, _PREDICTED), _columns(names, _TRUE)
    if not guesses:
        guesses = {name: "answer" for name in names if _bare(name) in ("answer", "answers")}
        refuse_unknown_spans(path, sampled, [*guesses, *labels])
        labels = {}
    if not guesses and not {"start", "spans"} & recognise(tuple(names)).keys():
        return
    for line, row in chain(first, table.rows):
        try:
            yield f"line {line}: {row}" if isinstance(row, str) else _prediction(row, guesses, labels, table.mark)
        except cells.Unreadable as error:
            yield f"line {line}: {error}"


def refuse_unknown_spans(path: Path, rows: Sequence[Row], known: Sequence[str] = ()) -> None:
    """A second column of spans may be the predictions, or the labels."""
    names = tuple({name: None for row in rows for name in row})
    known = [*known, *_columns(dict.fromkeys(names), _TRUE), *(column.name for column in recognise(names).values())]
    others = [name for name in names if name not in known and not _bare(name).startswith(("clip", "video"))]
    found = [name for name in others if 2 * sum(_is_span(row.get(name)) for row in rows) > len(rows)]
    starts, ends = (
        [name for name in others if re.search(words, _bare(name))] for words in ("start|begin|^t0$", "end|stop|^t1$")
    )
    found += starts[:1] + ends[:1] if starts and ends else []
    if found and {"start", "spans"} & recognise(names).keys():
        raise UserError(
            f"{path} has spans under {' and '.join(map(repr, found))} too, so which are the predictions? Name those "
            "prediction, or pred_start and pred_end; or name the labels gt_spans, or gt_start and gt_end."
        )


def _columns(row: Row, words: str) -> dict[str, str]:
    """Those that are named with one of the words, each with what else its name says: pred_start gives start."""
    found = {}
    for name in row:
        bare = _bare(name)
        rests = (bare[cut:] for cut in range(len(bare) + 1) if re.fullmatch(words, bare[:cut]))
        rests_before = (bare[:cut] for cut in range(len(bare)) if re.fullmatch(words, bare[cut:]))
        for rest in chain(rests, rests_before):
            if {"start", "end", "spans"} & recognise((rest,)).keys():
                found[name] = rest
            elif re.fullmatch(_TEXT, rest) or (not rest and bare not in ("model", "label")):
                found[name] = "answer"
    return found


def _prediction(row: Row, guesses: dict[str, str], labels: dict[str, str], mark: str | None) -> Prediction:
    own = {name: value for name, value in row.items() if name not in guesses}
    sample = sample_from(own, mark)
    if not guesses:
        return Prediction.from_spans(replace(sample, spans=()), sample.spans)
    about = {
        column.name: own[column.name]
        for f, column in recognise(tuple(own)).items()
        if f not in ("start", "end", "spans")
    }
    if times := {rest: row.get(name) for name, rest in labels.items() if rest != "answer"}:
        sample = sample_from(about | times, mark)
    text = next((row.get(name) for name, rest in guesses.items() if rest == "answer"), None)
    times = {rest: row.get(name) for name, rest in guesses.items() if rest != "answer"}
    if times or isinstance(text, list | dict):
        guessed = sample_from(about | (times or {"spans": without_confidences(text)}), mark)
        return Prediction.from_spans(sample, guessed.spans)
    return Prediction.from_answer(sample, cells.name(text))


def without_confidences(value: Any) -> Any:
    """A third number in a window is one."""
    return [w[:2] if isinstance(w, list) and len(w) == 3 else w for w in value] if isinstance(value, list) else value


def _is_span(value: Any) -> bool:
    text = str(value)[:10_000]
    is_date = re.match(r"\d{4}-\d\d-\d\d|\d\d?-\d\d?-\d{4}", text)
    return isinstance(value, str | list | dict) and not is_date and bool(parse_spans(text))


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:80].lower())
