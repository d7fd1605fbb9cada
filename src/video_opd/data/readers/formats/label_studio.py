"""Label Studio exports a task for each video, with the regions that were marked in it.

The full export has the task's `data` apart from its `annotations` and `predictions`. The short one
has the data's fields and the lists of regions side by side.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import (
    AnnotationFormat,
    AnnotationRow,
    RecordContext,
    first_filled,
    has_keys,
)
from video_opd.data.readers.formats import timelines
from video_opd.data.readers.formats.addresses import file_name_in
from video_opd.data.samples import BY_MODEL, Sample
from video_opd.data.video_lookup import video_id
from video_opd.grounding.spans import Span
from video_opd.utils.files import JsonObject

_has_annotations = has_keys("annotations/result")
_has_predictions = has_keys("predictions/result")

# A region is frames on a video's timeline, or seconds on that of its sound.
_is_timeline_region = has_keys("ranges", "timelinelabels")
_is_audio_region = has_keys("start", "end", "labels", "channel")


@dataclass(frozen=True)
class _Task:
    """What both kinds of export say about one video."""

    data: JsonObject
    regions: list[JsonObject]
    labelled_by: str = ""  # the model, if the regions are a prediction


def _is_task(record: JsonObject) -> bool:
    if timelines.RECORD_KEY in _data_of(record):
        return True
    if _is_full_export(record):
        return _has_annotations(record) or _has_predictions(record)
    return bool(_regions_of_short_export(record))


def _is_full_export(record: JsonObject) -> bool:
    return isinstance(record.get("data"), dict)


def _data_of(record: JsonObject) -> JsonObject:
    return record["data"] if _is_full_export(record) else record


def _read_task(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow | Sample]:
    if timelines.RECORD_KEY in _data_of(record):
        return _read_own_task(record, context)
    return _read_other_task(record, context)


def _read_own_task(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    """Yield the rows of a task that we wrote, with whatever a person has changed in it."""
    data = _data_of(record)
    try:
        written = timelines.read_record(data[timelines.RECORD_KEY], context.path)
    except ValueError as error:
        raise cells.RecordError(str(error)) from None

    task = _parse_own_task(record, written)
    if task is None:
        untouched = _untouched_rows(record, written)
        rows = [entry.row for entry in untouched]
    else:
        rows = timelines.current_rows(written, _own_regions(task, context))

    address = file_name_in(data.get("video") or "")
    for row in rows:
        yield row | {"video": address, "video_path": data.get("video_path")}


def _parse_own_task(record: JsonObject, written: list[timelines.WrittenRow]) -> _Task | None:
    """Return the submitted regions, or else our prediction's. None if the export has neither."""
    if not _is_full_export(record):
        regions = _regions_of_short_export(record)
        if regions or record.get("annotation_id"):
            return _Task(record, regions)
        return None

    submitted = _submitted_annotations(record)
    if submitted:
        return _Task(record["data"], _merge_results(submitted))

    # The project may have added predictions by other models.
    models = set()
    for written_row in written:
        if written_row.by_model:
            models.add(written_row.stamp.model)

    for entry in record.get("predictions") or []:
        if isinstance(entry, dict) and entry.get("model_version") in models:
            return _Task(record["data"], _merge_results([entry]), entry["model_version"])
    return None


def _submitted_annotations(record: JsonObject) -> list[JsonObject]:
    # A task that was skipped has a cancelled annotation, and nobody has judged its labels.
    annotations = record.get("annotations") or []
    return [entry for entry in annotations if not entry.get("was_cancelled")]


def _untouched_rows(
    record: JsonObject, written: list[timelines.WrittenRow]
) -> list[timelines.WrittenRow]:
    """Return the rows of a task that shows no regions. An export may just leave predictions out."""
    # An empty list means that what we put there was deleted.
    has_prediction = any(entry.by_model for entry in written)
    if has_prediction and record.get("predictions") == []:
        return [entry for entry in written if not entry.by_model]
    if not has_prediction and record.get("annotations") == []:
        return [entry for entry in written if not entry.marks]
    return written


def _own_regions(task: _Task, context: RecordContext) -> list[timelines.Region]:
    # Our setup fixes the rate, whatever --columns says of another file's.
    fps = cells.time(task.data["fps"])

    regions = []
    for region in task.regions:
        for start, end in _spans_of(region, task.data, context, fps):
            for text in _queries_of(region):
                mark = timelines.Mark.of(text, Span(start, end))
                regions.append(timelines.Region(mark, not task.labelled_by, region.get("score")))
    return regions


def _read_other_task(
    record: JsonObject, context: RecordContext
) -> Iterator[AnnotationRow | Sample]:
    task = _parse_task(record)
    address = _video_address(task.data)

    for region in task.regions:
        # A region with no times is about the whole video, such as a choice or a rating.
        spans = _spans_of(region, task.data, context)
        if not spans:
            continue

        for query in _queries_of(region):
            if query == timelines.UNREAD_TEXT:
                continue
            problem = timelines.problem_without_record(query)
            if problem:
                yield Sample(file_name_in(address), query, problem=problem)
                continue

            row = {"video": file_name_in(address), "query": query, "spans": spans}
            if task.labelled_by:
                row |= {"labelled_by": task.labelled_by, "confidence": region.get("score")}
            yield row


def _parse_task(record: JsonObject) -> _Task:
    """Return a task with people's regions, or where there are none yet, its last prediction's."""
    if not _is_full_export(record):
        return _Task(record, _regions_of_short_export(record))

    if record.get("annotations"):
        annotations = _submitted_annotations(record)
        return _Task(record["data"], _merge_results(annotations))

    # An export may list predictions by their ids alone.
    prediction = None
    for entry in record.get("predictions") or []:
        if isinstance(entry, dict):
            prediction = entry
    if prediction is None:
        return _Task(record["data"], [])

    # In the tasks that we write, the model's version has the prefix already.
    model = str(prediction.get("model_version") or "").removeprefix(BY_MODEL)
    return _Task(record["data"], _merge_results([prediction]), labelled_by=BY_MODEL + model)


def _regions_of_short_export(record: JsonObject) -> list[JsonObject]:
    # The lists are named after the project's own controls, so every value is examined.
    regions = []
    for value in record.values():
        if not isinstance(value, list):
            continue
        for item in value:
            if _is_timeline_region(item) or _is_audio_region(item):
                regions.append(item)
    return regions


def _merge_results(annotations: list[JsonObject]) -> list[JsonObject]:
    """Return the annotations' regions, each with its score and the values of all its results."""
    regions: list[JsonObject] = []
    for annotation in annotations:
        # A text that was typed for a region is a result of its own, with the region's id.
        regions_by_id: dict[object, JsonObject] = {}
        for index, result in enumerate(annotation["result"]):
            region_id = result.get("id", index)
            region = regions_by_id.setdefault(region_id, {"score": result.get("score")})
            region |= result.get("value") or {}
        regions += regions_by_id.values()
    return regions


def _video_address(data: JsonObject) -> Any:
    address = first_filled(data, ("video_path", "video", "video_url"))
    if address:
        return address

    # A project may call its field anything, so look for a value that ends in a video's suffix.
    for value in data.values():
        if not isinstance(value, str):
            continue
        file_name = value.rpartition("/")[2]
        if video_id(value) != file_name:
            return value
    return ""


def _spans_of(
    region: JsonObject, data: JsonObject, context: RecordContext, fps: float | None = None
) -> list[list[Any]]:
    """Return a region's starts and ends, in seconds."""
    spans = []
    if "start" in region:
        spans = [[region["start"], region["end"]]]

    if "ranges" in region:
        # Frames count from 1, and a range includes its last one.
        fps = fps or _frame_rate(data, context)
        spans = []
        for first_frame, last_frame in cells.windows(region["ranges"]):
            spans.append([(first_frame - 1) / fps, last_frame / fps])
    return spans


def _frame_rate(data: JsonObject, context: RecordContext) -> float:
    stated_fps = data.get("fps") or data.get("frameRate") or 0
    fps = context.overrides.fps or cells.time(stated_fps)
    if not fps:
        raise cells.IncompleteRecordError(
            f"{context.path} counts frames, and Label Studio does not export their rate. "
            "Give --columns fps=RATE, with the frameRate of the project's Video tag, "
            "which is 24 if not set."
        )
    return fps


def _queries_of(region: JsonObject) -> Any:
    """Return the texts that were typed for a region, or else its labels."""
    typed_texts = region.get("text")
    if isinstance(typed_texts, list) and typed_texts:
        return typed_texts

    # An empty query makes a faulty sample, so that the region is not lost in silence.
    return region.get("timelinelabels") or region.get("labels") or [""]


FORMAT = AnnotationFormat("label-studio", _is_task, _read_task)
