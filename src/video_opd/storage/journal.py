"""The hidden folder beside an output, which records what we wrote and the answers so far."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import file_digest, sha256
from pathlib import Path

from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.storage.schemas import JOURNAL
from video_opd.utils.errors import UserError
from video_opd.utils.files import append_jsonl, atomic, lock_dir, read_log


class Journal:
    """Knows an output by the hash of its content, so that a user's edits are never overwritten."""

    def __init__(self, out: Path) -> None:
        self.folder = out.with_name(f".{out.name}.journal")
        self.cache_folder = self.folder / "answers"

    @contextmanager
    def locked(self, outputs: Iterable[Path], inputs: Iterable[PathLike]) -> Iterator[None]:
        """Keep other jobs out, after refusing any output that is an input or is not ours."""
        written_hashes = self._written_hashes()
        input_paths = list(inputs)
        for output in outputs:
            check_overwrite(
                [output], input_paths, is_own_output=_content_hash(output) in written_hashes
            )

        with lock_dir(self.folder):
            yield

    def wrote(self, path: Path) -> bool:
        """Return whether the file holds exactly what was written through this journal."""
        return _content_hash(path) in self._written_hashes()

    def write(self, files: Mapping[Path, str]) -> None:
        """Write each file's text atomically, unless someone has changed the file meanwhile."""
        written_hashes = self._written_hashes()
        for path, text in files.items():
            # A job can take hours, so what `locked` checked at its start is checked again.
            if path.exists() and _content_hash(path) not in written_hashes:
                raise UserError(
                    f"{path} has been changed meanwhile. "
                    "Move it, and the same command writes it anew."
                )

            # The hash is recorded first, so that no kill leaves a file that passes for the user's.
            content = text.encode(errors="replace")
            entry = JOURNAL.with_version({"wrote": sha256(content).hexdigest()})
            append_jsonl(self.folder / "written.jsonl", [entry])
            with atomic(path) as scratch:
                scratch.write_bytes(content)

    def _written_hashes(self) -> set[str]:
        """Return the hash of every content that was ever written through this journal."""
        hashes = set()
        for log_path in self.folder.glob("*.jsonl"):
            for row in read_log(log_path):
                entry = JOURNAL.upgrade(row, log_path)
                if "wrote" in entry:
                    hashes.add(entry["wrote"])
        return hashes


def _content_hash(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
