"""An index as it was at one time, opened for searching. No torch."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from video_opd.retrieval.changes import is_unchanged
from video_opd.retrieval.manifest import MANIFEST_FILE, FileStamp, VideoFile, read_manifest
from video_opd.retrieval.shards import read_shard
from video_opd.utils.errors import UserError
from video_opd.video.fingerprints import spot_check, spot_check_of


@dataclass(frozen=True)
class Neighbours:
    """The rows before and after some rows. At a video's edge, a row is its own neighbour."""

    previous: np.ndarray
    next: np.ndarray
    step_counts: np.ndarray  # how many sampled frames each row itself stands for


class Snapshot:
    """A manifest with its arrays. A later `index` replaces those files, and does not change them.

    A video's index is its place in `footage`.
    """

    def __init__(self, folder: Path) -> None:
        self._manifest_path = folder.absolute() / MANIFEST_FILE
        self._stamp = FileStamp.of(self._manifest_path)

        self.manifest = read_manifest(folder)
        self.footage = list(self.manifest.footage.values())
        if not self.footage:
            raise UserError(
                f"The index at {folder} has no video yet. Run video-opd index, and let it finish."
            )

        shards = [read_shard(folder, shard) for shard in self.manifest.shards]
        self.vectors = [shard.vectors for shard in shards]
        self.times = np.concatenate([shard.times for shard in shards])
        self.row_counts = [footage.row_count for footage in self.footage]
        self._first_rows = np.append(0, np.cumsum(self.row_counts))

        self._files_by_content: dict[str, list[VideoFile]] = defaultdict(list)
        for video in self.manifest.videos:
            self._files_by_content[video.fingerprint].append(video)

    @classmethod
    def latest(cls, folder: Path) -> Self:
        """Open the index as it is now, even if `index` is just replacing it."""
        while True:
            stamp = FileStamp.of(folder / MANIFEST_FILE)
            try:
                return cls(folder)
            except UserError:
                # An update deletes the arrays of the old manifest, which may have been read first.
                if FileStamp.of(folder / MANIFEST_FILE) == stamp:
                    raise

    @property
    def is_outdated(self) -> bool:
        """Whether `index` has written another manifest since."""
        return FileStamp.of(self._manifest_path) != self._stamp

    def path_of(self, video_index: int) -> Path | None:
        """Return a file that still holds this video, or None if all are changed or gone."""
        fingerprint = self.footage[video_index].fingerprint
        for video in self._files_by_content[fingerprint]:
            if is_unchanged(video):
                return video.path
        return None

    def video_index_of(self, path: Path) -> int | None:
        """Return the index of the video that a file holds now, or None if it is not indexed."""
        listed = self._listed_files.get(path.absolute())
        if listed and is_unchanged(listed):
            return self._index_of_fingerprint.get(listed.fingerprint)

        # Labels may name a link to an indexed file, or a copy of it.
        indices = self._indices_by_spot_check.get(spot_check(path), [])
        return indices[0] if len(indices) == 1 else None

    def rows_of(self, video_index: int) -> slice:
        """Return where a video's rows stand among all rows."""
        return slice(self._first_rows[video_index], self._first_rows[video_index + 1])

    def vectors_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of some rows, as float32."""
        vectors = np.zeros((len(rows), self.vectors[0].shape[1]), dtype=np.float32)
        first_row = 0
        for shard in self.vectors:
            is_in_shard = (first_row <= rows) & (rows < first_row + len(shard))
            vectors[is_in_shard] = shard[rows[is_in_shard] - first_row]
            first_row += len(shard)
        return vectors

    def neighbours_of(self, rows: np.ndarray) -> Neighbours:
        """Return the rows that come before and after these in their videos."""
        begins_a_video = np.zeros(len(self.times) + 1, dtype=bool)
        begins_a_video[self._first_rows] = True
        previous_rows = np.where(begins_a_video[rows], rows, rows - 1)
        next_rows = np.where(begins_a_video[rows + 1], rows, rows + 1)

        seconds = self.times[rows, 1] - self.times[rows, 0]
        step_counts = (seconds * self.manifest.embedding.fps).clip(min=1).astype(np.float32)
        return Neighbours(previous_rows, next_rows, step_counts)

    @cached_property
    def _listed_files(self) -> dict[Path, VideoFile]:
        return {video.path: video for video in self.manifest.videos}

    @cached_property
    def _index_of_fingerprint(self) -> dict[str, int]:
        return {footage.fingerprint: index for index, footage in enumerate(self.footage)}

    @cached_property
    def _indices_by_spot_check(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, footage in enumerate(self.footage):
            indices[spot_check_of(footage.fingerprint)].append(index)
        return indices
