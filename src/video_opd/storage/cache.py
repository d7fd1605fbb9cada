"""The store of finished work, from which a stopped job resumes and a later one reuses results."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from video_opd.storage.schemas import RESULT_CACHE
from video_opd.utils.files import explain_full_disk, read_log
from video_opd.version import ANSWERS_AS_IN

# Everything that a result depends on other than its sample, such as a hash of a model's weights.
CacheSettings = Mapping[str, object]

# A new release of one of these can change a frame or a logit, and so an answer.
_LIBRARIES = ("transformers", "torch", "av")


def cache_key(parts: object) -> str:
    """Return a short hash of any value that JSON can hold."""
    text = json.dumps(parts, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def settings_key(settings: object) -> str:
    """Return the key of the results that this release's code gives with these settings.

    Every cache is named by this, so none can outlive a change to the parser or to a library.
    """
    return cache_key([ANSWERS_AS_IN, library_versions(), settings])


@cache
def library_versions() -> dict[str, str]:
    """Return the release of each library that answers depend on."""
    versions = {}
    for library in _LIBRARIES:
        # 2.9.0+cpu and 2.9.0+cu128 are builds of one release.
        versions[library] = version(library).partition("+")[0]
    return versions


class ResultCache:
    """JSON values by key, in a file that is only appended to, so a kill loses one line at most.

    Each line is an object from keys to values, and a later line wins.
    """

    def __init__(self, path: Path, *, many_writers: bool = False) -> None:
        """Open the cache at `path`. With `many_writers`, each process appends to its own file."""
        self.path = path
        self._own_file = path
        if many_writers:  # appends from several machines can interleave on a network file system
            self._own_file = path.with_stem(f"{path.stem}-{uuid.uuid4().hex}")

    @classmethod
    def for_settings(
        cls, folder: Path, name: str, settings: list[object], *, many_writers: bool = False
    ) -> "ResultCache":
        """Open the cache in `folder` that belongs to these settings. Others have other files."""
        key = settings_key([RESULT_CACHE.version, settings])
        path = folder / f"{name}-{key}.jsonl"
        return cls(path, many_writers=many_writers)

    def get(self, key: str) -> Any:
        """Return the stored value, or None if there is none."""
        return self._values.get(key)

    def add(self, values: Mapping[str, object]) -> None:
        """Store the values, all of them or none."""
        if not values:
            return
        self._values.update(values)

        # The line break comes first, so that the half line that a kill leaves spoils no other.
        line = "\n" + json.dumps(values)
        with explain_full_disk(self._own_file):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._own_file.open("a", encoding="utf-8") as file:
                file.write(line)

    def delete(self) -> None:
        """Remove the cache's files."""
        for path in self._files():
            path.unlink(missing_ok=True)
        self._values.clear()

    @cached_property
    def _values(self) -> dict[str, Any]:
        """All the stored values, which are read once, on first use."""
        values = {}
        for path in self._files():
            for line in read_log(path):
                values.update(line)
        return values

    def _files(self) -> list[Path]:
        # Each of many writers ends its file's name in a UUID, of 32 hexadecimal digits.
        any_uuid = "[0-9a-f]" * 32
        pattern = f"{self.path.stem}-{any_uuid}.jsonl"
        writers_files = self.path.parent.glob(pattern)
        return [self.path, *sorted(writers_files)]
