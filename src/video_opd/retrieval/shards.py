"""An index's arrays: reading them, and packing videos into shards of a handy size. No torch.

A file for each video would not do, since an archive can have more videos than a process may map.
"""

import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from video_opd.retrieval.manifest import Footage, Shard
from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic, remove_temp_files

_ARRAYS_FOLDER = "arrays"
_ARRAY_NAME = re.compile(r"([0-9a-f]{32})\.(vectors|times)\.npy")

# Deleting a video rewrites its shard, so none grows far beyond this. It is 400 MB with SigLIP 2.
_FULL_SHARD_ROWS = 1 << 18
# A shard under this takes in the next videos, so that daily updates do not pile up small files.
_SMALL_SHARD_ROWS = 1 << 16


@dataclass(frozen=True)
class Rows:
    """Embedded frames in the order of their times. Each stands for a stretch of its video."""

    times: np.ndarray  # (rows, 2), float64: the stretch's start and end in seconds
    vectors: np.ndarray  # (rows, width), float16, of length 1

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Return the parts' rows, one part after another."""
        times = np.concatenate([part.times for part in parts])
        vectors = np.concatenate([part.vectors for part in parts])
        return cls(times, vectors)


VideoRows = tuple[Footage, Rows]


def read_shard(folder: Path, shard: Shard) -> Rows:
    """Return a shard's rows. Its vectors are a map of their file, and so take no memory."""
    try:
        times = np.load(_path_of(folder, shard.name, "times"))
        vectors = np.load(_path_of(folder, shard.name, "vectors"), mmap_mode="r")
        is_whole = len(times) == len(vectors) == shard.row_count
    except (FileNotFoundError, ValueError, EOFError):
        is_whole = False

    if not is_whole:
        raise UserError(
            f"Some arrays of the index {folder} are missing or damaged. "
            f"To embed their videos again, run: video-opd index --index {folder}"
        )
    return Rows(times, vectors)


def intact_shards(folder: Path, shards: Iterable[Shard]) -> list[Shard]:
    """Return those of the shards that can be read."""
    intact = []
    for shard in shards:
        try:
            read_shard(folder, shard)
        except UserError:
            continue
        intact.append(shard)
    return intact


def repack(
    folder: Path, shards: Sequence[Shard], wanted: Collection[str], new_videos: Iterator[VideoRows]
) -> list[Shard]:
    """Return shards that hold the wanted fingerprints' rows and the new videos', and no others.

    No file is changed or deleted, so the index stays whole until its manifest is replaced.
    """
    first_new = next(new_videos, None)

    kept_shards = []
    videos_to_pack: list[Iterable[VideoRows]] = []
    for shard in shards:
        has_waste = any(footage.fingerprint not in wanted for footage in shard.footage)
        takes_new_videos = first_new is not None and shard.row_count < _SMALL_SHARD_ROWS
        if has_waste or takes_new_videos:
            videos_to_pack.append(_wanted_videos(folder, shard, wanted))
        else:
            kept_shards.append(shard)

    if first_new:
        videos_to_pack += [[first_new], new_videos]
    return kept_shards + _pack(folder, chain.from_iterable(videos_to_pack))


def remove_other_shards(folder: Path, shards: Sequence[Shard]) -> None:
    """Delete the arrays that none of these shards has. A file with another name is the user's."""
    arrays_folder = folder / _ARRAYS_FOLDER
    remove_temp_files(arrays_folder)

    names = {shard.name for shard in shards}
    for path in arrays_folder.glob("*.npy"):
        match = _ARRAY_NAME.fullmatch(path.name)
        if match and match[1] not in names:
            path.unlink()


def bytes_of(folder: Path, shards: Iterable[Shard]) -> int:
    """Return the size of the shards' files."""
    total_bytes = 0
    for shard in shards:
        for kind in ("times", "vectors"):
            total_bytes += _path_of(folder, shard.name, kind).stat().st_size
    return total_bytes


def _wanted_videos(folder: Path, shard: Shard, wanted: Collection[str]) -> Iterator[VideoRows]:
    rows = read_shard(folder, shard)

    first_row = 0
    for footage in shard.footage:
        own_rows = slice(first_row, first_row + footage.row_count)
        first_row = own_rows.stop
        if footage.fingerprint in wanted:
            yield footage, Rows(rows.times[own_rows], rows.vectors[own_rows])


def _pack(folder: Path, videos: Iterable[VideoRows]) -> list[Shard]:
    """Write the videos into new shards. Only one shard's rows are in memory at a time."""
    shards = []
    batch = []
    row_count = 0
    for footage, rows in videos:
        batch.append((footage, rows))
        row_count += len(rows)

        if row_count >= _FULL_SHARD_ROWS:
            shards.append(_write_shard(folder, batch))
            batch = []
            row_count = 0

    if batch:
        shards.append(_write_shard(folder, batch))
    return shards


def _write_shard(folder: Path, videos: Sequence[VideoRows]) -> Shard:
    shard = Shard(uuid.uuid4().hex, [footage for footage, _ in videos])
    rows = Rows.joined([rows for _, rows in videos])

    for kind, array in (("times", rows.times), ("vectors", rows.vectors)):
        with atomic(_path_of(folder, shard.name, kind)) as scratch, scratch.open("wb") as file:
            np.save(file, array)

            # The old shards are deleted soon after, so a power cut must not leave this one empty.
            file.flush()
            os.fsync(file.fileno())
    return shard


def _path_of(folder: Path, name: str, kind: str) -> Path:
    return folder / _ARRAYS_FOLDER / f"{name}.{kind}.npy"
