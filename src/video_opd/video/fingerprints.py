"""A video's fingerprint: of its content alone, and from a quarter of a megabyte however large it is."""

import hashlib
import os
from pathlib import Path

from video_opd.video.frame_folder import frames_in

UNREADABLE = "unreadable"
_BLOCKS, _BLOCK = 16, 1 << 14


def fingerprint(path: Path) -> str:
    """Of a folder of frames: all their names and sizes, and the content of some."""
    try:
        if not path.is_dir():
            return _of_file(path)
        frames = sorted(frames_in(path))
        listed = [(file.name, file.stat().st_size) for file in frames]
        read = [_of_file(file) for file in frames[:: 1 + len(frames) // _BLOCKS]]
        return hashlib.sha256(ascii((listed, read)).encode()).hexdigest()[:24]
    except OSError:
        return UNREADABLE


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest, last = hashlib.sha256(str(size).encode()), max(0, size - _BLOCK)
        for offset in sorted({last * index // (_BLOCKS - 1) for index in range(_BLOCKS)}):
            file.seek(offset)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:24]
