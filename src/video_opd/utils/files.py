"""Writing files so that a reader never sees half of one, and so that two jobs do not collide."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from video_opd.utils.errors import DiskFull, UserError

# An object as a JSON or YAML file holds it, before it is parsed further.
JsonObject = dict[str, Any]

LOCK = ".lock"

# A scratch file for "model" is named like ".model.3fa85f64.part". This matches it up to the suffix.
_RANDOM_DIGITS = 8
_SCRATCH_GLOB = ".*." + "[0-9a-f]" * _RANDOM_DIGITS
_SCRATCH_NAME = re.compile(rf"\.(.+)\.[0-9a-f]{{{_RANDOM_DIGITS}}}\.part")

# Most file systems allow 255 bytes, and a scratch file's name is 15 longer than its file's.
_MAX_NAME_BYTES = 240

# The disk is full, the user's quota is, or the file has reached the largest size allowed.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which replaces `path` once it is complete."""
    with explain_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = scratch_for(path)
        try:
            yield scratch

            if scratch.is_dir() and path.is_dir():
                _replace_folder(path, scratch)
            else:
                scratch.replace(path)
        finally:
            # The scratch path still exists only if something failed.
            _remove(scratch)


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Raise `DiskFull`, which names `path`, if the block finds no room for what it writes."""
    try:
        yield
    except (DiskFull, UserError):
        raise
    except Exception as error:
        # safetensors, tokenizers and torch raise errors of their own, with the system's words.
        for code in _NO_ROOM:
            reason = os.strerror(code)
            has_code = getattr(error, "errno", None) == code
            if has_code or reason in str(error):
                raise DiskFull(code, reason, str(_final_path(path))) from error
        raise


def _final_path(path: Path) -> Path:
    """Return the path that a file in or under a scratch path is going to have."""
    parts = []
    for part in path.parts:
        # A scratch file can have a scratch file of its own.
        while _SCRATCH_NAME.fullmatch(part):
            part = _SCRATCH_NAME.sub(r"\1", part)
        parts.append(part)
    return Path(*parts)


def require_writable(path: Path, flag: str = "--out") -> None:
    """Raise if no file could be written at `path`, so that this shows before any work."""
    for part in path.parts:
        if len(os.fsencode(part)) > _MAX_NAME_BYTES:
            raise UserError(f"The name of {path} is too long. Give a shorter {flag}.")

    # The folders below the nearest one that exists can be made, if that one can be written to.
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise UserError(
            f"{folder} is a file, and cannot be a folder for {flag}. Give another {flag}."
        )
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"You may not write to the folder {folder}. Give another {flag}.")


def scratch_for(path: Path) -> Path:
    """Return a hidden, unique path beside `path`, which `remove_temp_files` recognises."""
    random_part = uuid.uuid4().hex[:_RANDOM_DIGITS]
    return path.with_name(f".{path.name}.{random_part}.part")


def _replace_folder(folder: Path, replacement: Path) -> None:
    # What the new folder does not replace is the user's, such as notes or an evaluation.
    _copy_missing_entries(folder, replacement)

    # A rename cannot replace a folder that has files, so the old one is moved aside first.
    moved_aside = folder.rename(replacement.with_suffix(".old"))
    replacement.rename(folder)
    _remove(moved_aside)


def _copy_missing_entries(source_folder: Path, target_folder: Path) -> None:
    for source in source_folder.iterdir():
        target = target_folder / source.name
        if source.is_dir() and not source.is_symlink():
            target.mkdir(exist_ok=True)
            _copy_missing_entries(source, target)
        elif not target.exists():
            shutil.copy2(source, target, follow_symlinks=False)


def _remove(path: Path) -> None:
    """Delete a file or a folder if it is there. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_temp_files(folder: Path) -> None:
    """Clean up after a kill inside `atomic`. No other job may be writing to the folder."""
    moved_aside = folder.glob(f"{_SCRATCH_GLOB}.old")
    unfinished = folder.glob(f"{_SCRATCH_GLOB}.part")
    for path in [*moved_aside, *unfinished]:
        # ".model.3fa85f64.old" gives "model".
        original_name = path.name.removeprefix(".").rsplit(".", 2)[0]
        original = folder / original_name

        if path.suffix == ".old" and not original.exists():
            # The kill came between the two renames of `_replace_folder`.
            path.rename(original)
        else:
            _remove(path)


@contextmanager
def lock_dir(folder: Path, flag: str = "--out") -> Iterator[None]:
    """Create the folder, and keep a second job out of it while this one writes there."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        with explain_full_disk(folder):
            folder.mkdir(parents=True, exist_ok=True)
    except DiskFull:
        raise
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be a folder: {error.strerror}.") from None

    try:
        with explain_full_disk(folder):
            acquired_lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another job is writing to {folder}. Wait for it, or give another {flag}."
        ) from None

    # Some libraries write files of their own for the job, and do not say where they failed.
    with acquired_lock, explain_full_disk(folder):
        yield


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """Write the pieces as one UTF-8 file, atomically."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(pieces)

        # The content must be on the disk before the rename is, or a power cut leaves an empty file.
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    """Write the value as an indented JSON file, atomically."""
    write_text(path, [json.dumps(value, indent=2, allow_nan=False), "\n"])


def write_jsonl(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Write the rows as a JSON Lines file, atomically."""
    write_text(path, _json_lines(rows))


def append_jsonl(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Add the rows to the end of a JSON Lines file, in one write."""
    content = "".join(_json_lines(rows)).encode()
    with explain_full_disk(path), path.open("a+b") as file:
        # The half line that a kill or a full disk has left must not spoil the next row.
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                content = b"\n" + content
        file.write(content)


def read_log(path: Path) -> Iterator[JsonObject]:
    """Yield the rows of a JSON Lines file that is appended to. A missing file has none."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                row = dict(json.loads(line))
            except (ValueError, TypeError):
                # A kill in the middle of an append leaves half a line.
                continue
            yield row


def _json_lines(rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    for row in rows:
        yield json.dumps(row, allow_nan=False) + "\n"
