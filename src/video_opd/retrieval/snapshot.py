"""An index as it was at one time, opened for searching. No torch."""

from collections import defaultdict
from pathlib import Path
from typing import Self

import numpy as np

from video_opd.retrieval.changes import is_unchanged
from video_opd.retrieval.manifest import MANIFEST_FILE, FileStamp, VideoFile, read_manifest
from video_opd.retrieval.shards import read_shard
from video_opd.utils.errors import UserError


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
