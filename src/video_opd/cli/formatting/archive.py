"""The results of `index` and `search` as text."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from video_opd.retrieval.records import IndexEstimate, IndexReport, SearchEntry
from video_opd.utils.errors import printable
from video_opd.utils.progress import as_clock
from video_opd.utils.text_tables import plain_table

_SECONDS_PER_HOUR = 3600


def format_index(report: IndexReport) -> str:
    """Return what `index` did, what the index holds, and how to search it."""
    length = as_clock(report["hours"] * _SECONDS_PER_HOUR)
    lines = [
        f"Videos embedded: {report['embedded']:,}. Moved: {report['moved']:,}. "
        f"Removed: {report['removed']:,}.",
        f"Videos in the index: {report['videos']:,}, which last {length}. "
        f"Their {report['frames']:,} frames take {decimal(report['bytes'])}.",
    ]
    if report["bad_videos"]:
        lines.append(f"Videos that could not be used: {len(report['bad_videos']):,}.")

    folder = shlex.quote(report["index"])
    lines += [
        "",
        "Search it here, or in a browser:",
        f'  video-opd search "what to find" --index {folder}',
        f"  video-opd serve --index {folder}",
    ]
    return "\n".join(lines)


def format_index_estimate(estimate: IndexEstimate) -> str:
    """Return what `index` would do, and what that would take."""
    rows = [
        ("Videos to embed", f"{estimate['videos']:,}"),
        ("Their length", as_clock(estimate["hours"] * _SECONDS_PER_HOUR)),
        ("Frames to embed, about", f"{estimate['frames']:,}"),
        ("Time on this device, about", as_clock(estimate["seconds"])),
        ("Disk, about", decimal(estimate["bytes"])),
        ("Videos that have moved", f"{estimate['moved']:,}"),
        ("Videos to remove", f"{estimate['removed']:,}"),
    ]
    return plain_table(rows)


def format_hits(entries: Sequence[SearchEntry]) -> str:
    """Return a ranked table for each query."""
    if not entries:
        return "Nothing was found."

    entries_by_query = defaultdict(list)
    for entry in entries:
        entries_by_query[entry["query"]].append(entry)

    blocks = []
    for query, own_entries in entries_by_query.items():
        blocks.append(f"{printable(query)}\n{_ranked_table(own_entries)}")
    return "\n\n".join(blocks)


def _ranked_table(entries: Sequence[SearchEntry]) -> str:
    has_confidences = any("confidence" in entry for entry in entries)
    header = ["", "score", "start", "end"]
    if has_confidences:
        header.append("confidence")

    rows: list[list[object]] = [list(header)]
    videos = ["video"]
    for rank, entry in enumerate(entries, start=1):
        row: list[object] = [rank, f"{entry['score']:.3f}"]
        row += [_as_time(entry["start"]), _as_time(entry["end"])]
        if has_confidences:
            row.append(entry.get("confidence", "-"))
        rows.append(row)
        videos.append(printable(_short_path(Path(entry["video"]))))

    # The paths come last and are not aligned, since one may be very long.
    lines = []
    for line, video in zip(plain_table(rows).split("\n"), videos, strict=True):
        lines.append(f"{line}  {video}")
    return "\n".join(lines)


def _as_time(seconds: float) -> str:
    """Return a time as a player shows it, such as "1:02:03.5"."""
    whole_seconds, tenths = divmod(round(10 * seconds), 10)
    minutes, second = divmod(whole_seconds, 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}.{tenths}"


def _short_path(path: Path) -> Path:
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd())
    return path
