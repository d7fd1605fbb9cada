"""Conversations about a video, as fine-tuning and GRPO sets hold them. The query is inside the user's turn."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from video_opd.data.readers import cells
from video_opd.data.readers.cells import Unreadable
from video_opd.data.readers.columns import LABEL, fields_of
from video_opd.data.readers.rows import Format, Place, Row, has, sample_from
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.grounding.answers import parse_answer
from video_opd.video.frame_folder import IMAGE_SUFFIXES, frames_in

_TURNS = ("messages", "conversations", "conversation", "prompt", "problem")
_SOLUTIONS = ("solution", "ground_truth", "answer")
_ROLES = {"human": "user", "gpt": "assistant"}
_QUOTED = r"""(?:"([^"]{1,2000})"|“([^”]{1,2000})”|'(.{1,2000}?)'(?!\w))"""
_QUERIES = [  # the surest first. Other words in quotes may be only a part of the query
    re.compile(r"described by the sentence '(.{0,10000})', determining its", re.DOTALL),
    re.compile(
        r"""(?:sentence|event|query|description|activity)\b[:\s]{0,3}(['"“])(.{1,2000}?)(?:\1|”)(?=[,.?]?(?:\s+[a-zA-Z]{2}|\s*$))"""
        r"""(?![^']{0,2000}[\w.]'(?!\w))"""  # in "the kids' toys fall'", the first is an apostrophe
        r"""|\b(?:query|event|sentence|description):[ ]{0,3}([^\n]{1,2000})""",
        re.IGNORECASE | re.DOTALL,
    ),
    re.compile(
        rf"\b(?:when|find|locate|moment|segment|happens?|occurs?)\b[^.?!:\"\n]{{0,200}}:\s{{0,3}}{_QUOTED}"
        r"(?= *(?:[.?!\n]|$))",
        re.IGNORECASE,
    ),
    re.compile(
        rf"^\s*(?:and|what about|how about|find|locate|when (?:does|did|is)) {_QUOTED}"
        r"(?: happen| occur| in the video){0,2}(?:[.?]|\s*$)",
        re.IGNORECASE,
    ),
]


def _is_chat(row: Row) -> bool:
    """A table may hold a prompt too, beside a query of its own or with no solution."""
    if {"messages", "videos"} <= row.keys():
        return True
    turns = _unpacked(next((row[name] for name in _TURNS if row.get(name) is not None), None))
    is_dialogue = isinstance(turns, list) and (
        has("role", "content")(turns) or has("from", "value")(turns)
    )
    return (
        is_dialogue or (isinstance(turns, str) and _solution(row) is not None)
    ) and "query" not in fields_of(row)


def _chat(row: Row, at: Place) -> Iterator[Sample]:
    """A sample for each of the user's turns. Its label is the next turn, or for the last, the record's own."""
    turns = _turns(row)
    if not (asked := [place for place, (role, _) in enumerate(turns) if role == "user"]):
        raise Unreadable("there is no user turn")
    about = _video(row, turns, at) | {"source": row.get("source")}
    for place in asked:
        role, reply = turns[place + 1] if place + 1 < len(turns) else ("", "")
        answer = _text(reply) * (role == "assistant") or (
            _solution(row) if place == asked[-1] else None
        )
        spans = parse_answer(answer) if isinstance(answer, str) else answer
        label = {"spans": [list(span) for span in spans] if isinstance(spans, tuple) else spans}
        if answer is None and len(asked) == 1:
            label = {name: value for name, value in row.items() if fields_of([name]) & LABEL}
        sample = sample_from(about | {"query": _query(_text(turns[place][1]))} | label)
        if answer and spans is None:
            sample.problem = sample.problem or f"the answer {answer[:60]!r} holds no span"
        yield sample


def _turns(row: Row) -> list[tuple[str, Any]]:
    """Who speaks, and a text or a list of parts."""
    turns = _unpacked(next((row[name] for name in _TURNS if row.get(name) is not None), None))
    if isinstance(turns, str):
        return [("user", turns)]
    said = (
        (turn["from"], turn["value"]) if "from" in turn else (turn["role"], turn["content"])
        for turn in turns
    )
    named = (
        (normalize_column_name(unicodedata.normalize("NFKC", str(role))), content)
        for role, content in said
    )
    return [(_ROLES.get(role, role), content) for role, content in named]


def _unpacked(value: Any) -> Any:
    """Parquet and CSV files often hold a list as its JSON."""
    try:
        return (
            json.loads(value)
            if isinstance(value, str) and value.lstrip().startswith("[")
            else value
        )
    except (ValueError, RecursionError):
        return value


def _text(content: Any) -> str:
    return cells.name(
        content
        if isinstance(content, str | None)
        else " ".join(p.get("text") or "" for p in content)
    )


def _query(turn: str) -> str:
    turn = re.sub("<video>|<image>", " ", turn)
    found = next(filter(None, (pattern.search(turn) for pattern in _QUERIES)), None)
    return found[found.lastindex or 0] if found else turn


def _solution(row: Row) -> Any:
    inner = row.get("reward_model")  # where verl keeps it
    holders = [row, inner] if isinstance(inner, dict) else [row]
    found = next(
        (its[name] for its in holders for name in _SOLUTIONS if its.get(name) is not None), None
    )
    if found is row.get("answer") and isinstance(found, str) and parse_answer(found) is None:
        return None  # to a question that is not about time
    return found.strip() if isinstance(found, str) else found


def _video(row: Row, turns: list[tuple[str, Any]], at: Place) -> Row:
    """The fields that name it, from the record or from a turn's part."""
    parts = [part for _, content in turns if isinstance(content, list) for part in content]
    given = next(
        (
            _unpacked(row[name])
            for name in ("videos", "video", "video_path", "path")
            if row.get(name)
        ),
        None,
    )
    video = given[0] if isinstance(given, list) and len(given) == 1 else given
    holder = (
        video
        if isinstance(video, dict)
        else next((p for p in parts if "video" in p.get("type", "")), {})
    )
    if video is None or video is holder:
        video = next(
            (holder[name] for name in ("video", "video_url", "path", "url") if holder.get(name)),
            None,
        )
    video = video.get("url") if isinstance(video, dict) else video
    fields = {
        f"clip_{end}": holder.get(f"video_{end}", row.get(f"video_{end}"))
        for end in ("start", "end")
    }
    if not (
        isinstance(video, list)
        and video
        and PurePosixPath(video[0]).suffix.lower() in IMAGE_SUFFIXES
    ):
        return fields | {
            "video": video.removeprefix("file://") if isinstance(video, str) else video
        }
    folder, *others = {str(PurePosixPath(frame.removeprefix("file://")).parent) for frame in video}
    there = at.path.parent / folder
    if others or (there.is_dir() and len(frames_in(there)) != len(video)):
        raise Unreadable("the frames that are listed are not all those of one folder")
    if not (
        fps := holder.get("sample_fps") or holder.get("fps") or row.get("fps") or at.columns.fps
    ):
        raise Unreadable("a list of frames needs its rate; give --columns fps=RATE")
    return fields | {"video": folder, "fps": fps, "duration": len(video) / (cells.time(fps) or 1)}


CHAT = Format("messages", _is_chat, _chat)
