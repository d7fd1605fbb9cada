"""Prediction files, ours and other tools', recognised by their content."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.readers import ColumnNames, cells, read_each, read_rows
from video_opd.data.readers.formats.sets import tempcompass_entries
from video_opd.data.readers.recognition import published_format
from video_opd.data.readers.records import read_document
from video_opd.data.samples import Choice, Sample, SourceLocation
from video_opd.evaluation.tables import (
    predicted_columns,
    refuse_two_readings,
    table_predictions,
    without_confidences,
)
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status, scored
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.errors import UserError

Row = dict[str, Any]


class PredictionFile(NamedTuple):
    format: str
    predictions: list[
        Prediction
    ]  # their samples hold what the file tells: always a name, sometimes a label
    labelled: bool
    faults: list[str]  # the records that could not be read


def read_predictions(path: Path, columns: ColumnNames = None) -> PredictionFile:
    """A file, or the folder that `eval` wrote."""
    if path.is_dir():
        path = path / "predictions.jsonl"
    records = read_document(path).records
    first = list(islice(records, 100))
    name = next(filter(None, (_format_of(record.value, record.key) for record in first)), None)
    if name is None:
        return _from_table(path, columns)
    if name == "video-opd":
        rows = [record.value for record in first if isinstance(record.value, dict)]
        PREDICTIONS.upgrade(rows[0], path)
        if "format_version" not in rows[0]:
            if predicted_columns(rows):
                return _from_table(path, columns)
            refuse_two_readings(path, rows)
    found, faults = {}, []
    for number, (record, made) in enumerate(read_each(chain(first, records), _READERS[name])):
        if isinstance(made, str):
            faults.append(f"line {record.line}: {made}")
            continue
        # A repeat replaces the earlier one, as in TimeLens's script, which reads all lines into one dictionary.
        index = record.value.get("index") if name == "video-opd" else None
        same = record.key if name == "timelens" else number if index is None else str(index)
        found[same, made.sample.video, made.sample.query] = made
    predictions = list(found.values())
    return PredictionFile(name, predictions, any(p.sample.scorable for p in predictions), faults)


def _from_table(path: Path, columns: ColumnNames) -> PredictionFile:
    try:
        table = read_rows(path, columns)
    except UserError:
        table = None
    predictions, faults = table_predictions(path, table) if table else ([], [])
    if not any(
        prediction.spans or prediction.text or prediction.status != "unparsed"
        for prediction in predictions
    ):
        raise UserError(
            f"{path} holds no predictions in a known format: rows of video, query and either answer, spans, or start "
            "and end; or TimeLens's, Moment-DETR's, TimeChat's or TempCompass's."
        )
    return PredictionFile(
        "table", predictions, any(prediction.sample.labelled for prediction in predictions), faults
    )


def _format_of(row: Any, key: str | None) -> str | None:
    if not isinstance(row, dict):
        return None
    if ">>>" in (key or ""):
        return "timelens"
    if "pred_relevant_windows" in row:
        return "moment-detr"
    if "timestamp" in row and key is not None:
        return "timechat"
    if {"video", "query"} <= row.keys() and {"answer", "spans"} & row.keys():
        return "video-opd"
    known = published_format(row)
    return (
        "tempcompass"
        if known and known.name == "tempcompass" and "prediction'" in str(row)
        else None
    )


def _ours(row: Row, key: str | None) -> Iterator[Prediction]:
    stored_by_us, row = "format_version" in row, PREDICTIONS.upgrade(row, "it")
    sample = Sample(
        cells.name(row["video"]),
        cells.text(row["query"]),
        spans=_spans(row.get("labels")),
        clip=next(iter(_spans(row.get("clip"))), None),
        duration=_duration(row),
        source=cells.name(row.get("source")),
        id=cells.name(row.get("id")) or None,
        best_of=max(1, int(cells.time(row.get("best_of", 1)))),
        location=SourceLocation(
            file=cells.name(row.get("file")), line=int(cells.time(row.get("line", 0)))
        ),
        absent=row.get("absent") is True if stored_by_us else cells.says_none(row.get("labels")),
        labelled_by=cells.name(row.get("labels_by")),
    )
    if stored_by_us and "correct" in row:
        categories = {name: cells.text(value) for name, value in row["categories"].items()}
        sample.choice = Choice(tuple(map(cells.text, row["options"])), row["correct"], categories)
    if stored_by_us and row.get("status") in list(Status):
        sample.path = Path(cells.name(row["video_path"])) if row.get("video_path") else None
        sample.frame_rate = cells.time(row["fps"]) if row.get("fps") else None
        sample.problem = (
            None if sample.scorable or "labelled_by" in row else "it has no readable label"
        )
        option = row.get("option") if row["status"] == "ok" else None
        confidences = [cells.time(confidence) for confidence in row.get("confidences", ())]
        prediction = Prediction(
            sample,
            Status(row["status"]),
            row.get("answer"),
            scored(_spans(row.get("spans")), confidences),
            row.get("confidence"),
            searched=bool(row.get("searched")),
            option=option,
            error=row.get("error"),
        )
        yield prediction.ranked()  # `ground` lists spans by time, and scores take them as ranked
    else:
        yield _spans_or_answer(sample, row, "spans", "answer")


def _timelens(row: Row, key: str | None) -> Iterator[Prediction]:
    video, _, rest = (key or "").partition(">>>")
    query, _, label = rest.rpartition(">>>")
    sample = Sample(
        cells.name(video), cells.text(query), cells.windows(label), duration=_duration(row)
    )
    yield _spans_or_answer(sample, row, "timestamps", "answers")


def _moment_detr(row: Row, key: str | None) -> Iterator[Prediction]:
    sample = Sample(
        cells.name(row.get("vid")), cells.text(row.get("query")), id=cells.name(row["qid"])
    )
    yield Prediction.from_spans(sample, _spans(row["pred_relevant_windows"]))


def _timechat(row: Row, key: str | None) -> Iterator[Prediction]:
    sample = Sample(cells.name(row.get("vid")), cells.text(row.get("query")), id=key)
    yield Prediction.from_spans(sample, _spans(row["timestamp"]))


def _tempcompass(row: Row, key: str | None) -> Iterator[Prediction]:
    for entry, sample in tempcompass_entries(row, key):
        yield Prediction.from_text(
            sample, cells.name(entry.get("prediction", entry.get("video-llm-prediction")))
        )


def _spans_or_answer(sample: Sample, row: Row, spans: str, answer: str) -> Prediction:
    if isinstance(row.get(answer), list):
        row = {spans: row[answer]}
    text = cells.name(row.get(answer))
    if row.get(spans) is not None:
        return Prediction.from_spans(sample, _spans(row[spans]), text or None)
    return Prediction.from_text(sample, text)


def _spans(value: Any) -> tuple[Span, ...]:
    return () if cells.is_blank(value) else cells.windows(without_confidences(value))


def _duration(row: Row) -> float | None:
    return None if cells.is_blank(row.get("duration")) else cells.time(row["duration"])


_READERS: dict[str, Callable[[Any, str | None], Iterator[Prediction]]] = {
    "video-opd": _ours,
    "timelens": _timelens,
    "moment-detr": _moment_detr,
    "timechat": _timechat,
    "tempcompass": _tempcompass,
}
