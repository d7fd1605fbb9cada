"""VIA, the VGG Image Annotator, saves a project as JSON and exports its segments as a table.

Each attribute's value on a segment is a query, and the attribute's name is the query's source.
"""

import json
from collections.abc import Iterator

from video_opd.data.readers.base import AnnotationFormat, AnnotationRow, RecordContext, has_keys
from video_opd.data.readers.cells import RecordError
from video_opd.data.readers.formats.addresses import file_name_in
from video_opd.data.readers.formats.table_format import table_format
from video_opd.utils.files import JsonObject


def _read_project(project: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # A segment is like {"vid": "1", "z": [2, 6], "av": {"1": "0"}}: the id of its view, its times,
    # and its attributes' values by the attributes' ids.
    for segment in project["metadata"].values():
        # With fewer than two times, it is about one frame or the whole file.
        if len(segment["z"]) < 2:
            continue
        file = _file_of_segment(project, segment)

        for attribute_id, value in segment["av"].items():
            # The value is the id of one of the attribute's options, or else free text.
            attribute = project["attribute"][attribute_id]
            options = attribute.get("options") or {}
            query = options.get(value) or value
            yield {
                "video": file_name_in(file["fname"]),
                "query": query,
                "spans": segment["z"][:2],
                "source": attribute["aname"],
            }


def _file_of_segment(project: JsonObject, segment: JsonObject) -> JsonObject:
    """Return the first file of the view that a segment was marked in."""
    files = project["file"]
    view = project["view"][str(segment["vid"])]
    file_id = next(iter(view["fid_list"]), "")
    return files[str(file_id)]


def _read_table_row(segment: JsonObject, context: RecordContext) -> Iterator[AnnotationRow]:
    # Two cells hold JSON: ["a.mp4"], and {"Activity": "a door opens"}.
    try:
        video = json.loads(segment["filelist"])[0]
        values_by_attribute = json.loads(segment["metadata"])
    except (ValueError, IndexError, RecursionError):
        raise RecordError("file_list or metadata is not VIA's JSON") from None

    # With no end, it is about one frame or the whole file.
    end = segment["temporalsegmentend"]
    if end in ("", "undefined"):
        return

    start = segment["temporalsegmentstart"]
    for attribute, value in values_by_attribute.items():
        yield {"video": video, "query": value, "source": attribute, "start": start, "end": end}


PROJECT_FORMAT = AnnotationFormat(
    "via", has_keys("attribute", "file", "metadata", "view"), _read_project
)
TABLE_FORMAT = table_format(
    "via", ("# CSV_HEADER = metadata_id", "temporal_segment_start"), _read_table_row
)
