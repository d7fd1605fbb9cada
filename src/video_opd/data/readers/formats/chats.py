"""Fine-tuning and GRPO sets hold conversations about a video. Each user's turn is a sample."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.base import (
    AnnotationFormat,
    AnnotationRow,
    RecordContext,
    first_filled,
    has_keys,
)
from video_opd.data.readers.cells import RecordError
from video_opd.data.readers.columns import LABEL_FIELDS, field_of, fields_of
from video_opd.data.readers.formats.chat_queries import extract_query
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.grounding.answers import parse_answer
from video_opd.utils.files import JsonObject
from video_opd.video.frame_folder import IMAGE_SUFFIXES, frames_in

# The keys under which different trainers keep the same thing.
_TURN_KEYS = ("messages", "conversations", "conversation", "prompt", "problem")
_SOLUTION_KEYS = ("solution", "ground_truth", "answer")
_VIDEO_KEYS_OF_RECORD = ("videos", "video", "video_path", "path")
_VIDEO_KEYS_OF_PART = ("video", "video_url", "path", "url")

# A turn is {"role": "user", "content": ...}, or as ShareGPT has it, {"from": "human", "value": ...}
_has_openai_turns = has_keys("role", "content")
_has_sharegpt_turns = has_keys("from", "value")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

_MAX_QUOTED_ANSWER = 60  # characters in a message


@dataclass(slots=True)
class _Turn:
    """What one speaker says."""

    role: str
    content: Any  # a text, or a list of parts such as {"type": "text", "text": ...}

    def text(self) -> str:
        """Return its text, or that of all of its parts."""
        if isinstance(self.content, str | None):
            return cells.name(self.content)

        texts = []
        for part in self.content:
            texts.append(part.get("text") or "")
        return cells.name(" ".join(texts))


def _is_chat(record: JsonObject) -> bool:
    if "messages" in record and "videos" in record:
        return True

    # A user's own table may hold a prompt too, but with no solution, or beside a query.
    raw_turns = _raw_turns(record)
    if isinstance(raw_turns, list):
        has_turns = _has_openai_turns(raw_turns) or _has_sharegpt_turns(raw_turns)
    else:
        has_turns = isinstance(raw_turns, str) and _solution(record) is not None
    return has_turns and "query" not in fields_of(record)


def _read_chat(record: JsonObject, context: RecordContext) -> Iterator[Sample]:
    turns = _parse_turns(record)
    user_indices = []
    for index, turn in enumerate(turns):
        if turn.role == "user":
            user_indices.append(index)
    if not user_indices:
        raise RecordError("there is no user turn")

    shared_fields = _video_fields(record, turns, context) | {"source": record.get("source")}

    for index in user_indices:
        # The answer is the next turn. A GRPO set has none after the last, but has a solution.
        answer = _reply_to(turns, index)
        if answer is None and index == user_indices[-1]:
            answer = _solution(record)
        spans = _spans_in(answer)

        # A single question with no answer may have its label in the record's own columns.
        label = {"spans": spans}
        if answer is None and len(user_indices) == 1:
            label = _label_columns(record)

        query = extract_query(turns[index].text())
        sample = sample_from_row(shared_fields | {"query": query} | label)
        if answer and spans is None and not sample.problem:
            sample.problem = f"the answer {answer[:_MAX_QUOTED_ANSWER]!r} holds no span"
        yield sample


def _raw_turns(record: JsonObject) -> Any:
    """Return the conversation as the record has it, or None if it has none."""
    for key in _TURN_KEYS:
        if record.get(key) is not None:
            return _parse_if_json_list(record[key])
    return None


def _parse_if_json_list(value: Any) -> Any:
    # Parquet and CSV files often hold a list as its JSON.
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value

    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _parse_turns(record: JsonObject) -> list[_Turn]:
    raw_turns = _raw_turns(record)
    if isinstance(raw_turns, str):
        return [_Turn("user", raw_turns)]

    turns = []
    for raw_turn in raw_turns:
        if "from" in raw_turn:
            role = _standard_role(raw_turn["from"])
            content = raw_turn["value"]
        else:
            role = _standard_role(raw_turn["role"])
            content = raw_turn["content"]
        turns.append(_Turn(role, content))
    return turns


def _standard_role(speaker: object) -> str:
    """Return a role in OpenAI's words, whatever its case: "Human " is "user"."""
    role = normalize_column_name(unicodedata.normalize("NFKC", str(speaker)))
    return _SHAREGPT_ROLES.get(role, role)


def _reply_to(turns: list[_Turn], index: int) -> Any:
    """Return the text of the next turn, if that is the assistant's and has any."""
    if index + 1 == len(turns):
        return None

    next_turn = turns[index + 1]
    text = next_turn.text()
    if text and next_turn.role == "assistant":
        return text
    return None


def _solution(record: JsonObject) -> Any:
    """Return the record's own answer to its last question, or None if it has none about time."""
    solution = _first_solution(record)

    # This is where verl keeps it.
    reward_model = record.get("reward_model")
    if solution is None and isinstance(reward_model, dict):
        solution = _first_solution(reward_model)

    if not isinstance(solution, str):
        return solution

    # An "answer" with no span in it belongs to a question that is not about time.
    is_from_answer = solution is record.get("answer")
    if is_from_answer and parse_answer(solution) is None:
        return None
    return solution.strip()


def _first_solution(mapping: JsonObject) -> Any:
    # An empty list counts, since it says that the query does not occur.
    for key in _SOLUTION_KEYS:
        if mapping.get(key) is not None:
            return mapping[key]
    return None


def _label_columns(record: JsonObject) -> AnnotationRow:
    columns = {}
    for key, value in record.items():
        if field_of(key) in LABEL_FIELDS:
            columns[key] = value
    return columns


def _spans_in(answer: Any) -> Any:
    """Return an answer as a cell of spans, or None if it is a text that holds none."""
    spans = answer
    if isinstance(answer, str):
        spans = parse_answer(answer)

    # A cell holds lists, as JSON does.
    if isinstance(spans, tuple):
        return [list(span) for span in spans]
    return spans


def _video_fields(record: JsonObject, turns: list[_Turn], context: RecordContext) -> AnnotationRow:
    """Return the fields that name the video and its clip, from the record or from a turn's part."""
    video = _parse_if_json_list(first_filled(record, _VIDEO_KEYS_OF_RECORD))
    if isinstance(video, list) and len(video) == 1:
        video = video[0]

    # A part is like {"type": "video", "video": "a.mp4", "fps": 2}. The record may hold one itself.
    part = video if isinstance(video, dict) else _first_video_part(turns)
    if video is None or video is part:
        video = first_filled(part, _VIDEO_KEYS_OF_PART)

    # OpenAI's parts nest once more: {"video_url": {"url": "file://a.mp4"}}.
    if isinstance(video, dict):
        video = video.get("url")

    clip = {
        "clip_start": part.get("video_start", record.get("video_start")),
        "clip_end": part.get("video_end", record.get("video_end")),
    }
    if _is_list_of_frames(video):
        fps = first_filled(part, ("sample_fps", "fps")) or record.get("fps")
        return clip | _frame_folder_fields(video, fps, context)

    if isinstance(video, str):
        video = video.removeprefix("file://")
    return clip | {"video": video}


def _first_video_part(turns: list[_Turn]) -> JsonObject:
    for turn in turns:
        if not isinstance(turn.content, list):
            continue
        for part in turn.content:
            # Its type is "video" or "video_url".
            if "video" in part.get("type", ""):
                return part
    return {}


def _is_list_of_frames(video: Any) -> bool:
    if not isinstance(video, list) or not video:
        return False
    return PurePosixPath(video[0]).suffix.lower() in IMAGE_SUFFIXES


def _frame_folder_fields(frames: list[str], fps: Any, context: RecordContext) -> AnnotationRow:
    """Return the fields of a video that is given as a list of image files."""
    folders = set()
    for frame in frames:
        frame_path = PurePosixPath(frame.removeprefix("file://"))
        folders.add(str(frame_path.parent))
    has_several_folders = len(folders) > 1
    folder = folders.pop()

    # The whole folder will be the video, so the list must be neither more nor less than that.
    folder_path = context.path.parent / folder
    if has_several_folders or (folder_path.is_dir() and len(frames_in(folder_path)) != len(frames)):
        raise RecordError("the frames that are listed are not all those of one folder")

    fps = fps or context.overrides.fps
    if not fps:
        raise RecordError("a list of frames needs its rate; give --columns fps=RATE")

    # A rate that is written as "0" has passed the test above, and must not divide by zero.
    duration = len(frames) / (cells.time(fps) or 1)
    return {"video": folder, "fps": fps, "duration": duration}


FORMAT = AnnotationFormat("messages", _is_chat, _read_chat)
