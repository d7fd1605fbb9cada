"""A video's fingerprint is a hash of its whole content, and of nothing else.

Its first half is a spot check that is read anew every time, and its second half is the remembered
hash of every byte. The spot check tells files apart on drives that keep no time of change.
"""

import hashlib
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from video_opd.storage.file_hashes import file_hash, files_hash, hash_all
from video_opd.video.frame_folder import frames_in

UNREADABLE = "unreadable"

# Fingerprints are stored, so a change to any of these makes every video look changed.
_BLOCK_COUNT = 16
_BLOCK_BYTES = 16 * 1024
_HEX_DIGITS = 24


def fingerprint(path: Path) -> str:
    """Return the fingerprint of a video file or a folder of frames, or else `UNREADABLE`."""
    return _fingerprint(path, None)


def fingerprint_all(paths: Sequence[Path]) -> list[str]:
    """Return each path's `fingerprint`, and show the progress, since new videos are read whole."""
    return hash_all("Hashing videos", _fingerprint, paths)


def spot_check_all(paths: Sequence[Path]) -> list[str]:
    """Return the first half of each path's `fingerprint`, which reads little of a video."""
    return hash_all("Checking videos", lambda path, _stop: spot_check(path), paths)


def spot_check_of(whole_fingerprint: str) -> str:
    """Return the half of a fingerprint that `spot_check` gives."""
    return whole_fingerprint[:_HEX_DIGITS]


def spot_check(path: Path) -> str:
    """Return the first half of a path's `fingerprint`, or else `UNREADABLE`."""
    with suppress(OSError):
        if path.is_dir():
            return _spot_check_folder(sorted(frames_in(path)))
        if path.is_file():
            return _spot_check_file(path)
    return UNREADABLE


def _fingerprint(path: Path, stop: threading.Event | None) -> str:
    try:
        if path.is_dir():
            # A link to nowhere stands among the frames, but has no content.
            frames = sorted(frames_in(path))
            files = [frame for frame in frames if frame.is_file()]
            return _spot_check_folder(frames) + files_hash(path, files, stop)

        # A pipe or a device might never end.
        if path.is_file():
            return _spot_check_file(path) + file_hash(path, stop)
    except OSError:
        return UNREADABLE
    return UNREADABLE


def _spot_check_file(path: Path) -> str:
    """Return a hash of a file's size and of evenly spread blocks, from its first to its last."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())

        # In a small file, several blocks begin at the same offset. Each offset is read once.
        last_offset = max(0, size - _BLOCK_BYTES)
        offsets = set()
        for index in range(_BLOCK_COUNT):
            offsets.add(last_offset * index // (_BLOCK_COUNT - 1))

        for offset in sorted(offsets):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:_HEX_DIGITS]


def _spot_check_folder(frames: Sequence[Path]) -> str:
    """Return a hash of all the frames' names and sizes, and of the content of up to 16 of them."""
    stride = 1 + len(frames) // _BLOCK_COUNT

    names_and_sizes: list[tuple[str, int | None]] = []
    content_hashes = []
    for index, frame in enumerate(frames):
        if not frame.is_file():
            names_and_sizes.append((frame.name, None))
            continue
        names_and_sizes.append((frame.name, frame.stat().st_size))
        if index % stride == 0:
            content_hashes.append(_spot_check_file(frame))

    # `ascii` escapes a name that is not valid UTF-8, which could not be encoded otherwise.
    description = ascii((names_and_sizes, content_hashes))
    return hashlib.sha256(description.encode()).hexdigest()[:_HEX_DIGITS]
