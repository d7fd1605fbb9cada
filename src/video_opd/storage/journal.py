"""The hidden folder beside an output, which records what we wrote and the answers so far."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from video_opd.storage.overwrite import (
    PathLike,
    check_overwrite,
    content_hash,
    name_from,
    refuse_edited,
)
from video_opd.storage.schemas import JOURNAL
from video_opd.utils.files import (
    JsonObject,
    append_jsonl,
    atomic,
    lock_dir,
    read_log,
    require_writable,
)


class Journal:
    """Knows an output by the hash of its content, so that a user's edits are never overwritten.

    Its files all lie in the folder of `out`.
    """

    def __init__(self, out: Path) -> None:
        self.folder = out.with_name(f".{out.name}.journal")
        self.cache_folder = self.folder / "answers"
        self._log = self.folder / "written.jsonl"

    @contextmanager
    def locked(self, outputs: Iterable[Path], inputs: Iterable[PathLike]) -> Iterator[None]:
        """Keep other jobs out, after refusing any output that is an input or is not ours."""
        paths = list(outputs)
        for path in paths:
            require_writable(path)
        check_overwrite(paths, inputs, is_own_output=True)
        check_overwrite(self._not_ours(paths), [], is_own_output=False)

        with lock_dir(self.folder):
            yield

    def wrote(self, path: Path) -> bool:
        """Return whether the file holds exactly what was written through this journal."""
        return content_hash(path) in self._written_hashes()

    def write(self, files: Mapping[Path, str], videos: Mapping[Path, Path] | None = None) -> None:
        """Write each file's text atomically, unless someone has changed a file meanwhile.

        `videos` gives the video of each file that is about a single one.
        """
        # A job can take hours, so what `locked` checked at its start is checked again.
        refuse_edited(self._not_ours(files))

        latest_entries = self._latest_entries()
        for path, text in files.items():
            content = text.encode(errors="replace")
            entry = {"wrote": sha256(content).hexdigest(), "name": path.name}
            if videos:
                entry["video"] = name_from(self.folder.parent, videos[path])

            # The hash is recorded first, so that no kill leaves a file that passes for the user's.
            if entry != latest_entries.get(path.name):
                append_jsonl(self._log, [JOURNAL.with_version(entry)])
            if entry["wrote"] != content_hash(path):
                with atomic(path) as scratch:
                    scratch.write_bytes(content)

    def remove_others(self, kept: Collection[Path], kept_videos: Iterable[Path]) -> list[Path]:
        """Delete and return the files that were written earlier, unless someone has edited them.

        The files in `kept` stay, and so do those about one of `kept_videos`.
        """
        parent = self.folder.parent
        video_names = {name_from(parent, video) for video in kept_videos}
        written_hashes = self._written_hashes()

        removed = []
        for name, entry in self._latest_entries().items():
            path = parent / Path(name).name
            if path in kept or entry.get("video") in video_names:
                continue
            if content_hash(path) in written_hashes:
                path.unlink()
                removed.append(path)

            # Whatever has this name later is the user's, even a copy of what we wrote.
            append_jsonl(self._log, [JOURNAL.with_version({"gave_up": name})])
        return removed

    def _not_ours(self, paths: Iterable[Path]) -> list[Path]:
        """Return the paths at which there is something that was not written through the journal."""
        written_hashes = self._written_hashes()

        foreign_paths = []
        for path in paths:
            is_taken = path.exists() or path.is_symlink()
            if is_taken and content_hash(path) not in written_hashes:
                foreign_paths.append(path)
        return foreign_paths

    def _written_hashes(self) -> set[str]:
        """Return the hash of every content that was ever written through this journal."""
        hashes = set()
        for entry in self._entries():
            if "wrote" in entry:
                hashes.add(entry["wrote"])
        return hashes

    def _latest_entries(self) -> dict[str, JsonObject]:
        """Return the last entry for each file that is still an output, by the file's name."""
        entries = {}
        for entry in self._entries():
            if "name" in entry:
                entries[entry["name"]] = entry
            elif "gave_up" in entry:
                entries.pop(entry["gave_up"], None)
        return entries

    def _entries(self) -> Iterator[JsonObject]:
        for log_path in self.folder.glob("*.jsonl"):
            for row in read_log(log_path):
                yield JOURNAL.upgrade(row, log_path)
