"""What a job has found so far. It lies hidden beside the output, so that the same command goes on after a stop."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.storage.schemas import JOURNAL
from video_opd.utils.errors import UserError
from video_opd.utils.files import append_jsonl, atomic, lock_dir, read_log, write_jsonl


class Journal:
    def __init__(self, out: Path) -> None:
        self.folder = out.with_name(f".{out.name}.journal")
        self._log = self.folder / f"{uuid.uuid4().hex}.jsonl"  # each process has its own

    @contextmanager
    def held(self, outputs: Iterable[Path], inputs: Iterable[PathLike]) -> Iterator[None]:
        """Refuses, before any work, outputs that are inputs or that hold anything but what was written from here."""
        written, given = self._written(), list(inputs)
        for output in outputs:
            check_overwrite([output], given, _hash(output) in written)
        with lock_dir(self.folder):
            yield

    def wrote(self, path: Path) -> bool:
        return _hash(path) in self._written()

    def add(self, **row: Any) -> None:
        append_jsonl(self._log, [JOURNAL.with_version(row)])

    def read(self) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        """By their keys: the results, and the steps of the searches that have none yet."""
        results, steps = {}, dict[str, dict[int, Any]]()
        for row in self._rows():
            if "result" in row:
                results[row["key"]] = row["result"]
            elif "step" in row:
                steps.setdefault(row["key"], {})[row["at"]] = row["step"]
        unbroken = {
            key: [its[at] for at in range(min({*range(len(its) + 1)} - {*its}))]
            for key, its in steps.items()
        }
        return results, unbroken

    def write(self, files: Mapping[Path, str]) -> None:
        """Notes each file before it appears, so that no kill leaves one that is taken for the user's."""
        written = self._written()
        for path, text in files.items():
            if path.exists() and _hash(path) not in written:
                raise UserError(
                    f"{path} has been changed meanwhile. Move it, and the same command writes it anew."
                )
            self.add(wrote=sha256(content := text.encode(errors="replace")).hexdigest())
            with atomic(path) as scratch:
                scratch.write_bytes(content)
        self._compact()

    def _compact(self) -> None:
        logs, finished = (
            set(self.folder.glob("*.jsonl")),
            {row["key"] for row in self._rows() if "result" in row},
        )
        write_jsonl(
            self._log,
            (
                JOURNAL.with_version(r)
                for r in self._rows()
                if not ("step" in r and r["key"] in finished)
            ),
        )
        for log in logs - {self._log}:
            log.unlink()

    def _written(self) -> set[str]:
        return {row["wrote"] for row in self._rows() if "wrote" in row}

    def _rows(self) -> Iterator[dict[str, Any]]:
        return (
            JOURNAL.upgrade(row, log)
            for log in sorted(self.folder.glob("*.jsonl"))
            for row in read_log(log)
        )


def _hash(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
