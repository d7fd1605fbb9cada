"""Working out how an index differs from the videos on disk. No torch."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from video_opd.retrieval.manifest import FileStamp, Manifest, VideoFile
from video_opd.retrieval.request import IndexRequest
from video_opd.video.fingerprints import UNREADABLE, fingerprint_all

log = logging.getLogger(__name__)


@dataclass
class Update:
    """The videos that an index is going to list, and what has happened to them."""

    videos: list[VideoFile] = field(default_factory=list)
    to_embed: list[VideoFile] = field(default_factory=list)  # one file for each new content
    moved_count: int = 0
    removed_count: int = 0


def plan_update(request: IndexRequest, manifest: Manifest) -> Update:
    """Fingerprint the request's videos, and compare them with the manifest."""
    # The stamps come first, so that a file that changes from here on is noticed.
    stamps = [FileStamp.of(path) for path in request.videos]
    fingerprints = fingerprint_all(request.videos)

    found = {}
    for path, stamp, fingerprint in zip(request.videos, stamps, fingerprints, strict=True):
        if stamp:
            found[path] = VideoFile(path, fingerprint, stamp)
    return compare_with_index(request, manifest, found)


def compare_with_index(
    request: IndexRequest, manifest: Manifest, found: Mapping[Path, VideoFile]
) -> Update:
    """Return the update that takes in the files that were found, and forgets the deleted ones."""
    indexed = manifest.footage
    listed = {video.path: video for video in manifest.videos}
    update = Update()

    new_contents: dict[str, VideoFile] = {}
    for path, video in found.items():
        # A file server that does not answer just now is no reason to lose a video's vectors.
        if video.fingerprint == UNREADABLE and path in listed:
            update.videos.append(listed[path])
            continue

        update.videos.append(video)
        if video.fingerprint == UNREADABLE:
            update.to_embed.append(video)  # trying it gives the reason
        elif video.fingerprint not in indexed:
            new_contents.setdefault(video.fingerprint, video)
    update.to_embed += new_contents.values()

    at_new_paths = {video.fingerprint for video in found.values() if video.path not in listed}
    others = [video for video in manifest.videos if video.path not in found]
    _sort_others(others, at_new_paths, request, update)
    return update


def _sort_others(
    videos: Collection[VideoFile], at_new_paths: set[str], request: IndexRequest, update: Update
) -> None:
    """Keep or forget each listed video that this call did not come across."""
    sources = set(request.sources)

    offline_videos = []
    for video in videos:
        if os.path.exists(video.path):  # noqa: PTH110 (`Path.exists` raises if it may not look)
            update.videos.append(video)
        elif video.fingerprint in at_new_paths:
            update.moved_count += 1
        elif request.prune or _was_deleted(video.path, sources):
            update.removed_count += 1
        else:
            offline_videos.append(video)

    update.videos += offline_videos
    if offline_videos:
        log.warning(
            "Videos whose whole folder is missing or empty: %d, such as %s. They stay in the "
            "index, in case their drive is not connected. To forget them, give --prune.",
            len(offline_videos),
            offline_videos[0].path,
        )


def _was_deleted(path: Path, sources: set[Path]) -> bool:
    """Return whether a missing video's place can be seen, unlike that on a drive that is away."""
    if sources.isdisjoint(path.parents):
        return any(path.parent.glob("*"))

    # A link that leads nowhere is how such a drive looks from inside a folder.
    return not any(parent.is_symlink() and not parent.exists() for parent in path.parents)
