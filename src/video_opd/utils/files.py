"""Writing files so that a reader never sees half of one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from video_opd.utils.errors import UserError

JsonObject = dict[
    str, Any
]  # an object as a JSON or YAML file holds it, before it is parsed further

LOCK = ".lock"
_SCRATCH = ".*." + "[0-9a-f]" * 8


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which takes `path`'s place once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_for(path)
    try:
        yield scratch
        if scratch.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files
            _carry_over(path, scratch)
            old = path.rename(scratch.with_suffix(".old"))
            scratch.rename(path)
            shutil.rmtree(old)
        else:
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def _carry_over(old: Path, new: Path) -> None:
    """What the new folder does not replace is the user's, such as notes or an evaluation."""
    for path in old.iterdir():
        if not (kept := new / path.name).exists():
            is_folder = path.is_dir() and not path.is_symlink()
            shutil.copytree(path, kept, symlinks=True) if is_folder else shutil.copy2(
                path, kept, follow_symlinks=False
            )


def scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")


def remove_temp_files(folder: Path) -> None:
    """Undoes what a kill inside `atomic` left behind. Only for a folder that no other job writes to."""
    for path in [*folder.glob(f"{_SCRATCH}.old"), *folder.glob(f"{_SCRATCH}.part")]:
        original = folder / path.name[1:].rsplit(".", 2)[0]
        if path.suffix == ".old" and not original.exists():
            path.rename(original)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def lock_dir(folder: Path) -> Iterator[None]:
    """Keeps a second job out of a folder while the first one writes to it."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out {folder} cannot be a folder: {error.strerror}.") from None
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another job is writing to {folder}. Wait for it, or give another --out."
        ) from None
    with held:
        yield


def write_text(path: Path, pieces: Iterable[str]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_text(path, [json.dumps(value, indent=2, allow_nan=False), "\n"])


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, map(_line, rows))


def append_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(map(_line, rows)))


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a file that is appended to, if there is one, without the half lines that kills leave."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError):
                yield dict(json.loads(line))


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
