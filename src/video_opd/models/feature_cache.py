"""Vision features on disk, for slow machines and repeated data.

An entry is one group of frames, named by a hash of its pixels and of everything that turns pixels
into features. So it cannot go stale, and a frame is known again in any video that shows it.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic

log = logging.getLogger(__name__)

_SUFFIX = ".features"


def fingerprint(modules: Iterable[nn.Module], settings: str) -> bytes:
    digest = hashlib.sha256(settings.encode())
    for module in modules:
        for tensor in module.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


class FeatureCache:
    def __init__(self, folder: Path, gigabytes: float) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"--feature-cache {folder} cannot be a folder: {error.strerror}."
            ) from None
        self._folder, self._limit = folder, gigabytes * 1e9
        self._writable = True
        self._evict()

    def features(
        self,
        model: bytes,
        frames: np.ndarray,
        encode: Callable[[list[int]], Tensor],
        device: torch.device,
    ) -> Tensor:
        """One row for each group in `frames`. `encode` is asked only for those that are not stored."""
        paths = [self._path(model, group) for group in frames]
        rows = {path: row for path in set(paths) if (row := self._read(path)) is not None}
        if missing := {path: index for index, path in enumerate(paths) if path not in rows}:
            for path, row in zip(missing, encode(list(missing.values())), strict=True):
                rows[path] = row
                self._write(path, row)
        return torch.stack([rows[path].to(device) for path in paths])

    def _path(self, model: bytes, group: np.ndarray) -> Path:
        digest = hashlib.sha256(model + str(group.shape).encode())
        digest.update(np.ascontiguousarray(group).data)
        return self._folder / (digest.hexdigest() + _SUFFIX)

    def _read(self, path: Path) -> Tensor | None:
        try:
            row = load(path.read_bytes())["features"]
        except (OSError, SafetensorError, KeyError):
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return row

    def _write(self, path: Path, row: Tensor) -> None:
        if not self._writable:
            return
        try:
            with atomic(path) as scratch:
                self._used += scratch.write_bytes(save({"features": row.contiguous().cpu()}))
        except OSError as error:
            self._writable = False
            log.warning(
                "Cannot write to the feature cache (%s). Going on without adding to it.", error
            )
        if self._used > self._limit:
            self._evict()

    def _evict(self) -> None:
        """Drops the entries unused for longest. It frees a tenth more, so that it need not run per entry."""
        entries = []
        for path in self._folder.glob("[0-9a-f]" * 64 + _SUFFIX):  # and no file of the user's
            with suppress(FileNotFoundError):  # another job may share the folder
                entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        self._used = sum(size for _, size, _ in entries)
        if self._used > self._limit:
            for _, size, path in sorted(entries):
                if self._used <= 0.9 * self._limit:
                    break
                path.unlink(missing_ok=True)
                self._used -= size
