"""Working out how an index differs from the videos on disk. No torch."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from video_opd.retrieval.manifest import FileStamp, Manifest, VideoFile
from video_opd.retrieval.request import IndexRequest
from video_opd.video.fingerprints import UNREADABLE, fingerprint_all, spot_check_all, spot_check_of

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
    stamps = _stamps_of(request.videos)

    fingerprints = _stored_fingerprints(manifest, stamps)
    unknown_paths = [path for path in stamps if path not in fingerprints]
    fingerprints.update(zip(unknown_paths, fingerprint_all(unknown_paths), strict=True))

    found = {}
    for path, stamp in stamps.items():
        found[path] = VideoFile(path, fingerprints[path], stamp)
    return compare_with_index(request, manifest, found)


def _stamps_of(paths: Collection[Path]) -> dict[Path, FileStamp]:
    """Return the stamp of each path that leads to a file, and warn of the others."""
    stamps = {}
    unreachable_paths = []
    for path in paths:
        stamp = FileStamp.of(path)
        if stamp:
            stamps[path] = stamp
        else:
            unreachable_paths.append(path)

    if unreachable_paths:
        log.warning(
            "Names that lead to no file, as a broken link does: %d, such as %s.",
            len(unreachable_paths),
            unreachable_paths[0],
        )
    return stamps


def _stored_fingerprints(manifest: Manifest, stamps: Mapping[Path, FileStamp]) -> dict[Path, str]:
    """Return the fingerprints of the indexed videos that have not been touched since."""
    # A job in a fresh container has no cache of hashes, and would read the whole archive again.
    untouched = []
    for video in manifest.videos:
        if not video.error and stamps.get(video.path) == video.stamp:
            untouched.append(video)
    spot_checks = spot_check_all([video.path for video in untouched])

    fingerprints = {}
    for video, spot_check in zip(untouched, spot_checks, strict=True):
        if spot_check == spot_check_of(video.fingerprint):
            fingerprints[video.path] = video.fingerprint
    return fingerprints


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
        if FileStamp.of(video.path):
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
            "Videos that cannot be reached, or whose whole folder is missing or empty: %d, such "
            "as %s. They stay in the index, in case their drive is not connected. "
            "To forget them, give --prune.",
            len(offline_videos),
            offline_videos[0].path,
        )


def _was_deleted(path: Path, sources: set[Path]) -> bool:
    """Return whether a missing video's place can be seen, unlike that on a drive that is away."""
    if not _is_surely_absent(path):
        return False
    if sources.isdisjoint(path.parents):
        return _has_entries(path.parent)

    # From inside a folder, such a drive is a link that leads nowhere, or to a bare mount point.
    links = [parent for parent in path.parents if parent.is_symlink()]
    return all(_has_entries(link) for link in links)


def _is_surely_absent(path: Path) -> bool:
    """Return whether the file system says that nothing has this name, not even a broken link."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:  # such as a file server that does not answer, or a folder that is locked
        return False
    return False


def _has_entries(folder: Path) -> bool:
    # `Path.glob` would list all of a large folder, once for each video that is missing from it.
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False
