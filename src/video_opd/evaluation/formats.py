"""These functions read files of predictions, ours and other tools', recognised by their content."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from video_opd.data.readers import ColumnNames, cells, parse_records, read_rows
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.formats.sets import tempcompass_entries
from video_opd.data.readers.recognition import published_format
from video_opd.data.readers.records import Record, read_document
from video_opd.data.samples import Choice, Sample, SourceLocation, Spans
from video_opd.evaluation.prediction_tables import (
    predicted_columns,
    refuse_two_readings,
    table_predictions,
    without_confidences,
)
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status, with_confidences
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

_RECORDS_TO_RECOGNISE = 100

# TimeLens's keys look like "a.mp4>>>a door opens>>>[2.0, 6.0]".
TIMELENS_SEPARATOR = ">>>"


@dataclass(frozen=True)
class PredictionFile:
    """What a file of predictions holds."""

    format: str
    predictions: list[Prediction]  # whose samples have what the file tells: a name, maybe a label
    labelled: bool  # whether it holds labels too
    faults: list[str]  # why each unreadable record could not be read


def read_predictions(path: Path, columns: ColumnNames = None) -> PredictionFile:
    """Read a file of predictions in any known format, or the folder that `eval` wrote."""
    if path.is_dir():
        path = path / "predictions.jsonl"

    # The records are a stream, so those that were taken to tell the format are chained back on.
    records = read_document(path, ColumnOverrides(columns)).records
    first_records = list(islice(records, _RECORDS_TO_RECOGNISE))
    format_name = _recognise_format(first_records)
    if format_name is None:
        return _read_table(path, columns)

    if format_name == "video-opd":
        rows = _rows_among(first_records)
        PREDICTIONS.upgrade(rows[0], path)  # which raises if a later release wrote the file

        # Without a version it is a user's own file, in which `spans` or `answer` may be the label.
        if "format_version" not in rows[0]:
            if predicted_columns(rows):
                return _read_table(path, columns)
            refuse_two_readings(path, rows)

    return _read_records(format_name, chain(first_records, records))


def _rows_among(records: Sequence[Record]) -> list[JsonObject]:
    """Return the values of those records that are JSON objects."""
    rows = []
    for record in records:
        if isinstance(record.value, dict):
            rows.append(record.value)
    return rows


def _recognise_format(records: Sequence[Record]) -> str | None:
    """Return the format of the first record that has a known one."""
    for record in records:
        if isinstance(record.value, dict):
            format_name = _format_of(record.value, record.key)
            if format_name:
                return format_name
    return None


def _format_of(row: JsonObject, key: str | None) -> str | None:
    """Return a record's format. It has a `key` if the file is one object of records."""
    if key is not None and TIMELENS_SEPARATOR in key:
        return "timelens"
    # {"qid": 7, "pred_relevant_windows": [[start, end, confidence], ...]}
    if "pred_relevant_windows" in row:
        return "moment-detr"
    # {"0": {"vid": "a.mp4", "query": "...", "timestamp": [[start, end]]}, ...}
    if "timestamp" in row and key is not None:
        return "timechat"
    has_answer = "answer" in row or "spans" in row
    if "video" in row and "query" in row and has_answer:
        return "video-opd"

    # TempCompass's predictions are its questions, with a field deep inside that ends in this word.
    annotation_format = published_format(row)
    is_tempcompass = annotation_format and annotation_format.name == "tempcompass"
    if is_tempcompass and "prediction'" in str(row):
        return "tempcompass"
    return None


def _read_records(format_name: str, records: Iterable[Record]) -> PredictionFile:
    """Read the records of a known format. A repeat of a record replaces the earlier one."""
    latest = {}
    faults = []

    # Each outcome is a prediction, or the reason why its record gave none.
    outcomes = parse_records(records, _READERS[format_name])
    for position, (record, outcome) in enumerate(outcomes):
        if isinstance(outcome, str):
            faults.append(f"line {record.line}: {outcome}")
            continue
        identity = _record_identity(format_name, record, position)
        sample = outcome.sample
        latest[identity, sample.video, sample.query] = outcome

    predictions = list(latest.values())
    has_labels = any(prediction.sample.scorable for prediction in predictions)
    return PredictionFile(format_name, predictions, has_labels, faults)


def _record_identity(format_name: str, record: Record, position: int) -> str | int | None:
    """Return what a record has in common with its repeats. In most formats, none is a repeat."""
    # TimeLens's own script reads all lines into one dictionary.
    if format_name == "timelens":
        return record.key
    if format_name == "video-opd" and record.value.get("index") is not None:
        return str(record.value["index"])
    return position


def _read_table(path: Path, columns: ColumnNames) -> PredictionFile:
    """Read a user's own table, which is the last format to try."""
    unknown_format = (
        f"{path} holds no predictions in a known format: "
        "rows of video, query and either answer, spans, or start and end; "
        "or TimeLens's, Moment-DETR's, TimeChat's or TempCompass's."
    )
    try:
        table = read_rows(path, columns)
    except UserError as error:
        # The file may be a table that lacks only an answer, such as what its 1:05 means.
        raise UserError(f"{unknown_format} If it is a table: {error}") from None

    if table is None:
        raise UserError(unknown_format)
    predictions, faults = table_predictions(path, table)

    has_answers = False
    has_labels = False
    for prediction in predictions:
        if prediction.text or prediction.status != Status.UNPARSED:
            has_answers = True
        if prediction.sample.labelled:
            has_labels = True

    if not has_answers:
        raise UserError(unknown_format)
    return PredictionFile("table", predictions, has_labels, faults)


def _read_own(row: JsonObject, key: str | None) -> Iterator[Prediction]:
    """Read a row that `eval` or `ground` wrote, or that a user wrote in the same shape."""
    is_written_by_us = "format_version" in row
    row = PREDICTIONS.upgrade(row, "it")
    sample = _own_sample(row, is_written_by_us=is_written_by_us)

    # In a user's row, a field such as `status` may mean anything.
    if is_written_by_us and row.get("status") in list(Status):
        yield _stored_prediction(sample, row)
    else:
        yield _from_spans_or_answer(sample, row.get("spans"), row.get("answer"))


def _own_sample(row: JsonObject, *, is_written_by_us: bool) -> Sample:
    """Return the sample that a row in our own shape is about."""
    sample = Sample(
        video=cells.name(row["video"]),
        query=cells.text(row["query"]),
        spans=_spans(row.get("labels")),
        clip=_clip(row),
        duration=_duration(row),
        source=cells.name(row.get("source")),
        id=cells.name(row.get("id")) or None,
        best_of=max(1, _whole_number(row, "best_of", default=1)),
        location=SourceLocation(
            file=cells.name(row.get("file")),
            line=_whole_number(row, "line", default=0),
        ),
        labelled_by=cells.name(row.get("labels_by")),
    )
    if not is_written_by_us:
        sample.absent = cells.says_none(row.get("labels"))
        return sample

    # We write an empty list for a broken label too, so only this field says that it is absent.
    sample.absent = row.get("absent") is True
    if "correct" in row:
        sample.choice = _stored_choice(row)
    return sample


def _stored_choice(row: JsonObject) -> Choice:
    categories = {}
    for aspect, category in row["categories"].items():
        categories[aspect] = cells.text(category)

    options = tuple(cells.text(option) for option in row["options"])
    return Choice(options, row["correct"], categories)


def _stored_prediction(sample: Sample, row: JsonObject) -> Prediction:
    """Return the prediction exactly as we wrote it, without parsing its answer again."""
    if row.get("video_path"):
        sample.path = Path(cells.name(row["video_path"]))
    if row.get("fps"):
        sample.frame_rate = cells.time(row["fps"])

    # `eval` writes only samples that count, so this one's label was broken, and it stays a miss.
    # The rows of `ground` have `labelled_by`, and never had a label.
    if not sample.scorable and "labelled_by" not in row:
        sample.problem = "it has no readable label"

    status = Status(row["status"])
    confidences = []
    for confidence in row.get("confidences", ()):
        confidences.append(cells.time(confidence))

    prediction = Prediction(
        sample,
        status,
        text=row.get("answer"),
        scored_spans=with_confidences(_spans(row.get("spans")), confidences),
        confidence=row.get("confidence"),
        searched=bool(row.get("searched")),
        option=row.get("option") if status == Status.OK else None,
        error=row.get("error"),
        unread=_unread_stretches(row),
    )

    # `ground` lists spans by time, and scores take the surest first.
    return prediction.ranked()


def _unread_stretches(row: JsonObject) -> list[Span]:
    """Return what a row says could not be read of its video. A stretch may have no length."""
    stretches = []
    for start, end in row.get("unread") or ():
        stretches.append(Span(cells.time(start), cells.time(end)))
    return stretches


def _read_timelens(row: JsonObject, key: str | None) -> Iterator[Prediction]:
    # The query may hold the separator itself, so the other two are cut off from each end.
    video, _, query_and_label = (key or "").partition(TIMELENS_SEPARATOR)
    query, _, label = query_and_label.rpartition(TIMELENS_SEPARATOR)

    sample = Sample(
        cells.name(video), cells.text(query), cells.windows(label), duration=_duration(row)
    )
    yield _from_spans_or_answer(sample, row.get("timestamps"), row.get("answers"))


def _read_moment_detr(row: JsonObject, key: str | None) -> Iterator[Prediction]:
    video = cells.name(row.get("vid"))
    query = cells.text(row.get("query"))
    sample = Sample(video, query, id=cells.name(row["qid"]))

    spans = _spans(row["pred_relevant_windows"])
    yield Prediction.from_spans(sample, spans)


def _read_timechat(row: JsonObject, key: str | None) -> Iterator[Prediction]:
    video = cells.name(row.get("vid"))
    query = cells.text(row.get("query"))
    sample = Sample(video, query, id=key)

    spans = _spans(row["timestamp"])
    yield Prediction.from_spans(sample, spans)


def _read_tempcompass(row: JsonObject, key: str | None) -> Iterator[Prediction]:
    # A record is one video, with all of its questions.
    for entry, sample in tempcompass_entries(row, key):
        answer = entry.get("prediction", entry.get("video-llm-prediction"))
        yield Prediction.from_text(sample, cells.name(answer))


def _from_spans_or_answer(sample: Sample, spans: Any, answer: Any) -> Prediction:
    """Return the prediction that a row's spans give, or failing those, its answer's text."""
    # Some tools write the spans themselves as the answer.
    if isinstance(answer, list):
        return Prediction.from_spans(sample, _spans(answer))

    text = cells.name(answer)
    if spans is not None:
        return Prediction.from_spans(sample, _spans(spans), text or None)
    return Prediction.from_text(sample, text)


def _spans(value: Any) -> Spans:
    if cells.is_blank(value):
        return ()
    return cells.windows(without_confidences(value))


def _clip(row: JsonObject) -> Span | None:
    spans = _spans(row.get("clip"))
    return spans[0] if spans else None


def _whole_number(row: JsonObject, name: str, *, default: int) -> int:
    # A number in any cell is parsed as a time is.
    number = cells.time(row.get(name, default))
    return int(number)


def _duration(row: JsonObject) -> float | None:
    if cells.is_blank(row.get("duration")):
        return None
    return cells.time(row["duration"])


# Each takes a record and its key, and yields the record's predictions.
_READERS: dict[str, Callable[[Any, str | None], Iterator[Prediction]]] = {
    "video-opd": _read_own,
    "timelens": _read_timelens,
    "moment-detr": _read_moment_detr,
    "timechat": _read_timechat,
    "tempcompass": _read_tempcompass,
}
