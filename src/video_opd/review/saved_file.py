"""The file that a review saves to: where it lies, whether it is ours, and how it is replaced."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from video_opd.data.readers.file_text import decode_text, read_bytes, split_lines
from video_opd.data.stamps import REVIEW_FORMAT_COLUMN
from video_opd.storage.schemas import REVIEW
from video_opd.utils.errors import UserError
from video_opd.utils.files import LOCK, explain_full_disk, require_writable

_SUFFIX = ".jsonl"
_ENDING = ".reviewed.jsonl"


class Signature(NamedTuple):
    """What changes when a file is replaced or edited."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Signature | None":
        """Return a file's signature, or None if there is no file."""
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class SavedFile:
    """A JSON Lines file that is always whole, and the hidden folder beside it."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != _SUFFIX:
            raise UserError(f"--out {path} must end in {_SUFFIX}, since a review saves JSON Lines.")
        require_writable(path)

        # Replacing a link would leave the file that it leads to behind.
        self.path = Path(os.path.realpath(path))
        self.folder = self.path.with_name(f".{self.path.name}.journal")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other processes, and keep them out. The lock ends with a killed process."""
        from filelock import FileLock  # slow to import

        with explain_full_disk(self.path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / LOCK):
                yield

    def read(self) -> list[str]:
        """Return the lines that are not blank, or raise if the file is someone else's."""
        lines = _lines_of(self.path)
        if lines and not _are_ours(lines, self.path):
            raise UserError(
                f"{self.path} exists and is not ours to replace. Move it, or give another --out."
            )
        return lines

    def write(self, lines: Iterable[str]) -> Signature | None:
        """Replace the file, and return once that is on the disk. The caller holds the lock."""
        # With one name for it, kills cannot pile up scratch files.
        scratch = self.folder / "next"
        with scratch.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())

        with suppress(FileNotFoundError):
            shutil.copymode(self.path, scratch)
        signature = Signature.of(scratch)
        scratch.replace(self.path)
        _sync_folder(self.path.parent)
        return signature


def default_place(labels: Path | None, index: Path | None) -> Path:
    """Return where to save: beside the labels, or else beside the index, which people delete."""
    if labels and is_saved_review(labels):
        return labels

    source = labels or index
    if source is None:
        raise UserError("There is nothing to review. Give --labels, --index or both.")

    # "." and ".." have no name to build on.
    source = Path(os.path.abspath(source))  # noqa: PTH100 (resolving would follow a link away)
    name = source.stem if source.is_file() else source.name
    return source.parent / f"{name}{_ENDING}"


def is_saved_review(path: Path) -> bool:
    """Return whether a review wrote this file."""
    if not (path.suffix.lower() == _SUFFIX and path.is_file()):
        return False
    try:
        lines = _lines_of(path)
    except UserError:
        # The labels' own reader may know the encoding, and else says what is wrong.
        return False
    return _are_ours(lines, path)


def _lines_of(path: Path) -> list[str]:
    text = decode_text(path, read_bytes(path))
    lines = [line.strip() for line in split_lines(text)]
    return [line for line in lines if line]


def _are_ours(lines: Sequence[str], path: Path) -> bool:
    """Return whether any line has a review's mark, or raise if that is a later release's."""
    for line in lines:
        if REVIEW_FORMAT_COLUMN not in line:
            continue
        try:
            version = int(json.loads(line)[REVIEW_FORMAT_COLUMN])
        except (ValueError, TypeError, KeyError):
            continue
        REVIEW.upgrade({"format_version": version}, path)
        return True
    return False


def _sync_folder(folder: Path) -> None:
    """Put a rename on the disk. Windows opens no folder, and some file systems sync none."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
