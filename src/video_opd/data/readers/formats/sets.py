"""These are the published sets whose records are small objects. Each is known by its keys."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationFormat, AnnotationRow, RecordContext, has_keys
from video_opd.data.readers.cells import RecordError
from video_opd.data.readers.formats.chat_queries import without_prompt
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Choice, Sample
from video_opd.grounding.choices import LETTERS, match_option, split_question, without_letters
from video_opd.utils.files import JsonObject

# DiDeMo's labellers chose among chunks of 5 s, and its scores count the 3 labels that fit best.
_DIDEMO_CHUNK_SECONDS = 5
_DIDEMO_BEST_OF = 3

# Two numbers and a dash, as in "5-10.0".
_PLAIN_RANGE = re.compile(r"\s*([\d.]+)\s*-\s*([\d.]+)\s*")

_TEMPCOMPASS_ASPECTS = {"action", "direction", "speed", "order", "attribute_change"}

_MAX_QUOTED_ANSWER = 60  # characters in a message


# Sets with a record for each video


def _read_timelens_bench(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    return _rows_of_video(
        record, context, record["queries"], record["spans"], record.get("duration")
    )


def _read_activitynet(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    return _rows_of_video(
        record, context, record["sentences"], record["timestamps"], record.get("duration")
    )


def _read_tacos(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # It is shaped like ActivityNet, but counts frames.
    fps = cells.time(record["fps"])
    if fps <= 0:
        raise RecordError("fps must be above 0")

    labels = []
    for frames in record["timestamps"]:
        times = [cells.time(frame) / fps for frame in frames]
        labels.append(times)

    queries = record["sentences"]
    duration = cells.time(record["num_frames"]) / fps
    return _rows_of_video(record, context, queries, labels, duration)


def _rows_of_video(
    record: JsonObject, context: RecordContext, queries: Any, labels: Any, duration: Any
) -> Iterator[AnnotationRow]:
    """Yield the rows of a record that has a list of queries, and a list of their labels."""
    are_lists = isinstance(queries, list) and isinstance(labels, list)
    if not are_lists or len(queries) != len(labels):
        raise RecordError("there are not as many labels as queries")

    # The published files are {video: record}. In a list of records, each names its own video.
    for query, label in zip(queries, labels, strict=True):
        video = context.key or _video_named_in(record)
        yield {"video": video, "query": query, "spans": label, "duration": duration}


def _video_named_in(record: JsonObject) -> str:
    names_and_ids = {}
    for key, value in record.items():
        if isinstance(value, str | int):
            names_and_ids[key] = value
    return sample_from_row(names_and_ids).video


def _read_timelens_100k(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    video_fields = record.copy()
    events = video_fields.pop("events")
    for event in events:
        row = video_fields | event
        if isinstance(row.get("query"), str):
            row["query"] = without_prompt(row["query"])
        yield row


# Sets with a record for each query


def _read_qvhighlights(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    # Sets with absent queries come in this format too, and some write those as [[0, 0]].
    yield sample_from_row(record, zeros_are_none=True)


def _read_vue_tr(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    yield record | {"spans": record["gt"]}


def _read_didemo(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # Each labeller gave a first and a last chunk. The commonest pair comes first, for training.
    votes = Counter(cells.windows(record["times"]))
    spans = []
    for (first_chunk, last_chunk), num_votes in votes.most_common():
        span = [_DIDEMO_CHUNK_SECONDS * first_chunk, _DIDEMO_CHUNK_SECONDS * (last_chunk + 1)]
        spans += [span] * num_votes

    yield {
        "video": record["video"],
        "query": record["description"],
        "spans": spans,
        "id": record.get("annotation_id"),
        "best_of": _DIDEMO_BEST_OF,
    }


def _read_time_r1(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # The id is like "my|didemo|ID|query", and its second part is the source, if it has one.
    id_parts = str(record.get("qid")).split("|")
    yield record | {"source": id_parts[1:2]}


def _read_tvgbench(record: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # Its answer is the label, and its start and end are the clip's.
    label = record["answer"]
    plain_range = _PLAIN_RANGE.fullmatch(str(label))
    if plain_range:
        label = list(plain_range.groups())

    yield {
        "video": record["path"],
        "query": record["question"],
        "spans": label,
        "clip_start": record.get("start"),
        "clip_end": record.get("end"),
        "duration": record["duration"],
        "source": record.get("dataset_name") or (record.get("bins") or {}).get("dataset"),
    }


# Sets of multiple-choice questions


def _read_mvbench(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    row = {
        "clip_start": record.get("start"),
        "clip_end": record.get("end"),
        "fps": record.get("fps"),
        "video": record["video"],
        "query": record["question"],
    }
    categories = {"category": record.get("task_type")}
    yield _question_sample(row, record["candidates"], record["answer"], categories)


def _read_video_mme(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    row = {"video": record["videoID"], "query": record["question"], "id": record.get("question_id")}

    # Its duration is a category: short, medium or long.
    categories = {
        "category": record.get("task_type"),
        "duration": record.get("duration"),
        "domain": record.get("domain"),
    }
    yield _question_sample(row, record["options"], record["answer"], categories)


def _is_tempcompass(record: JsonObject) -> bool:
    if not record or not record.keys() <= _TEMPCOMPASS_ASPECTS:
        return False
    return all(isinstance(entries, list) for entries in record.values())


def _read_tempcompass(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    for _, sample in tempcompass_entries(record, context.key):
        yield sample


def _read_flat_tempcompass(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    # The hub's Parquet file has a row for each entry, which names its aspect and its video.
    entries_by_aspect = {record["dim"]: [record]}
    for _, sample in tempcompass_entries(entries_by_aspect, record["video_id"]):
        yield sample


def tempcompass_entries(row: JsonObject, key: str | None) -> Iterator[tuple[JsonObject, Sample]]:
    """Yield each entry of {aspect: [entry]} with its sample, which is about the video `key`."""
    for aspect, entries in row.items():
        for entry in entries:
            # The options are the question's last lines.
            question, options = split_question(entry["question"])
            answer = entry.get("answer", entry.get("gt-answer"))

            question_row = {"video": key, "query": question}
            yield entry, _question_sample(question_row, options, answer, {"category": aspect})


def _question_sample(
    row: AnnotationRow, options: Any, answer: Any, categories: JsonObject
) -> Sample:
    """Return a multiple-choice sample. The answer is an option's text or its letter."""
    sample = sample_from_row(row)
    lettered_options = [cells.text(option) for option in options]
    option_texts = without_letters(lettered_options)
    answer_text = cells.text(answer)

    # An exact match comes first, since an option such as "A" would also pass for a letter.
    if answer_text in option_texts:
        correct: int | None = option_texts.index(answer_text)
    else:
        correct = match_option(answer_text, option_texts)

    if correct is None or not 2 <= len(option_texts) <= len(LETTERS):
        problem = f"the answer {answer_text[:_MAX_QUOTED_ANSWER]!r} is not one of 2 to 26 options"
        sample.problem = sample.problem or problem
        return sample

    category_texts = {}
    for name, value in categories.items():
        if value:
            category_texts[name] = cells.text(value)
    sample.choice = Choice(tuple(option_texts), correct, category_texts)
    return sample


# They are tried in this order, so TACoS comes before ActivityNet, whose keys it has too.
FORMATS = (
    AnnotationFormat("tempcompass", _is_tempcompass, _read_tempcompass),
    AnnotationFormat("timelens-bench", has_keys("queries", "spans"), _read_timelens_bench),
    AnnotationFormat("timelens-100k", has_keys("video_path", "events"), _read_timelens_100k),
    AnnotationFormat(
        "tacos", has_keys("sentences", "timestamps", "fps", "num_frames"), _read_tacos
    ),
    AnnotationFormat("activitynet", has_keys("sentences", "timestamps"), _read_activitynet),
    AnnotationFormat("qvhighlights", has_keys("qid", "vid", "query"), _read_qvhighlights),
    AnnotationFormat("vue-tr", has_keys("query_id", "video_id", "query", "gt"), _read_vue_tr),
    AnnotationFormat(
        "didemo", has_keys("video", "description", "times", "num_segments"), _read_didemo
    ),
    AnnotationFormat(
        "time-r1", has_keys("video", "sentence", "timestamp", "video_start"), _read_time_r1
    ),
    AnnotationFormat(
        "mvbench", has_keys("video", "question", "candidates", "answer"), _read_mvbench
    ),
    AnnotationFormat(
        "video-mme", has_keys("videoID", "question", "options", "answer"), _read_video_mme
    ),
    AnnotationFormat(
        "tempcompass", has_keys("video_id", "question", "answer", "dim"), _read_flat_tempcompass
    ),
    AnnotationFormat(
        "tvgbench", has_keys("path", "question", "answer", "duration"), _read_tvgbench
    ),
)
