"""The one rule for every command: an output never covers an input, or a file that is not ours."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from video_opd.utils.errors import UserError

PathLike = str | os.PathLike[str]


def check_overwrite(outputs: Iterable[Path], inputs: Iterable[PathLike | None], ours: bool) -> None:
    """`outputs` are the files and folders that a command may replace. `ours` says that it wrote those that exist."""
    given = [Path(path).expanduser() for path in inputs if path]
    for output in filter(os.path.lexists, outputs):
        if covered := next((path for path in given if _covers(output, path)), None):
            raise UserError(
                f"Writing {output} would replace the input {covered}. Give another --out."
            )
        if not ours:
            raise UserError(
                f"{output} exists and is not ours to replace. Move it, or give another --out."
            )


def is_stored_json(path: Path, key: str) -> bool:
    """Whether a file is one of our JSON formats that has this key."""
    try:
        return {"format_version", key} <= json.loads(path.read_bytes()).keys()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _covers(output: Path, path: Path) -> bool:
    """By what they are and not by their names, so links and a file system that ignores case hide nothing."""
    if not (os.path.exists(path) and output.exists()):  # noqa: PTH110 (Path's raises on a name that is too long)
        return False
    return any(map(output.samefile, [path, *path.resolve().parents]))
