"""An index's manifest, which says whose vectors are where, and what made them. No torch."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from video_opd.grounding.spans import Span
from video_opd.storage.schemas import INDEX
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

MANIFEST_FILE = "manifest.json"


class FileStamp(NamedTuple):
    """What the file system says of a file. Writing to the file changes it."""

    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """Return the file's stamp, or None if it is not there."""
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Embedding:
    """How all of an index's vectors were made."""

    encoder: str  # a hub name, or a folder's absolute path
    encoder_version: str  # the commit on the hub, or a hash of the folder's files
    fps: float
    skip_unchanged: bool


@dataclass(frozen=True)
class Footage:
    """The content of a video file. Copies of a file share it, and so share their vectors."""

    fingerprint: str
    row_count: int
    duration: float
    unread: list[Span]
    remarks: list[str]


@dataclass(frozen=True)
class Shard:
    """A pair of arrays that hold the rows of several videos, one video after another."""

    name: str
    footage: list[Footage]

    @property
    def row_count(self) -> int:
        """The number of rows in its arrays."""
        return sum(footage.row_count for footage in self.footage)


@dataclass(frozen=True)
class VideoFile:
    """A video as it was when it was indexed."""

    path: Path  # absolute
    fingerprint: str
    stamp: FileStamp
    error: str | None = None  # why it has no vectors


@dataclass(frozen=True)
class Manifest:
    """All that an index holds beside its arrays."""

    embedding: Embedding
    sources: list[Path] = field(default_factory=list)  # the files and folders that it was given
    videos: list[VideoFile] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    @property
    def footage(self) -> dict[str, Footage]:
        """All footage by its fingerprint, in the order of its rows."""
        by_fingerprint = {}
        for shard in self.shards:
            for footage in shard.footage:
                by_fingerprint[footage.fingerprint] = footage
        return by_fingerprint


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest of the index in a folder."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise UserError(
            f"There is no index at {folder}. Make one with: video-opd index VIDEOS --index {folder}"
        )

    try:
        stored = INDEX.read(path)
        manifest = _from_json(stored)
        written_in = Path(stored["folder"])
    except (KeyError, TypeError, ValueError) as error:
        # An index from a later release is not damaged, and its error has its own remedy.
        if "format version" in str(error):
            raise
        raise UserError(
            f"{path} is not the manifest of an index, or is damaged. "
            "Give another --index, or delete the index and make it again."
        ) from None

    if written_in == folder.resolve():
        return manifest
    return _after_a_move(manifest, written_in, folder.resolve())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest atomically. This is the moment at which an index changes."""
    videos = []
    for video in manifest.videos:
        videos.append(asdict(video) | {"path": str(video.path)})

    stored = {
        **asdict(manifest.embedding),
        "folder": str(folder.resolve()),
        "sources": [str(source) for source in manifest.sources],
        "videos": videos,
        "shards": [asdict(shard) for shard in manifest.shards],
    }
    INDEX.write(folder / MANIFEST_FILE, stored)


def _from_json(stored: JsonObject) -> Manifest:
    embedding = Embedding(
        stored["encoder"], stored["encoder_version"], stored["fps"], stored["skip_unchanged"]
    )
    sources = [Path(source) for source in stored["sources"]]

    videos = []
    for row in stored["videos"]:
        stamp = FileStamp(*row["stamp"])
        videos.append(VideoFile(Path(row["path"]), row["fingerprint"], stamp, row["error"]))

    shards = []
    for shard in stored["shards"]:
        footage = []
        for row in shard["footage"]:
            unread = [Span(*stretch) for stretch in row["unread"]]
            footage.append(Footage(**row | {"unread": unread}))
        shards.append(Shard(shard["name"], footage))
    return Manifest(embedding, sources, videos, shards)


def _after_a_move(manifest: Manifest, old_folder: Path, new_folder: Path) -> Manifest:
    """Return the manifest with the paths of the videos that were moved along with the index."""

    def follow(path: Path) -> Path:
        if os.path.lexists(path):
            return path
        relative_path = os.path.relpath(path, old_folder)
        moved_path = Path(os.path.normpath(new_folder / relative_path))
        return moved_path if os.path.lexists(moved_path) else path

    sources = [follow(source) for source in manifest.sources]
    videos = []
    for video in manifest.videos:
        videos.append(replace(video, path=follow(video.path)))
    return replace(manifest, sources=sources, videos=videos)
