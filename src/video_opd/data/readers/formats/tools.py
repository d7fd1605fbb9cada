"""What labelling tools export."""

import io
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

from video_opd.data.readers import cells
from video_opd.data.readers.cells import Unreadable
from video_opd.data.readers.records import Record
from video_opd.data.readers.rows import Format, Place, Row, has
from video_opd.data.samples import BY_MODEL, normalize_column_name
from video_opd.data.video_lookup import video_id
from video_opd.utils.errors import UserError, first_line

MODEL_TIER = re.compile(rf"({BY_MODEL}.*) #\d+")  # in the ELAN files that we write
_CUE = re.compile(r"\s*\d+:\d+:\d+[,.]\d+\s*-->\s*\d")


def _boris(row: Row, at: Place) -> Iterator[Row]:
    """Its clock starts at the observation's offset, and runs on through all of the first player's files."""
    if row.get("behaviortype") == "POINT":
        raise Unreadable("a point event has no length")
    video = row.get("mediafilename") or row.get("mediafile")
    files = re.sub("^player #1:", "", str(row.get("source", "")).split("|")[0]).split(";")
    lengths = (
        str(row.get("mediadurations"))
        .split("|")[0]
        .split(";")[: files.index(video) if video in files else 0]
    )
    before = sum(map(_boris_time, [row.get("timeoffsets") or 0, *lengths]))
    start, end = (round(_boris_time(row[name]) - before, 6) for name in ("starts", "stops"))
    yield {"video": video, "query": row["behavior"], "start": start, "end": end}


def _boris_time(value: Any) -> float:
    return cells.time(value, mark=".,")  # it writes no thousands


def _boris_unpaired(row: Row, at: Place) -> Iterator[Row]:
    raise cells.Incomplete(
        f"{at.path} has BORIS's starts and stops in rows of their own. Export aggregated events instead."
    )


def _epic_kitchens(row: Row, at: Place) -> Iterator[Row]:
    times = {"start": row["starttimestamp"], "end": row["stoptimestamp"]}
    yield {"video": row["videoid"], "query": row["narration"], "id": row["narrationid"], **times}


def _via_segments(row: Row, at: Place) -> Iterator[Row]:
    try:
        video, values = json.loads(row["filelist"])[0], json.loads(row["metadata"])
    except (ValueError, IndexError, RecursionError):
        raise Unreadable("file_list or metadata is not VIA's JSON") from None
    if row["temporalsegmentend"] not in (
        "",
        "undefined",
    ):  # else it is about one frame, or the whole file
        times = {"start": row["temporalsegmentstart"], "end": row["temporalsegmentend"]}
        yield from (
            {"video": video, "query": value, "source": name, **times}
            for name, value in values.items()
        )


def _via_project(project: Row, at: Place) -> Iterator[Row]:
    for segment in (each for each in project["metadata"].values() if len(each["z"]) > 1):
        file = project["file"][
            str(next(iter(project["view"][str(segment["vid"])]["fid_list"]), ""))
        ]
        for number, value in segment["av"].items():
            attribute = project["attribute"][number]
            query = (attribute.get("options") or {}).get(value) or value
            yield {
                "video": _name_in(file["fname"]),
                "query": query,
                "spans": segment["z"][:2],
                "source": attribute["aname"],
            }


def _is_label_studio(task: Row) -> bool:
    if isinstance(task.get("data"), dict):
        return has("annotations/result")(task) or has("predictions/result")(task)
    return any(map(_regions, task.values()))


def _regions(value: Any) -> list[Row]:
    """Frames on a video's timeline, or seconds on its sound's."""
    items = value if isinstance(value, list) else []
    return [
        each
        for each in items
        if has("ranges", "timelinelabels")(each) or has("start", "end", "labels", "channel")(each)
    ]


def _label_studio(task: Row, at: Place) -> Iterator[Row]:
    """The full export, or the short one, which has the data and the regions side by side."""
    data = task["data"] if isinstance(task.get("data"), dict) else task
    named = next(
        (data[name] for name in ("video_path", "video", "video_url") if data.get(name)), None
    )
    named = named or next(
        (v for v in data.values() if isinstance(v, str) and video_id(v) != v.rpartition("/")[2]), ""
    )
    results, by = (
        _results(task)
        if data is not task
        else ([r for v in task.values() for r in _regions(v)], {})
    )
    for region in results:
        spans = [[region["start"], region["end"]]] if "start" in region else []
        if "ranges" in region:
            if not (
                fps := at.columns.fps or cells.time(data.get("fps") or data.get("frameRate") or 0)
            ):
                remedy = "Give --columns fps=RATE, with the frameRate of the project's Video tag, which is 24 if not set."
                raise cells.Incomplete(
                    f"{at.path} counts frames, and Label Studio does not export their rate. {remedy}"
                )
            spans = [
                [(first - 1) / fps, last / fps] for first, last in cells.windows(region["ranges"])
            ]  # from 1
        typed = region["text"] if isinstance(region.get("text"), list) else None
        queries = typed or region.get("timelinelabels") or region.get("labels") or [""]
        if spans:
            origin = by and by | {"confidence": region.get("score")}
            yield from (
                {"video": _name_in(named), "query": query, "spans": spans, **origin}
                for query in queries
            )


def _results(task: Row) -> tuple[list[Row], Row]:
    """The regions of people's annotations or, where there are none yet, of a prediction, with who made that."""
    made, by = [each for each in task.get("annotations") or [] if not each.get("was_cancelled")], {}
    if not task.get("annotations") and (
        made := [p for p in task.get("predictions") or [] if isinstance(p, dict)][-1:]
    ):
        by = {
            "labelled_by": BY_MODEL + str(made[0].get("model_version") or "").removeprefix(BY_MODEL)
        }
    regions: dict[
        object, Row
    ] = {}  # a text that was typed for a region is a result of its own, with the same id
    for number, annotation in enumerate(made):
        for place, result in enumerate(annotation["result"]):
            region = regions.setdefault(
                (number, result.get("id", place)), {"score": result.get("score")}
            )
            region |= result.get("value") or {}
    return list(regions.values()), by


def _name_in(address: str) -> str:
    """The file's own name, where a tool knows it by an address. An upload's gets eight hex digits in front."""
    if not re.match(r"\w{2,10}://|/data/(?:upload|local-files)/", address):
        return address
    parts = urlsplit(address)
    if parts.path.startswith("/data/upload/"):
        return re.sub("^[0-9a-f]{8}-", "", unquote(parts.path).rpartition("/")[2])
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].lstrip("/")


def whole_file(
    path: Path, start: str, lines: Iterator[Record]
) -> tuple[str, Iterator[Record]] | None:
    """The name and the rows of a format that is neither JSON nor a table, if a text that has this `start` is one."""
    if "<ANNOTATION_DOCUMENT" in start and start.lstrip().startswith("<"):
        return "elan", _elan(path, "".join(line.value for line in lines))
    if start.startswith("WEBVTT") or any(map(_CUE.match, start.split("\n", 4)[:4])):
        kind = "webvtt" if start.startswith("WEBVTT") else "srt"
        return kind, _subtitles(path, kind, [line.value.encode() for line in lines])
    return None


def _elan(path: Path, text: str) -> Iterator[Record]:
    """Not through pympi, which fails on a file that names no schema. An annotation's number stands for its line."""
    try:
        root = ElementTree.fromstring(text.strip())
        media = (
            m.attrib
            for m in root.iter("MEDIA_DESCRIPTOR")
            if not m.get("MIME_TYPE", "").startswith("audio")
        )
        video = next(media, {})
        origin = int(video.get("TIME_ORIGIN", 0))
        times = {
            slot.get("TIME_SLOT_ID"): int(ms) + origin
            for slot in root.iter("TIME_SLOT")
            if (ms := slot.get("TIME_VALUE"))
        }
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{path} is not a whole ELAN file: {first_line(error)}.") from None
    name = (
        unquote(video.get("RELATIVE_MEDIA_URL", "")).removeprefix("./")
        or _name_in(video.get("MEDIA_URL", ""))
        or path.stem
    )
    found = [(tier, each) for tier in root.iter("TIER") for each in tier.iterfind("ANNOTATION/*")]
    by_id = {each.get("ANNOTATION_ID"): (tier, each) for tier, each in found}
    sure = {
        each.get("ANNOTATION_REF"): each.findtext("*")
        for tier, each in found
        if _is_confidence(tier)
    }
    for number, (tier, each) in enumerate(
        (pair for pair in found if not _is_confidence(pair[0])), 1
    ):
        timed = each
        for _ in range(100):  # one on a dependent tier has its parent's times
            if timed.get("ANNOTATION_REF", "") not in by_id:
                break
            timed = by_id[timed.get("ANNOTATION_REF")][1]
        start, end = (times.get(timed.get(f"TIME_SLOT_REF{which}", "")) for which in (1, 2))
        row = {
            "video": name,
            "query": each.findtext("*"),
            "start_ms": start,
            "end_ms": end,
            "source": tier.get("TIER_ID"),
        }
        if by := MODEL_TIER.fullmatch(tier.get("TIER_ID", "")):
            confidence = sure.get(each.get("ANNOTATION_ID"))
            row |= {"source": None} | (
                {"labelled_by": by[1], "confidence": confidence} if confidence else {}
            )
        yield Record(
            number, row, error="it is not aligned to a time" if None in (start, end) else None
        )


def _is_confidence(tier: ElementTree.Element) -> bool:
    return bool(MODEL_TIER.fullmatch(tier.get("PARENT_REF", "")))


def _subtitles(path: Path, kind: str, lines: list[bytes]) -> Iterator[Record]:
    """They are about the video of the same name, less a language such as .en."""
    import av

    video, ends = re.sub(r"\.[a-z]{2}(?:-\w+)?$", "", path.stem), list(accumulate(map(len, lines)))
    try:
        with av.open(io.BytesIO(b"".join(lines)), "r", format=kind) as file:
            for cue in (packet for packet in file.demux() if packet.size):
                text = b" ".join(getattr(each, "dialogue", b"") for each in cue.decode()).decode(
                    errors="replace"
                )
                row = {
                    "video": video,
                    "query": text,
                    "start_ms": cue.pts,
                    "end_ms": (cue.pts or 0) + (cue.duration or 0),
                }
                error = "the next cue's times cannot be read" if "-->" in text else None
                yield Record(bisect_left(ends, (cue.pos or 0) + 1) + 1, row, error=error)
    except av.FFmpegError as error:
        raise UserError(
            f"{path} is not a subtitle file that can be read ({error.strerror})."
        ) from None


def _table(name: str, rows: Callable[[Row, Place], Iterator[Row]], *headers: str) -> Format:
    """A spreadsheet may have changed the headers' case, so they go by their bare names."""
    needed = set(map(normalize_column_name, headers))
    return Format(
        name,
        lambda row: needed <= _bare_names(tuple(row)),
        lambda row, at: rows({normalize_column_name(n): v for n, v in row.items()}, at),
    )


@lru_cache(maxsize=16)
def _bare_names(header: tuple[str, ...]) -> set[str]:
    return set(map(normalize_column_name, header))


TABLES = [
    _table("boris", _boris, "Behavior", "Start (s)", "Stop (s)", "Media file name"),
    _table(
        "boris", _boris, "Behavior", "Start (s)", "Stop (s)", "Media file", "Observation id"
    ),  # up to version 7
    _table("boris", _boris_unpaired, "Behavior", "Time", "Behavior type"),
    _table("boris", _boris_unpaired, "Behavior", "Time", "Media file path"),
    _table(
        "epic-kitchens", _epic_kitchens, "narration_id", "video_id", "narration", "start_timestamp"
    ),
    _table("via", _via_segments, "# CSV_HEADER = metadata_id", "temporal_segment_start"),
]
EXPORTS = [
    Format("via", has("attribute", "file", "metadata", "view"), _via_project),
    Format("label-studio", _is_label_studio, _label_studio),
]
