"""Making samples from the videos and queries that `ground` and `label` are given. No torch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.samples import Sample, check_queries
from video_opd.data.video_lookup import videos_in
from video_opd.utils.errors import UserError

# How the files that --clips writes end: the "s" of the start time, and a hash of eight digits.
_CLIP_NAME_END = re.compile(r"s_[\da-f]{8}\.mp4$")


def video_files(paths: Sequence[Path], clips_folder: Path | None = None) -> list[Path]:
    """Return the given files and the videos in the given folders, each once.

    The clips that were cut into `clips_folder` are left out, since they are results.
    """
    # A file that is reached twice, as through a link, keeps the name that it had first.
    files_by_real_path: dict[str, Path] = {}
    for path in paths:
        for file in _videos_at(path.expanduser(), clips_folder):
            files_by_real_path.setdefault(os.path.realpath(file), file)
    return list(files_by_real_path.values())


def samples_for(
    videos: Sequence[Path], queries: Sequence[str], relative_to: Path | None = None
) -> list[Sample]:
    """Return a sample for every query in every video."""
    check_queries(queries)

    samples = []
    for video in videos:
        name = video.relative_to(relative_to).as_posix() if relative_to else str(video)
        for query in queries:
            samples.append(Sample(name, query, path=video))
    return samples


def samples_for_folder(videos: Path, queries: Sequence[str]) -> list[Sample]:
    """Return a sample for every query in every video of a folder, named relative to that."""
    folder = videos.expanduser()
    if not folder.is_dir():
        raise UserError(f"--videos {videos} is not a folder.")
    return samples_for(video_files([folder]), queries, relative_to=folder)


def _videos_at(path: Path, clips_folder: Path | None) -> list[Path]:
    """Return a file itself, or the videos in a folder at any depth."""
    if not path.exists():
        raise UserError(f"There is no video file at {path}. Only local files are read.")
    if not path.is_dir():
        return [path]

    files = videos_in(path)
    if not files:
        raise UserError(f"The folder {path} holds no video file, at any depth.")
    return [file for file in files if not _is_our_clip(file, clips_folder)]


def _is_our_clip(file: Path, clips_folder: Path | None) -> bool:
    # Both the name and the folder must match, so that no video of the user's is passed over.
    if clips_folder is None or not _CLIP_NAME_END.search(file.name):
        return False
    return file.resolve().parent == clips_folder.expanduser().resolve()
