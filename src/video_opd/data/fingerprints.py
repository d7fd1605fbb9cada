"""A video's fingerprint: of its content alone, and from a quarter of a megabyte however large it is."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from video_opd.data.finder import frames_in
from video_opd.data.samples import Sample

UNREADABLE = "unreadable"
_BLOCKS, _BLOCK = 16, 1 << 14
_THREADS = 16  # a network's file system answers many requests as quickly as one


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


def fingerprints(samples: Iterable[Sample]) -> dict[str, str]:
    """Of each video that was found, by its name."""
    paths = {sample.video_name: sample.path for sample in samples if sample.path}
    each = list(paths.items())

    def share(first: int) -> dict[str, str]:
        return {name: fingerprint(path) for name, path in each[first::_THREADS]}

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(sorted(item for found in pool.map(share, range(_THREADS)) for item in found.items()))


def _of_file(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest, last = hashlib.sha256(str(size).encode()), max(0, size - _BLOCK)
        for offset in sorted({last * index // (_BLOCKS - 1) for index in range(_BLOCKS)}):
            file.seek(offset)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:24]
