"""Making samples from the videos and queries that `ground` and `label` are given. No torch."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from video_opd.data.samples import Sample, check_queries
from video_opd.data.video_lookup import videos_in
from video_opd.labelling.ground_clips import clips_among
from video_opd.utils.errors import UserError, is_text

log = logging.getLogger(__name__)


def video_files(paths: Sequence[Path], clips_folder: Path | None = None) -> list[Path]:
    """Return the given files and the videos in the given folders, each once.

    The clips that `ground` has cut are left out of a folder of footage, since they are results.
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
    """Return a sample for every query in every video. A repeated query is asked once."""
    check_queries(queries)

    # The spaces become those that the same query has when it is read from an annotation file.
    clean_queries = []
    for query in queries:
        clean_queries.append(" ".join(query.split()))
    distinct_queries = dict.fromkeys(clean_queries)

    samples = []
    for video in videos:
        name = str(video)
        if relative_to:
            name = video.relative_to(relative_to).as_posix()
        for query in distinct_queries:
            samples.append(Sample(name, query, path=video))
    return samples


def samples_for_folder(videos: Path, queries: Sequence[str]) -> list[Sample]:
    """Return a sample for every query in every video of a folder, named relative to that."""
    folder = videos.expanduser()
    if not folder.is_dir():
        raise UserError(f"--videos {videos} is not a folder.")
    samples = samples_for(video_files([folder]), queries, relative_to=folder)

    # A label finds its video by this name.
    require_utf8_names(sample.video for sample in samples)
    return samples


def require_utf8_names(videos: Iterable[str], remedy: str = "Rename it") -> None:
    """Raise if a video has a name that a text file cannot hold, as one in Latin-1 may be."""
    for video in videos:
        if not is_text(video):
            name = os.fsencode(video).decode(errors="backslashreplace")
            raise UserError(f"The name {name} is not UTF-8, and cannot be written down. {remedy}.")


def _videos_at(path: Path, clips_folder: Path | None) -> list[Path]:
    """Return a file itself, or the videos in a folder at any depth."""
    if not path.exists():
        raise UserError(f"There is no video file at {path}. Only local files are read.")
    if not path.is_dir():
        return [path]

    files = videos_in(path)
    if not files:
        raise UserError(f"The folder {path} holds no video file, at any depth.")

    # A folder with nothing else in it was named for its clips, unless more are to be cut there.
    clips = clips_among(files, clips_folder)
    if len(clips) == len(files):
        if clips_folder and clips_folder.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{path} holds only clips. To search those, give another --clips.")
        return files

    if clips:
        log.info("Clips in %s that ground has cut, and that are left out: %d.", path, len(clips))
    return [file for file in files if file not in clips]
