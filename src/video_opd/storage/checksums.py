"""Telling whether someone has edited the files that a command last left in a folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from video_opd.storage.overwrite import content_hash, is_stored_json, refuse_edited
from video_opd.storage.schemas import JOURNAL


class Checksums:
    """The hashes of a command's files, in a hidden file of the folder that holds them.

    There are none while the files are being written, since a kill would leave them out of date.
    Without any, no file counts as changed.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._file = folder / f".{name}.checksums"

    def changed(self, paths: Iterable[Path]) -> list[Path]:
        """Return the paths at which there is something other than what the command left."""
        if not is_stored_json(self._file, "hashes"):
            return []
        hashes = JOURNAL.read(self._file)["hashes"]

        changed_paths = []
        for path in paths:
            if not path.exists():
                continue
            stored_hash = hashes.get(self._name(path), "")
            if content_hash(path) != stored_hash:
                changed_paths.append(path)
        return changed_paths

    def refuse_changes(self, paths: Iterable[Path]) -> None:
        """Raise if someone has changed one of the files, or has put a file of their own there."""
        refuse_edited(self.changed(paths))

    @contextmanager
    def rewriting(self, paths: Sequence[Path]) -> Iterator[None]:
        """Let the block write or delete these files, unless someone has changed one."""
        self.refuse_changes(paths)
        self.forget()
        try:
            yield
        finally:
            self.record(paths)

    def forget(self) -> None:
        """Drop the hashes, before the files are written again."""
        self._file.unlink(missing_ok=True)

    def record(self, paths: Iterable[Path]) -> None:
        """Store the hashes of the files, which must all be the command's own."""
        # A failure here must not hide the error that ended the command, or spoil its success.
        with suppress(OSError):
            hashes = {}
            for path in paths:
                if path.is_file():
                    hashes[self._name(path)] = content_hash(path)
            JOURNAL.write(self._file, {"hashes": hashes})

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
