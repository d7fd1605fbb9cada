"""The published formats. Each is known by its keys, and turns a record into samples."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from video_opd.data.annotations import cells
from video_opd.data.annotations.cells import Unreadable
from video_opd.data.annotations.rows import sample_from
from video_opd.data.samples import Choice, Sample
from video_opd.grounding.answers import answered
from video_opd.grounding.choices import LETTERS, match_option, split_question, without_letters

Row = dict[str, Any]

CHARADES_LINE = re.compile(r"\s*(\S+)\s+(\S+)\s+([^\s#]+)\s*##(.*)", re.DOTALL)
_DIDEMO_CHUNK = 5  # seconds
_PLAIN_RANGE = re.compile(r"\s*([\d.]+)\s*-\s*([\d.]+)\s*")
_QUERY_IN_PROMPT = re.compile(
    r"""(?:sentence|event|query|description|activity)\b[:\s]{0,3}(['"“])(.{1,2000}?)(?:\1|”)(?=[,.?]?(?:\s+[a-zA-Z]{2}|\s*$))"""
    r"""(?![^']{0,2000}[\w.]'(?!\w))"""  # in "the kids' toys fall'", the first is an apostrophe
    r"""|\b(?:query|event|sentence|description):[ ]{0,3}([^\n]{1,2000})""",
    re.IGNORECASE | re.DOTALL,
)
_TIMELENS_PROMPT = re.compile(r"described by the sentence '(.{0,10000})', determining its", re.DOTALL)


class Format(NamedTuple):
    name: str
    keys: set[str]  # a record that has all of these is of this format
    read: Callable[[Row, str | None], Iterator[Sample]]  # from the record, and the key that it stands under


def charades(line: str) -> Iterator[Sample]:
    if not (match := CHARADES_LINE.fullmatch(line)):
        raise Unreadable("expected 'ID start end##query'")
    yield sample_from(dict(zip(("video", "start", "end", "query"), match.groups(), strict=True)))


def _per_video(video: Any, queries: Any, labels: Any, **more: Any) -> Iterator[Sample]:
    if not isinstance(queries, list) or not isinstance(labels, list) or len(queries) != len(labels):
        raise Unreadable("there are not as many labels as queries")
    for query, label in zip(queries, labels, strict=True):
        yield sample_from({"video": video, "query": query, "spans": label, **more})


def _timelens_bench(row: Row, key: str | None) -> Iterator[Sample]:
    return _per_video(key or _video(row), row["queries"], row["spans"], duration=row.get("duration"))


def _activitynet(row: Row, key: str | None) -> Iterator[Sample]:
    return _per_video(key or _video(row), row["sentences"], row["timestamps"], duration=row.get("duration"))


def _tacos(row: Row, key: str | None) -> Iterator[Sample]:
    fps = cells.time(row["fps"])
    if fps <= 0:
        raise Unreadable("fps must be above 0")
    labels = [[cells.time(frame) / fps for frame in label] for label in row["timestamps"]]
    return _per_video(key or _video(row), row["sentences"], labels, duration=cells.time(row["num_frames"]) / fps)


def _timelens_100k(row: Row, key: str | None) -> Iterator[Sample]:
    video = {name: value for name, value in row.items() if name != "events"}
    return (sample_from(video | event) for event in row["events"])


def _didemo(row: Row, key: str | None) -> Iterator[Sample]:
    """A pair of inclusive chunks from each labeller. The commonest comes first, for training."""
    votes = Counter(cells.windows(row["times"])).most_common()
    spans = [[_DIDEMO_CHUNK * first, _DIDEMO_CHUNK * (last + 1)] for (first, last), n in votes for _ in range(n)]
    sample = sample_from(
        {"video": row["video"], "query": row["description"], "spans": spans, "id": row.get("annotation_id")}
    )
    sample.best_of = 3
    yield sample


def _time_r1(row: Row, key: str | None) -> Iterator[Sample]:
    source = str(row.get("qid")).split("|")[1:2]  # "my|didemo|ID|query"
    yield sample_from(row | {"source": source})


def _tvgbench(row: Row, key: str | None) -> Iterator[Sample]:
    """Its start and end are the clip's, and its answer is the label."""
    label = _PLAIN_RANGE.fullmatch(str(row["answer"]))
    yield sample_from(
        {
            "video": row["path"],
            "query": row["question"],
            "spans": list(label.groups()) if label else row["answer"],
            "clip_start": row.get("start"),
            "clip_end": row.get("end"),
            "duration": row["duration"],
            "source": row.get("dataset_name") or (row.get("bins") or {}).get("dataset"),
        }
    )


def _messages(row: Row, key: str | None) -> Iterator[Sample]:
    """The query is inside the user's prompt, and the label is the assistant's answer."""
    asked = None
    turns = [(turn["role"], _turn_text(turn["content"])) for turn in row["messages"]]
    for (role, text), (next_role, answer) in zip(turns, [*turns[1:], ("", "")], strict=False):
        if role == "user":
            asked = text.replace("<video>", " ")
            found = _TIMELENS_PROMPT.search(asked) or _QUERY_IN_PROMPT.search(asked)
            query = found[found.lastindex or 0] if found else asked
            label = answered(answer) if next_role == "assistant" else None
            spans = None if label is None else [list(span) for span in label]
            sample = sample_from({"video": row["videos"], "query": query, "spans": spans, "source": row.get("source")})
            if next_role == "assistant" and answer.strip() and label is None:
                sample.problem = sample.problem or f"the answer {answer[:60]!r} holds no span"
            yield sample
    if asked is None:
        raise Unreadable("there is no user turn")


def _turn_text(content: Any) -> str:
    return cells.name(content if isinstance(content, str | None) else " ".join(p.get("text") or "" for p in content))


def _video(row: Row) -> str:
    return sample_from({name: value for name, value in row.items() if isinstance(value, str | int)}).video


def question(row: Row, options: Any, answer: Any, **categories: Any) -> Sample:
    """A multiple-choice sample. Its answer is an option's text or its letter."""
    sample = sample_from(row)
    texts, right = without_letters([cells.text(option) for option in options]), cells.text(answer)
    correct = texts.index(right) if right in texts else match_option(right, texts)
    if correct is None or not 2 <= len(texts) <= len(LETTERS):
        sample.problem = sample.problem or f"the answer {right[:60]!r} is not one of 2 to 26 options"
    else:
        sample.choice = Choice(tuple(texts), correct, {k: cells.text(v) for k, v in categories.items() if v})
    return sample


def _mvbench(row: Row, key: str | None) -> Iterator[Sample]:
    clip = {"clip_start": row.get("start"), "clip_end": row.get("end"), "fps": row.get("fps")}
    basics = {"video": row["video"], "query": row["question"], **clip}
    yield question(basics, row["candidates"], row["answer"], category=row.get("task_type"))


def _video_mme(row: Row, key: str | None) -> Iterator[Sample]:
    basics = {"video": row["videoID"], "query": row["question"], "id": row.get("question_id")}
    categories = {"category": row.get("task_type"), "duration": row.get("duration"), "domain": row.get("domain")}
    yield question(basics, row["options"], row["answer"], **categories)


def tempcompass_entries(row: Row, key: str | None) -> Iterator[tuple[Row, Sample]]:
    """{aspect: [entry]} under each video's id. The options are the question's last lines."""
    for aspect, entries in row.items():
        for entry in entries:
            asked, options = split_question(entry["question"])
            answer = entry.get("answer", entry.get("gt-answer"))
            yield entry, question({"video": key, "query": asked}, options, answer, category=aspect)


def _tempcompass(row: Row, key: str | None) -> Iterator[Sample]:
    return (sample for _, sample in tempcompass_entries(row, key))


def _tempcompass_rows(row: Row, key: str | None) -> Iterator[Sample]:
    """The same, as the hub's Parquet file has it."""
    return _tempcompass({row["dim"]: [row]}, row["video_id"])


def _vue_tr(row: Row, key: str | None) -> Iterator[Sample]:
    yield sample_from(row | {"spans": row["gt"]})


def _qvhighlights(row: Row, key: str | None) -> Iterator[Sample]:
    """Sets with negatives come in this format too, and some write those as [[0, 0]]."""
    yield sample_from(row, zeros_are_none=True)


_FORMATS = [
    Format("timelens-bench", {"queries", "spans"}, _timelens_bench),
    Format("timelens-100k", {"video_path", "events"}, _timelens_100k),
    Format("tacos", {"sentences", "timestamps", "fps", "num_frames"}, _tacos),
    Format("activitynet", {"sentences", "timestamps"}, _activitynet),
    Format("qvhighlights", {"qid", "vid", "query"}, _qvhighlights),
    Format("vue-tr", {"query_id", "video_id", "query", "gt"}, _vue_tr),
    Format("didemo", {"video", "description", "times", "num_segments"}, _didemo),
    Format("time-r1", {"video", "sentence", "timestamp", "video_start"}, _time_r1),
    Format("mvbench", {"video", "question", "candidates", "answer"}, _mvbench),
    Format("video-mme", {"videoID", "question", "options", "answer"}, _video_mme),
    Format("tempcompass", {"video_id", "question", "answer", "dim"}, _tempcompass_rows),
    Format("tvgbench", {"path", "question", "answer", "duration"}, _tvgbench),
    Format("messages", {"messages", "videos"}, _messages),
]
_TEMPCOMPASS = Format("tempcompass", set(), _tempcompass)
_ASPECTS = {"action", "direction", "speed", "order", "attribute_change"}


def published_format(row: Any) -> Format | None:
    if not isinstance(row, dict):
        return None
    if row and row.keys() <= _ASPECTS and all(isinstance(entries, list) for entries in row.values()):
        return _TEMPCOMPASS
    return next((known for known in _FORMATS if known.keys <= row.keys()), None)
