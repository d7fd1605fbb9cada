"""What `ground` returns and writes: entries, tables, subtitles and clips. No torch."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from video_opd.data.samples import Sample
from video_opd.data.writers.text import (
    checked_suffix,
    csv_text,
    json_lines,
    short_hash,
    short_names,
    slug,
    subtitles,
)
from video_opd.grounding.prompts import NONE
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.storage.schemas import PREDICTIONS
from video_opd.utils.errors import VideoError
from video_opd.utils.files import JsonObject
from video_opd.utils.progress import progress
from video_opd.video.clips import cut

log = logging.getLogger(__name__)

_SUFFIXES = (".csv", ".jsonl", ".srt")
_TABLE_COLUMNS = ("video", "query", "start", "end", "confidence", "status", "labelled_by")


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
    return entry


def output_paths(out: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Return the file for each video's results. It is `out`, but subtitles belong to one video."""
    names = short_names([sample.video for sample in samples])
    if checked_suffix(out, _SUFFIXES) != ".srt" or len(names) <= 1:
        return dict.fromkeys(names, out)

    # found.srt stands for found-a.srt, found-b.srt and so on.
    paths = {}
    for video, name in names.items():
        paths[video] = out.with_stem(f"{out.stem}-{name}")
    return paths


def output_texts(
    predictions: Sequence[Prediction], paths: Mapping[str, Path], labelled_by: str
) -> dict[Path, str]:
    """Return the text of each output file, in the format that its suffix names."""
    predictions_by_path = defaultdict(list)
    for prediction in predictions:
        predictions_by_path[paths[prediction.sample.video]].append(prediction)

    texts = {}
    for path, own_predictions in predictions_by_path.items():
        suffix = path.suffix.lower()
        if suffix == ".srt":
            texts[path] = _as_subtitles(own_predictions)
        elif suffix == ".csv":
            texts[path] = _as_table(own_predictions, labelled_by)
        else:
            lines = [_as_line(prediction, labelled_by) for prediction in own_predictions]
            texts[path] = json_lines(lines)
    return texts


def cut_clips(predictions: Sequence[Prediction], folder: Path) -> None:
    """Cut each span out of its video, into a file of its own in the folder."""
    events = []
    for prediction in predictions:
        for span in prediction.spans:
            if span.length > 0:
                events.append((prediction.sample, span))

    clip_count = 0
    with progress("Cutting clips", len(events)) as advance:
        for sample, span in events:
            path = folder / _clip_name(sample, span)
            try:
                # A clip's name follows from its content, so one that exists is up to date.
                if not path.exists():
                    cut(sample.clip_ref.path, span, path)
                clip_count += 1
            except VideoError as error:
                log.warning("No clip of %r: %s", sample.query, error)
            advance("")
    log.info("Clips in %s: %d.", folder, clip_count)


def _clip_name(sample: Sample, span: Span) -> str:
    """Return a name such as beach_a-dog-jumps_12.5s_0f3a9c1e.mp4."""
    # `queries.py` recognises our clips by the end of this name.
    video = slug(Path(sample.video).stem)
    content_hash = short_hash(sample.fingerprint, sample.query, span)
    return f"{video}_{slug(sample.query)}_{span.start:.1f}s_{content_hash}.mp4"


def _as_subtitles(predictions: Sequence[Prediction]) -> str:
    """Return subtitles that show each query, with its confidence, while it happens."""
    cues = []
    for prediction in predictions:
        for span, confidence in prediction.scored_spans:
            text = prediction.sample.query
            if confidence is not None:
                text += f" ({confidence:.2f})"
            cues.append((span, text))
    return subtitles(cues)


def _as_table(predictions: Sequence[Prediction], labelled_by: str) -> str:
    """Return a table with a row for each span, or one row that tells why a query has none."""
    rows = []
    for prediction in predictions:
        shared_cells = {
            "video": prediction.sample.video,
            "query": prediction.sample.query,
            "status": prediction.status.value,
            "labelled_by": labelled_by,
        }
        for span, confidence in prediction.scored_spans:
            rows.append(shared_cells | span._asdict() | {"confidence": confidence})

        if not prediction.scored_spans:
            # Read back as a label, "none" means absent, and a blank means unknown.
            time = NONE if prediction.status == Status.ABSENT else None
            cells = {"start": time, "end": time, "confidence": prediction.confidence}
            rows.append(shared_cells | cells)
    return csv_text(rows, _TABLE_COLUMNS)


def _as_line(prediction: Prediction, labelled_by: str) -> JsonObject:
    """Return a prediction as a row of JSON Lines, which `score` and `train` can read."""
    line: JsonObject = dict(to_entry(prediction))
    if prediction.status != Status.FAILED:
        line |= {"confidence": prediction.confidence, "searched": prediction.searched}

    # Read back as a label or as a prediction, an empty list would say that the query is absent.
    if prediction.status not in (Status.OK, Status.ABSENT):
        line["spans"] = None
    return PREDICTIONS.with_version(line | {"labelled_by": labelled_by})
