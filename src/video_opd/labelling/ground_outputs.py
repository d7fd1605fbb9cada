"""What `ground` returns and writes: entries, tables and subtitles. No torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from video_opd.data.samples import Sample
from video_opd.data.writers.text import (
    checked_suffix,
    csv_text,
    json_lines,
    short_names,
    subtitles,
)
from video_opd.grounding.prompts import NONE
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.errors import printable
from video_opd.utils.files import JsonObject

OUTPUT_SUFFIXES = (".csv", ".jsonl", ".srt")
_TABLE_COLUMNS = ("video", "query", "start", "end", "confidence", "status", "labelled_by")
_TIME_OF_NOTES = Span(0.0, 5.0)  # in subtitles


class GroundEntry(TypedDict):
    """What `ground` found for one query in one video."""

    video: str
    query: str
    answer: str | None
    spans: list[Span]
    status: str
    confidences: list[float]
    duration: NotRequired[float | None]
    held_back: NotRequired[float]  # the highest confidence of the spans under the threshold
    error: NotRequired[str | None]
    unread: NotRequired[list[Span]]  # the stretches of the video that could not be read
    remarks: NotRequired[list[str]]


def to_entry(prediction: Prediction) -> GroundEntry:
    """Return a prediction as `ground` returns it."""
    entry = GroundEntry(
        video=prediction.sample.video,
        query=prediction.sample.query,
        answer=prediction.text,
        spans=prediction.spans,
        status=prediction.status.value,
        confidences=prediction.confidences,
    )
    if prediction.status == Status.FAILED:
        entry["error"] = prediction.error
    else:
        entry["duration"] = prediction.duration
    # With this, a span below the threshold is not mistaken for the model saying "none".
    if prediction.best_dropped is not None:
        entry["held_back"] = prediction.best_dropped

    if prediction.unread:
        entry["unread"] = list(prediction.unread)
    if prediction.remarks:
        entry["remarks"] = list(prediction.remarks)
    return entry


def output_paths(out: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Return the file for each video's results. It is `out`, but subtitles belong to one video."""
    names = [sample.video for sample in samples]
    videos = list(dict.fromkeys(names))

    suffix = checked_suffix(out, OUTPUT_SUFFIXES)
    if suffix != ".srt" or len(videos) <= 1:
        return dict.fromkeys(videos, out)

    # found.srt stands for found-a.srt, found-b.srt and so on.
    paths = {}
    for video, name in short_names(videos).items():
        paths[video] = out.with_stem(f"{out.stem}-{name}")
    return paths


def output_texts(
    predictions: Sequence[Prediction], paths: Mapping[str, Path], labelled_by: str
) -> dict[Path, str]:
    """Return the text of each output file, in the format that its suffix names."""
    predictions_by_path = defaultdict(list)
    for prediction in predictions:
        path = paths[prediction.sample.video]
        predictions_by_path[path].append(prediction)

    texts = {}
    for path, own_predictions in predictions_by_path.items():
        suffix = path.suffix.lower()
        if suffix == ".srt":
            # Empty subtitles would say that nothing happens, and would replace any good ones.
            if own_predictions[0].status != Status.FAILED:
                texts[path] = _as_subtitles(own_predictions)
        elif suffix == ".csv":
            texts[path] = _as_table(own_predictions, labelled_by)
        else:
            lines = [as_line(prediction, labelled_by) for prediction in own_predictions]
            texts[path] = json_lines(lines)
    return texts


def footage_notes(unread: Sequence[Span], remarks: Sequence[str]) -> list[str]:
    """Return sentences on the footage that could not be read, and then the remarks."""
    stretches = []
    for start, end in unread:
        # An empty stretch is where reading stopped, with no telling how much was left.
        if end > start:
            stretches.append(f"from {start:.1f} to {end:.1f} s")
        else:
            stretches.append(f"from {start:.1f} s on")

    if not stretches:
        return list(remarks)
    note = f"Only partly searched: the video could not be read {', '.join(stretches)}."
    return [note, *remarks]


def _as_subtitles(predictions: Sequence[Prediction]) -> str:
    """Return subtitles that show each query, with its confidence, while it happens."""
    cues = []
    notes = []
    for prediction in predictions:
        notes += footage_notes(prediction.unread, prediction.remarks)
        for span, confidence in prediction.scored_spans:
            text = prediction.sample.query
            if confidence is not None:
                text += f" ({confidence:.2f})"
            cues.append((span, text))

    # The notes come at the start, since a player may never reach the footage that they are about.
    for note in dict.fromkeys(notes):
        cues.append((_TIME_OF_NOTES, f"[{note}]"))
    return subtitles(cues)


def _as_table(predictions: Sequence[Prediction], labelled_by: str) -> str:
    rows = []
    for prediction in predictions:
        rows += table_rows(prediction, labelled_by)
    return table_text(rows)


def table_text(rows: Sequence[JsonObject]) -> str:
    """Return the rows as CSV."""
    return csv_text(rows, _TABLE_COLUMNS)


def table_rows(prediction: Prediction, labelled_by: str) -> list[JsonObject]:
    """Return a row for each span, or one row that tells why the query has none."""
    shared_cells: JsonObject = {
        "video": prediction.sample.video,
        "query": prediction.sample.query,
        "status": prediction.status.value,
        "labelled_by": labelled_by,
    }
    if prediction.unread:
        shared_cells["unread"] = prediction.unread
    if prediction.remarks:
        shared_cells["remarks"] = " ".join(prediction.remarks)
    if prediction.error:
        shared_cells["error"] = printable(prediction.error)

    if not prediction.scored_spans:
        # Read back as a label, "none" means absent, and a blank means unknown.
        time = NONE if prediction.status == Status.ABSENT else None
        return [shared_cells | {"start": time, "end": time, "confidence": prediction.confidence}]

    rows = []
    for span, confidence in prediction.scored_spans:
        rows.append(shared_cells | span._asdict() | {"confidence": confidence})
    return rows


def as_line(prediction: Prediction, labelled_by: str) -> JsonObject:
    """Return a prediction as a row of JSON Lines, which `score` and `train` can read."""
    line: JsonObject = dict(to_entry(prediction))
    if prediction.status != Status.FAILED:
        line |= {"confidence": prediction.confidence, "searched": prediction.searched}

    # Read back as a label or as a prediction, an empty list would say that the query is absent.
    if prediction.status not in (Status.OK, Status.ABSENT):
        line["spans"] = None
    return PREDICTIONS.with_version(line | {"labelled_by": labelled_by})
