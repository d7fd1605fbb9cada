"""Writing files so that a reader never sees half of one, and so that two jobs do not collide."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from video_opd.utils.errors import UserError

# An object as a JSON or YAML file holds it, before it is parsed further.
JsonObject = dict[str, Any]

LOCK = ".lock"

# A scratch file for "model" is named like ".model.3fa85f64.part". This matches it up to the suffix.
_RANDOM_DIGITS = 8
_SCRATCH_GLOB = ".*." + "[0-9a-f]" * _RANDOM_DIGITS


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which replaces `path` once it is complete."""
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
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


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
    shutil.rmtree(moved_aside)


def _copy_missing_entries(source_folder: Path, target_folder: Path) -> None:
    for source in source_folder.iterdir():
        target = target_folder / source.name
        if target.exists():
            continue

        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True)
        else:
            shutil.copy2(source, target, follow_symlinks=False)


def remove_temp_files(folder: Path) -> None:
    """Clean up after a kill inside `atomic`. No other job may be writing to the folder."""
    leftovers = [*folder.glob(f"{_SCRATCH_GLOB}.old"), *folder.glob(f"{_SCRATCH_GLOB}.part")]
    for path in leftovers:
        original_name = path.name.removeprefix(".").rsplit(".", 2)[0]
        original = folder / original_name

        if path.suffix == ".old" and not original.exists():
            # The kill came between the two renames of `_replace_folder`.
            path.rename(original)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def lock_dir(folder: Path) -> Iterator[None]:
    """Create the folder, and keep a second job out of it while this one writes there."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out {folder} cannot be a folder: {error.strerror}.") from None

    try:
        acquired_lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another job is writing to {folder}. Wait for it, or give another --out."
        ) from None

    with acquired_lock:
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
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(_json_lines(rows)))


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
