"""A video's fingerprint: a hash of its content alone, from 256 KiB of it however large it is."""

import hashlib
import os
from pathlib import Path

from video_opd.video.frame_folder import frames_in

UNREADABLE = "unreadable"

# Fingerprints are stored, so a change to any of these makes every video look changed.
_BLOCK_COUNT = 16
_BLOCK_BYTES = 16 * 1024
_HEX_DIGITS = 24


def fingerprint(path: Path) -> str:
    """Return the fingerprint of a video file or a folder of frames, or else `UNREADABLE`."""
    try:
        if path.is_dir():
            return _folder_fingerprint(path)
        return _file_fingerprint(path)
    except OSError:
        return UNREADABLE


def _file_fingerprint(path: Path) -> str:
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


def _folder_fingerprint(folder: Path) -> str:
    """Return a hash of all the frames' names and sizes, and of the content of up to 16 of them."""
    files = sorted(frames_in(folder))
    stride = 1 + len(files) // _BLOCK_COUNT

    names_and_sizes = []
    content_hashes = []
    for index, file in enumerate(files):
        names_and_sizes.append((file.name, file.stat().st_size))
        if index % stride == 0:
            content_hashes.append(_file_fingerprint(file))

    # `ascii` escapes a name that is not valid UTF-8, which could not be encoded otherwise.
    description = ascii((names_and_sizes, content_hashes))
    return hashlib.sha256(description.encode()).hexdigest()[:_HEX_DIGITS]
