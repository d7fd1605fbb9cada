"""EPIC-KITCHENS is a table with a row for each narrated action."""

from collections.abc import Iterator

from video_opd.data.readers.base import AnnotationRow, RecordContext
from video_opd.data.readers.formats.table_format import table_format
from video_opd.utils.files import JsonObject


def _read_action(action: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    yield {
        "start": action["starttimestamp"],
        "end": action["stoptimestamp"],
        "video": action["videoid"],
        "query": action["narration"],
        "id": action["narrationid"],
    }


FORMAT = table_format(
    "epic-kitchens", ("narration_id", "video_id", "narration", "start_timestamp"), _read_action
)
