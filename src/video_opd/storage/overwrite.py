"""The rule for every command: an output never replaces an input, or a file that is not ours."""

import json
import os
from collections.abc import Iterable, Sequence
from hashlib import file_digest
from pathlib import Path

from video_opd.utils.errors import UserError

PathLike = str | os.PathLike[str]
_FileId = tuple[int, int]  # its device and its inode


def check_overwrite(
    outputs: Iterable[Path], inputs: Iterable[PathLike | None], *, is_own_output: bool
) -> None:
    """Raise unless a command may replace the files and folders in `outputs`.

    `is_own_output` says that those of them that exist were written by this command.
    """
    # Unlike `exists`, this counts a broken link, which is the user's too.
    existing_outputs = [output for output in outputs if os.path.lexists(output)]
    if not existing_outputs:
        return

    input_at = _inputs_by_place(inputs)
    for output in existing_outputs:
        if output.exists() and _file_id(output) in input_at:
            input_path = input_at[_file_id(output)]
            raise UserError(
                f"Writing {output} would replace the input {input_path}. Give another --out."
            )
        if not is_own_output:
            raise UserError(
                f"{output} exists and is not ours to replace. Move it, or give another --out."
            )


def refuse_edited(paths: Sequence[Path]) -> None:
    """Raise if there are any of these files, which someone has changed since we were there."""
    if not paths:
        return

    first_path, *other_paths = paths
    names = str(first_path)
    if other_paths:
        names += f" and {len(other_paths):,} more"
    raise UserError(
        f"Someone has changed {names}, and an edited file is never replaced. "
        "Move it and run the same command again, or give another --out."
    )


def content_hash(path: Path) -> str | None:
    """Return the hash of a file's bytes, or None if it is no file. We write no links."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def free_name(path: Path) -> Path:
    """Return the path, with as many + at its end as it takes for nothing to be there."""
    while os.path.lexists(path):
        path = path.with_name(f"{path.name}+")
    return path


def name_from(folder: Path, path: Path) -> str:
    """Return a name for `path` that is the same however either is spelt, and if both are moved."""
    try:
        return os.path.relpath(path.resolve(), folder.resolve())
    except ValueError:  # on Windows, they are on different drives
        return str(path.resolve())


def is_stored_json(path: Path, key: str) -> bool:
    """Return whether a file is in one of our JSON formats, and has this key."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and "format_version" in stored and key in stored


def _inputs_by_place(inputs: Iterable[PathLike | None]) -> dict[_FileId, Path]:
    """Return an input for each file that is one, and for each folder above one."""
    input_at: dict[_FileId, Path] = {}
    for name in inputs:
        if not name:
            continue
        path = Path(name).expanduser()

        # `Path.exists` would raise on a name that is too long.
        if not os.path.exists(path):  # noqa: PTH110
            continue
        for place in (path, *path.resolve().parents):
            input_at.setdefault(_file_id(place), path)
    return input_at


def _file_id(path: Path) -> _FileId:
    # Names are not compared, since links and file systems that ignore case give a file several.
    status = path.stat()
    return status.st_dev, status.st_ino
