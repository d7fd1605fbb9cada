"""What has happened to an archive since it was indexed. No torch."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from video_opd.data.video_lookup import walk_video_files
from video_opd.labelling.ground_clips import clips_among
from video_opd.retrieval.manifest import FileStamp, Manifest, VideoFile
from video_opd.utils.errors import printable, quote_names
from video_opd.video.fingerprints import spot_check, spot_check_of


@dataclass(frozen=True)
class IndexChanges:
    """The videos that a search of the index does not cover."""

    folder: Path
    new: list[Path] = field(default_factory=list)
    changed: list[Path] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)  # wholly or in part, when it was indexed

    @property
    def message(self) -> str | None:
        """Sentences that name those videos and the remedy, or None if the index covers all."""
        outdated = {"new": self.new, "changed": self.changed, "missing": self.missing}
        counts = []
        for kind, paths in outdated.items():
            if paths:
                counts.append(f"{len(paths):,} {kind} ({_names(paths)})")

        sentences = []
        if counts:
            sentences.append(
                f"Some videos have changed since they were indexed, and are not searched: "
                f"{', '.join(counts)}. To update the index, run: "
                f"video-opd index --index {shlex.quote(str(self.folder))}"
            )
        if self.unreadable:
            unread_note = f"All or a part of these could not be read: {_names(self.unreadable)}."
            sentences.insert(0, unread_note)
        return printable(" ".join(sentences)) or None


def find_changes(folder: Path, manifest: Manifest) -> IndexChanges:
    """Look at every listed video, and through the folders that the index was given."""
    changes = IndexChanges(folder, new=_new_videos(manifest))
    indexed = manifest.footage

    for video in manifest.videos:
        if is_unchanged(video):
            if video.error or indexed[video.fingerprint].unread:
                changes.unreadable.append(video.path)
        elif FileStamp.of(video.path):
            changes.changed.append(video.path)
        else:
            changes.missing.append(video.path)
    return changes


def is_unchanged(video: VideoFile) -> bool:
    """Return whether the file is there, and holds what was indexed."""
    stamp = FileStamp.of(video.path)
    if stamp is None or stamp.size != video.stamp.size:
        return False

    # Copying a file changes its times. Reading every byte again would make a search take hours.
    return stamp == video.stamp or spot_check(video.path) == spot_check_of(video.fingerprint)


def _new_videos(manifest: Manifest) -> list[Path]:
    listed_paths = {video.path for video in manifest.videos}

    unlisted_paths: set[Path] = set()
    for source in manifest.sources:
        # `Path.is_file` would raise if the source's file server does not answer.
        paths = [source] if os.path.isfile(source) else walk_video_files(source)  # noqa: PTH113
        unlisted_paths.update(path for path in paths if path not in listed_paths)

    # No update would take in a link that leads nowhere, or a clip that a search has cut.
    unlisted_paths = {path for path in unlisted_paths if FileStamp.of(path)}
    unlisted_paths -= clips_among(unlisted_paths, None)
    if not unlisted_paths:
        return []

    # Of several links to one file, only the first is listed.
    listed_files = {os.path.realpath(path) for path in listed_paths}
    return sorted(path for path in unlisted_paths if os.path.realpath(path) not in listed_files)


def _names(paths: list[Path]) -> str:
    return quote_names([path.name for path in paths])
