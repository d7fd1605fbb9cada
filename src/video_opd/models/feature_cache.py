"""Vision features on disk, for slow machines and repeated data.

An entry is one group of frames, named by a hash of its pixels and of everything that turns pixels
into features. So it cannot go stale, and a frame is recognised in any video that shows it.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic

log = logging.getLogger(__name__)

# From the indices of some groups of frames to their features, with a row for each group.
EncodeGroups = Callable[[list[int]], Tensor]

_SUFFIX = ".features"
# An entry's name is a SHA-256 in hexadecimal, so this matches no file of the user's.
_ENTRY_PATTERN = "[0-9a-f]" * 64 + _SUFFIX
# Eviction frees a tenth more than it must, so that it need not run after every entry.
_SHARE_KEPT = 0.9


class _Entry(NamedTuple):
    """A stored file. Entries sort from the one that has been unused for longest."""

    used_at: int
    size: int
    path: Path


def fingerprint(modules: Iterable[nn.Module], settings: str) -> bytes:
    """Return a hash of the modules' weights and of the settings that they run with."""
    digest = hashlib.sha256(settings.encode())
    for module in modules:
        for tensor in module.state_dict().values():
            # NumPy has no bf16, so the weights are viewed as bytes.
            weight_bytes = tensor.cpu().flatten().view(torch.uint8)
            digest.update(weight_bytes.numpy().data)
    return digest.digest()


class FeatureCache:
    """A folder of vision features, which drops the least recently used when it is full."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"--feature-cache {folder} cannot be a folder: {error.strerror}."
            ) from None

        self._folder = folder
        self._max_bytes = gigabytes * 1e9
        self._used_bytes = 0
        self._is_writable = True
        self._evict()

    def features(
        self,
        tower_fingerprint: bytes,
        frames: np.ndarray,
        encode: EncodeGroups,
        device: torch.device,
    ) -> Tensor:
        """Return a row of features for each group of `frames`, and encode only the new groups."""
        paths = [self._path(tower_fingerprint, group) for group in frames]

        rows = {}
        for path in set(paths):
            stored_row = self._read(path)
            if stored_row is not None:
                rows[path] = stored_row

        # Equal groups have one path, and so are encoded once.
        missing = {}
        for index, path in enumerate(paths):
            if path not in rows:
                missing[path] = index
        if missing:
            new_rows = encode(list(missing.values()))
            for path, row in zip(missing, new_rows, strict=True):
                rows[path] = row
                self._write(path, row)
        return torch.stack([rows[path].to(device) for path in paths])

    def _path(self, tower_fingerprint: bytes, group: np.ndarray) -> Path:
        digest = hashlib.sha256(tower_fingerprint + str(group.shape).encode())
        digest.update(np.ascontiguousarray(group).data)
        return self._folder / (digest.hexdigest() + _SUFFIX)

    def _read(self, path: Path) -> Tensor | None:
        """Return an entry's features, or None if it is missing or damaged."""
        try:
            row = load(path.read_bytes())["features"]
        except (OSError, SafetensorError, KeyError):
            return None

        # Its time of change marks it as recently used.
        with suppress(OSError):
            os.utime(path)
        return row

    def _write(self, path: Path, row: Tensor) -> None:
        """Store an entry. After one failure, such as a full disk, the cache is only read."""
        if not self._is_writable:
            return

        try:
            with atomic(path) as scratch:
                content = save({"features": row.contiguous().cpu()})
                self._used_bytes += scratch.write_bytes(content)
        except OSError as error:
            self._is_writable = False
            log.warning(
                "Cannot write to the feature cache (%s). Continuing without adding to it.", error
            )

        if self._used_bytes > self._max_bytes:
            self._evict()

    def _evict(self) -> None:
        """Measure the folder, and if it is over its size, drop the least recently used entries."""
        entries = []
        for path in self._folder.glob(_ENTRY_PATTERN):
            # Another job may share the folder, and evict at the same time.
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append(_Entry(status.st_mtime_ns, status.st_size, path))

        self._used_bytes = sum(entry.size for entry in entries)
        if self._used_bytes <= self._max_bytes:
            return

        for entry in sorted(entries):
            if self._used_bytes <= _SHARE_KEPT * self._max_bytes:
                break
            entry.path.unlink(missing_ok=True)
            self._used_bytes -= entry.size
