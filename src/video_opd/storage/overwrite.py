"""The rule for every command: an output never replaces an input, or a file that is not ours."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from video_opd.utils.errors import UserError

PathLike = str | os.PathLike[str]


def check_overwrite(
    outputs: Iterable[Path], inputs: Iterable[PathLike | None], *, is_own_output: bool
) -> None:
    """Raise unless a command may replace the files and folders in `outputs`.

    `is_own_output` says that those of them that exist were written by this command.
    """
    input_paths = [Path(path).expanduser() for path in inputs if path]

    for output in outputs:
        # Unlike `exists`, this counts a broken link, which is the user's too.
        if not os.path.lexists(output):
            continue

        for input_path in input_paths:
            if _is_or_contains(output, input_path):
                raise UserError(
                    f"Writing {output} would replace the input {input_path}. Give another --out."
                )
        if not is_own_output:
            raise UserError(
                f"{output} exists and is not ours to replace. Move it, or give another --out."
            )


def is_stored_json(path: Path, key: str) -> bool:
    """Return whether a file is in one of our JSON formats, and has this key."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and "format_version" in stored and key in stored


def _is_or_contains(output: Path, path: Path) -> bool:
    """Return whether `output` is `path`, or a folder above it."""
    # `Path.exists` would raise on a name that is too long.
    if not os.path.exists(path) or not output.exists():  # noqa: PTH110
        return False

    # Names are not compared, since links and file systems that ignore case give a file several.
    if output.samefile(path):
        return True
    return any(output.samefile(folder) for folder in path.resolve().parents)
