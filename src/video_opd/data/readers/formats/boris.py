"""BORIS, a tool for logging behaviour, exports its events as a table."""

from collections.abc import Iterator
from typing import Any, NoReturn

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationRow, RecordContext
from video_opd.data.readers.formats.table_format import table_format
from video_opd.utils.files import JsonObject

_NO_SUBJECT = "No focal subject"


def _read_aggregated_event(event: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    if event.get("behaviortype") == "POINT":
        raise cells.RecordError("a point event has no length")

    video = event.get("mediafilename") or event.get("mediafile")
    video_start = _start_of_video(event, video)

    # These are the columns "Start (s)" and "Stop (s)".
    start = round(_seconds(event["starts"]) - video_start, 6)
    end = round(_seconds(event["stops"]) - video_start, 6)
    yield {"video": video, "query": _query_of(event), "start": start, "end": end}


def _query_of(event: JsonObject) -> str:
    """Return who does what, and with which modifiers: "goat eats hay"."""
    behavior = cells.text(event["behavior"])
    if not behavior:
        return ""

    words = [behavior]
    subject = cells.text(event.get("subject"))
    if subject and subject != _NO_SUBJECT:
        words.insert(0, subject)

    # These are "Modifier #1", "Modifier #2" and so on, or up to version 7, "Modifiers" with bars.
    for column, value in event.items():
        if column.startswith("modifier"):
            for modifier in cells.text(value).split("|"):
                if not cells.is_blank(modifier):
                    words.append(modifier)
    return " ".join(words)


def _start_of_video(event: JsonObject, video: Any) -> float:
    """Return the time on BORIS's clock at which a video begins.

    The clock starts at the observation's offset, and runs through all of the first player's files.
    """
    # The source is like "player #1:b.mp4;a.mp4|player #2:c.mp4", and the durations "30;20|9".
    sources = _of_first_player(event.get("source", ""))
    files = sources.removeprefix("player #1:").split(";")
    durations = _of_first_player(event.get("mediadurations")).split(";")

    earlier_durations = []
    if video in files:
        earlier_durations = durations[: files.index(video)]

    offset = event.get("timeoffsets") or 0
    return sum(map(_seconds, [offset, *earlier_durations]))


def _of_first_player(cell: Any) -> str:
    return str(cell).split("|")[0]


def _seconds(value: Any) -> float:
    # BORIS writes no thousands, so either mark is a decimal one.
    return cells.time(value, mark=".,")


def _refuse_unpaired_events(event: JsonObject, context: RecordContext) -> NoReturn:
    raise cells.IncompleteRecordError(
        f"{context.path} has BORIS's starts and stops in rows of their own. "
        "Export aggregated events instead."
    )


_EVENT_COLUMNS = ("Behavior", "Start (s)", "Stop (s)")

FORMATS = (
    table_format("boris", (*_EVENT_COLUMNS, "Media file name"), _read_aggregated_event),
    # The same export, up to version 7.
    table_format(
        "boris", (*_EVENT_COLUMNS, "Media file", "Observation id"), _read_aggregated_event
    ),
    # The other export is recognised only to tell the user which one to make.
    table_format("boris", ("Behavior", "Time", "Behavior type"), _refuse_unpaired_events),
    table_format("boris", ("Behavior", "Time", "Media file path"), _refuse_unpaired_events),
)
