"""Videos are embedded a segment at a time, and each finished segment is stored. No torch.

So a stop loses minutes of work at most, and the ranks can share even a single long recording.
"""

import math
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from video_opd.grounding.spans import Span
from video_opd.retrieval.manifest import Embedding, Footage
from video_opd.retrieval.shards import Rows, VideoRows
from video_opd.storage.cache import cache_key
from video_opd.utils.files import atomic, remove_temp_files
from video_opd.video.container import Container
from video_opd.video.decoding import frame_count
from video_opd.video.unread import unread_within

FRAMES_PER_SEGMENT = 600

_UNFINISHED_FOLDER = "unfinished"
_SEGMENT_NAME = re.compile(r"segment-[0-9a-f]+\.npz")


@dataclass(frozen=True)
class EmbeddedSegment:
    """What one segment adds to the index. Its times count from the whole video's start."""

    rows: Rows
    end: float
    unread: list[Span]
    remarks: list[str]


def plan_segments(path: Path, fps: float) -> list[Span]:
    """Return the clips that a video is embedded in."""
    with closing(Container(path, None)) as reader:
        segment_count = count_segments(reader, fps)

    starts = []
    for index in range(segment_count):
        starts.append(round(index * FRAMES_PER_SEGMENT / fps, 6))

    # The last has no end, so that it also tells of footage that is missing after the file's end.
    ends = [*starts[1:], math.inf]
    return [Span(start, end) for start, end in zip(starts, ends, strict=True)]


def count_segments(reader: Container, fps: float) -> int:
    """Return the number of segments that a whole video is embedded in."""
    # Each segment of such a file would decode all the earlier ones again.
    if not reader.can_seek:
        return 1
    return math.ceil(frame_count(reader.duration, fps) / FRAMES_PER_SEGMENT)


class SegmentStore:
    """The finished segments of the videos that are not in a shard yet."""

    def __init__(self, index_folder: Path, embedding: Embedding) -> None:
        self._folder = index_folder / _UNFINISHED_FOLDER
        self._settings = [embedding.encoder_version, embedding.fps, embedding.skip_unchanged]

    def save(self, fingerprint: str, clip: Span, segment: EmbeddedSegment) -> None:
        """Store one segment."""
        with atomic(self._path_of(fingerprint, clip)) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                times=segment.rows.times,
                vectors=segment.rows.vectors,
                end=segment.end,
                unread=np.array(segment.unread),
                remarks=np.array(segment.remarks, dtype=str),
            )

    def load(self, fingerprint: str, clip: Span) -> EmbeddedSegment | None:
        """Return a stored segment, or None if it has yet to be embedded."""
        try:
            with self._path_of(fingerprint, clip).open("rb") as file, np.load(file) as arrays:
                rows = Rows(arrays["times"], arrays["vectors"])
                unread = [Span(*stretch) for stretch in arrays["unread"].tolist()]
                remarks = arrays["remarks"].tolist()
                return EmbeddedSegment(rows, arrays["end"].item(), unread, remarks)
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):  # as a power cut leaves it
            return None

    def whole_video(self, fingerprint: str, clips: Sequence[Span]) -> VideoRows | None:
        """Return all of a video's segments together, or None if one is missing."""
        segments = []
        unread: list[Span] = []
        remarks: list[str] = []
        for clip in clips:
            segment = self.load(fingerprint, clip)
            if segment is None:
                return None
            segments.append(segment)
            unread += segment.unread
            remarks += segment.remarks

        rows = Rows.joined([segment.rows for segment in segments])
        footage = Footage(
            fingerprint=fingerprint,
            row_count=len(rows),
            duration=segments[-1].end,
            unread=list(unread_within(unread, 0.0)),
            remarks=list(dict.fromkeys(remarks)),
        )
        return footage, rows

    def clear(self) -> None:
        """Delete all segments. A file with another name is the user's."""
        remove_temp_files(self._folder)
        for path in self._folder.glob("*.npz"):
            if _SEGMENT_NAME.fullmatch(path.name):
                path.unlink()
        with suppress(OSError):
            self._folder.rmdir()

    def _path_of(self, fingerprint: str, clip: Span) -> Path:
        key = cache_key([fingerprint, str(clip), self._settings])
        return self._folder / f"segment-{key}.npz"
