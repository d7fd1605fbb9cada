"""Hashes of files' whole content, which are remembered so that an archive is read only once.

A hash is remembered in the user's cache folder, under a stamp of its file's status. The stamp holds
the time of the last change, which the system sets and which no copying tool can put back.
"""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from video_opd.utils.cache_folder import cache_folder
from video_opd.utils.files import read_log
from video_opd.utils.progress import progress

log = logging.getLogger(__name__)

_HEX_DIGITS = 24
_BLOCK_BYTES = 4 << 20
_THREADS = 8  # a network file system answers several requests as quickly as one
# Up to this size, reading a file again costs about as much as looking it up.
_SMALL_BYTES = 256 << 10
# File systems round their times, FAT to 2 s, so a file that is younger can change unnoticed.
_SETTLED_SECONDS = 2.5

_lock = threading.Lock()
_hashes_by_log: dict[Path | None, dict[str, str]] = {}


def file_hash(path: Path, stop: threading.Event | None = None) -> str:
    """Return a hash of all of a file's bytes. Setting `stop` cancels the reading."""
    return files_hash(path, [path], stop)


def files_hash(owner: Path, files: Sequence[Path], stop: threading.Event | None = None) -> str:
    """Return one hash of all the bytes of these files, which together make up `owner`."""
    statuses = []
    total_bytes = 0
    for file in files:
        status = file.stat()
        statuses.append(status)
        total_bytes += status.st_size

    if total_bytes <= _SMALL_BYTES:
        return _read_and_hash(files, stop)

    owner = owner.resolve()
    stamp = _stamp(owner, statuses)
    log_path = _log_for(owner.parent)
    known_hashes = _known_hashes(log_path)
    if stamp in known_hashes:
        return known_hashes[stamp]

    # If a file is written to from here on, its stamp changes, and this one is never asked for.
    is_settled = all(_is_settled(status) for status in statuses)
    content_hash = _read_and_hash(files, stop)
    if is_settled:
        known_hashes[stamp] = content_hash
        _append(log_path, stamp, content_hash)
    return content_hash


def hash_all(
    title: str, hash_one: Callable[[Path, threading.Event], str], paths: Sequence[Path]
) -> list[str]:
    """Return `hash_one` of each path, working in threads and showing the progress."""
    hashes = [""] * len(paths)
    indices = iter(range(len(paths)))
    stop = threading.Event()

    # The threads share one iterator, since a task for each path would cost more than most hashes.
    def work(advance: Callable[[str], None]) -> None:
        for index in indices:
            if stop.is_set():
                return
            hashes[index] = hash_one(paths[index], stop)
            advance("")

    with progress(title, len(paths)) as advance, ThreadPoolExecutor(_THREADS) as pool:
        try:
            thread_count = min(len(paths), _THREADS)
            tasks = [pool.submit(work, advance) for _ in range(thread_count)]
            for task in tasks:
                task.result()
        finally:
            stop.set()  # or Ctrl-C would wait for the rest of the archive
    return hashes


def _read_and_hash(files: Sequence[Path], stop: threading.Event | None) -> str:
    whole_digest = hashlib.sha256()
    for path in files:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while True:
                if stop and stop.is_set():
                    raise CancelledError
                block = file.read(_BLOCK_BYTES)
                if not block:
                    break
                digest.update(block)
        whole_digest.update(digest.digest())
    return whole_digest.hexdigest()[:_HEX_DIGITS]


def _stamp(owner: Path, statuses: Sequence[os.stat_result]) -> str:
    """Return a key that changes whenever one of the files is written to or replaced."""
    # The device's number is left out, since it differs among the machines that share a folder.
    digest = hashlib.sha256(os.fsencode(owner))
    for status in statuses:
        fields = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(str(fields).encode())
    return digest.hexdigest()[:_HEX_DIGITS]


def _is_settled(status: os.stat_result) -> bool:
    """Return whether a write from this moment on would give the file other times."""
    # A time may lie in the future, if a file server's clock is ahead.
    now = time.time()
    since_written = abs(now - status.st_mtime)
    since_changed = abs(now - status.st_ctime)
    return min(since_written, since_changed) >= _SETTLED_SECONDS


def _log_for(folder: Path) -> Path | None:
    """Return the file that remembers a folder's hashes, or None for a user with no home."""
    # Each folder has a log of its own, so that a job reads only what concerns it.
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:_HEX_DIGITS]

    root = cache_folder()
    return root / "hashes" / f"{name}.jsonl" if root else None


def _known_hashes(log_path: Path | None) -> dict[str, str]:
    """Return a log's hashes by their stamps. A process reads each log once."""
    with _lock:
        if log_path not in _hashes_by_log:
            _hashes_by_log[log_path] = _read_hashes(log_path) if log_path else {}
        return _hashes_by_log[log_path]


def _read_hashes(log_path: Path) -> dict[str, str]:
    hashes = {}
    with suppress(OSError):
        for row in read_log(log_path):
            hashes.update(row)
    return hashes


def _append(log_path: Path | None, stamp: str, content_hash: str) -> None:
    """Add a hash to a log. Where that fails, only this process remembers it."""
    if not log_path:
        _explain_forgetting()
        return

    # Jobs that append at once need no lock, since a torn line is skipped and only costs a read. The
    # line break comes first, so that such a line spoils no other.
    line = "\n" + json.dumps({stamp: content_hash})
    try:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("a", encoding="utf-8") as file:
            file.write(line)
    except OSError:
        _explain_forgetting()


@cache  # so that it is said once
def _explain_forgetting() -> None:
    log.info(
        "The cache folder cannot be written to, so every job reads its videos and models to hash "
        "them. Set VIDEO_OPD_CACHE to a folder that can."
    )
