"""Ego4D's natural language queries come as one object, which nests videos, clips and queries."""

from collections.abc import Iterator

from video_opd.data.readers import cells
from video_opd.data.readers.base import AnnotationFormat, RecordContext, has_keys
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.samples import Sample
from video_opd.utils.files import JsonObject

_has_clips = has_keys("videos/video_uid", "videos/clips")


def _is_file(document: JsonObject) -> bool:
    if not _has_clips(document):
        return False

    # Ego4D's other tasks nest their videos and clips in the same way.
    for video in document["videos"]:
        if has_keys("clips/annotations/language_queries")(video):
            return True
    return False


def _read_file(document: JsonObject, context: RecordContext) -> Iterator[Sample]:
    for video in document["videos"]:
        for clip in video["clips"]:
            yield from _read_clip(video, clip)


def _read_clip(video: JsonObject, clip: JsonObject) -> Iterator[Sample]:
    footage = {
        "video": video["video_uid"],
        "clip_start": clip["video_start_sec"],
        "clip_end": clip["video_end_sec"],
    }

    for annotation in clip.get("annotations", ()):
        for entry in annotation["language_queries"]:
            # Some entries have no query, and those of the test set have no times.
            if not entry.get("query"):
                continue
            label = {"start": entry.get("clip_start_sec"), "end": entry.get("clip_end_sec")}
            sample = sample_from_row(footage | label | {"query": entry["query"]})

            # The set can be downloaded as whole videos, or as a file for each clip.
            sample.clip_file = cells.name(clip["clip_uid"])
            yield sample


FORMAT = AnnotationFormat("ego4d-nlq", _is_file, _read_file)
