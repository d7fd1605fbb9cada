"""The published sets. Each is known by its keys, and turns a record into rows."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.cells import Unreadable
from video_opd.data.readers.columns import Columns
from video_opd.data.readers.records import read_document
from video_opd.data.readers.rows import Format, Place, Row, has, sample_from
from video_opd.data.readers.tables import csv_records
from video_opd.data.samples import Choice, Sample
from video_opd.grounding.choices import LETTERS, match_option, split_question, without_letters

CHARADES_LINE = re.compile(r"\s*(\S+)\s+(\S+)\s+([^\s#]+)\s*##(.*)", re.DOTALL)
_DIDEMO_CHUNK = 5  # seconds
_PLAIN_RANGE = re.compile(r"\s*([\d.]+)\s*-\s*([\d.]+)\s*")


def _charades(line: str, at: Place) -> Iterator[Row]:
    if not (match := CHARADES_LINE.fullmatch(line)):
        raise Unreadable("expected 'ID start end##query'")
    yield dict(zip(("video", "start", "end", "query"), match.groups(), strict=True))


def _per_video(row: Row, at: Place, queries: Any, labels: Any, duration: Any) -> Iterator[Row]:
    if not isinstance(queries, list) or not isinstance(labels, list) or len(queries) != len(labels):
        raise Unreadable("there are not as many labels as queries")
    for query, label in zip(queries, labels, strict=True):
        yield {"video": at.key or _video(row), "query": query, "spans": label, "duration": duration}


def _timelens_bench(row: Row, at: Place) -> Iterator[Row]:
    return _per_video(row, at, row["queries"], row["spans"], row.get("duration"))


def _activitynet(row: Row, at: Place) -> Iterator[Row]:
    return _per_video(row, at, row["sentences"], row["timestamps"], row.get("duration"))


def _tacos(row: Row, at: Place) -> Iterator[Row]:
    fps = cells.time(row["fps"])
    if fps <= 0:
        raise Unreadable("fps must be above 0")
    labels = [[cells.time(frame) / fps for frame in label] for label in row["timestamps"]]
    return _per_video(row, at, row["sentences"], labels, cells.time(row["num_frames"]) / fps)


def _timelens_100k(row: Row, at: Place) -> Iterator[Row]:
    video = {name: value for name, value in row.items() if name != "events"}
    return (video | event for event in row["events"])


def _didemo(row: Row, at: Place) -> Iterator[Row]:
    """A pair of inclusive chunks from each labeller. The commonest comes first, for training."""
    votes = Counter(cells.windows(row["times"])).most_common()
    spans = [
        [_DIDEMO_CHUNK * first, _DIDEMO_CHUNK * (last + 1)]
        for (first, last), n in votes
        for _ in range(n)
    ]
    yield {
        "video": row["video"],
        "query": row["description"],
        "spans": spans,
        "id": row.get("annotation_id"),
        "best_of": 3,
    }


def _time_r1(row: Row, at: Place) -> Iterator[Row]:
    yield row | {"source": str(row.get("qid")).split("|")[1:2]}  # "my|didemo|ID|query"


def _tvgbench(row: Row, at: Place) -> Iterator[Row]:
    """Its start and end are the clip's, and its answer is the label."""
    label = _PLAIN_RANGE.fullmatch(str(row["answer"]))
    yield {
        "video": row["path"],
        "query": row["question"],
        "spans": list(label.groups()) if label else row["answer"],
        "clip_start": row.get("start"),
        "clip_end": row.get("end"),
        "duration": row["duration"],
        "source": row.get("dataset_name") or (row.get("bins") or {}).get("dataset"),
    }


def _ego4d(whole: Row, at: Place) -> Iterator[Sample]:
    """Some of its entries have no query, and its test set has no times."""
    for video, clip in ((each, clip) for each in whole["videos"] for clip in each["clips"]):
        shown = {
            "video": video["video_uid"],
            "clip_start": clip["video_start_sec"],
            "clip_end": clip["video_end_sec"],
        }
        for asked in (
            asked
            for each in clip.get("annotations", ())
            for asked in each["language_queries"]
            if asked.get("query")
        ):
            label = {"start": asked.get("clip_start_sec"), "end": asked.get("clip_end_sec")}
            sample = sample_from(shown | label | {"query": asked["query"]})
            sample.clip_file = cells.name(clip["clip_uid"])
            yield sample


def _next_gqa(row: Row, at: Place) -> Iterator[Row]:
    """gsub_val.json has the spans, of which a few start before 0, and val.csv the questions."""
    if not (table := at.path.with_name(f"{at.path.stem.removeprefix('gsub_')}.csv")).is_file():
        raise cells.Incomplete(
            f"{at.path} holds NExT-GQA's spans. Put {table.name}, which has their questions, beside it."
        )
    questions = _next_questions(table, table.stat().st_mtime_ns)
    for number, spans in row["location"].items():
        label = [[max(0, start), end] for start, end in spans]
        yield {
            "video": at.key,
            "query": questions.get((at.key, number)),
            "spans": label,
            "duration": row["duration"],
        }


@lru_cache(maxsize=1)
def _next_questions(table: Path, changed: int) -> dict[tuple[Any, Any], str]:
    _, records = csv_records(table, read_document(table).records, Columns())
    return {
        (r.value.get("video_id", r.value.get("video")), r.value["qid"]): r.value["question"]
        for r in records
    }


def _video(row: Row) -> str:
    return sample_from(
        {name: value for name, value in row.items() if isinstance(value, str | int)}
    ).video


def question(row: Row, options: Any, answer: Any, **categories: Any) -> Sample:
    """A multiple-choice sample. Its answer is an option's text or its letter."""
    sample = sample_from(row)
    texts, right = without_letters([cells.text(option) for option in options]), cells.text(answer)
    correct = texts.index(right) if right in texts else match_option(right, texts)
    if correct is None or not 2 <= len(texts) <= len(LETTERS):
        sample.problem = (
            sample.problem or f"the answer {right[:60]!r} is not one of 2 to 26 options"
        )
    else:
        sample.choice = Choice(
            tuple(texts), correct, {k: cells.text(v) for k, v in categories.items() if v}
        )
    return sample


def _mvbench(row: Row, at: Place) -> Iterator[Sample]:
    clip = {"clip_start": row.get("start"), "clip_end": row.get("end"), "fps": row.get("fps")}
    basics = {"video": row["video"], "query": row["question"], **clip}
    yield question(basics, row["candidates"], row["answer"], category=row.get("task_type"))


def _video_mme(row: Row, at: Place) -> Iterator[Sample]:
    basics = {"video": row["videoID"], "query": row["question"], "id": row.get("question_id")}
    categories = {
        "category": row.get("task_type"),
        "duration": row.get("duration"),
        "domain": row.get("domain"),
    }
    yield question(basics, row["options"], row["answer"], **categories)


def tempcompass_entries(row: Row, key: str | None) -> Iterator[tuple[Row, Sample]]:
    """{aspect: [entry]} under each video's id. The options are the question's last lines."""
    for aspect, entries in row.items():
        for entry in entries:
            asked, options = split_question(entry["question"])
            answer = entry.get("answer", entry.get("gt-answer"))
            yield entry, question({"video": key, "query": asked}, options, answer, category=aspect)


def _tempcompass(row: Row, at: Place) -> Iterator[Sample]:
    return (sample for _, sample in tempcompass_entries(row, at.key))


def _tempcompass_rows(row: Row, at: Place) -> Iterator[Sample]:
    """The same, as the hub's Parquet file has it."""
    return _tempcompass({row["dim"]: [row]}, at._replace(key=row["video_id"]))


def _is_tempcompass(row: Row) -> bool:
    return (
        bool(row)
        and row.keys() <= _ASPECTS
        and all(isinstance(entries, list) for entries in row.values())
    )


def _qvhighlights(row: Row, at: Place) -> Iterator[Sample]:
    """Sets with negatives come in this format too, and some write those as [[0, 0]]."""
    yield sample_from(row, zeros_are_none=True)


_ASPECTS = {"action", "direction", "speed", "order", "attribute_change"}
CHARADES = Format("charades-sta", has(), _charades)
EGO4D = Format("ego4d-nlq", has("videos/video_uid", "videos/clips"), _ego4d)
SETS = [
    Format("tempcompass", _is_tempcompass, _tempcompass),
    Format("timelens-bench", has("queries", "spans"), _timelens_bench),
    Format("timelens-100k", has("video_path", "events"), _timelens_100k),
    Format("tacos", has("sentences", "timestamps", "fps", "num_frames"), _tacos),
    Format("activitynet", has("sentences", "timestamps"), _activitynet),
    Format("qvhighlights", has("qid", "vid", "query"), _qvhighlights),
    Format(
        "vue-tr",
        has("query_id", "video_id", "query", "gt"),
        lambda row, _: [row | {"spans": row["gt"]}],
    ),
    Format("didemo", has("video", "description", "times", "num_segments"), _didemo),
    Format("time-r1", has("video", "sentence", "timestamp", "video_start"), _time_r1),
    Format("mvbench", has("video", "question", "candidates", "answer"), _mvbench),
    Format("video-mme", has("videoID", "question", "options", "answer"), _video_mme),
    Format("tempcompass", has("video_id", "question", "answer", "dim"), _tempcompass_rows),
    Format("tvgbench", has("path", "question", "answer", "duration"), _tvgbench),
    Format(
        "next-gqa",
        lambda row: (
            isinstance(row.get("location"), dict) and row.keys() <= {"location", "duration", "fps"}
        ),
        _next_gqa,
    ),
    EGO4D,
]
