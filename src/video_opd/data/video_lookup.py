"""These functions find a video by its id, whatever its extension or subfolder."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError
from video_opd.video.frame_folder import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

_SUFFIXES = """
    .mp4 .m4v .mov .qt .mkv .webm .avi .divx .flv .f4v .wmv .asf .wtv .3gp .3gpp .3g2 .ogv .ogm
    .mpg .mpeg .mpe .m2p .vob .vro .mod .tod .ts .mts .m2ts .m2t .trp .dav
    .gif .apng .mxf .y4m .dv .rm .rmvb .nut .ivf
    .h264 .264 .avc .hevc .h265 .265 .vvc .h266 .266 .h263 .m1v .m2v .mpv .vc1 .obu .mjpeg .mjpg
"""
VIDEO_SUFFIXES = frozenset(_SUFFIXES.split())

_MAX_FOLDERS_COMPARED = 6
_MAX_SKIPPED_FILES_NAMED = 5

# These often lie beside videos, so they are named last among the files that were skipped.
_COMPANION_SUFFIXES = (*IMAGE_SUFFIXES, ".srt", ".vtt", ".txt", ".csv", ".json", ".jsonl", ".xml")


class _VideoOnDisk(NamedTuple):
    path: Path
    is_file: bool  # or else a folder of frames


class _Candidates(NamedTuple):
    """The videos that a name could mean."""

    paths: list[Path]
    shared_folders: int  # how many of the name's folders they lie in, from the innermost


class _Claim(NamedTuple):
    """A name's claim to a file. Claims compare by their strength first."""

    strength: float  # the number of shared folders, or infinity for the file's exact path
    name: str


class _VideoIndex:
    """The video files and folders of frames under one folder, for looking up by name."""

    def __init__(self, root: Path) -> None:
        # The file day/cam/a.mp4 is listed under (True, "a"), (True, "a", "cam"), and so on.
        self._paths: dict[tuple[object, ...], list[Path]] = defaultdict(list)
        for path, is_file in _walk(root):
            own_id = video_id(path.name)
            folders = folders_of(str(path))
            for depth in range(len(folders) + 1):
                key = (is_file, own_id, *folders[:depth])
                self._paths[key].append(path)

    def candidates(self, name: str) -> _Candidates | None:
        """Return the videos with the name's id whose folders agree best with the name's."""
        key = self._key_of_id(video_id(name))
        if key is None:
            return None

        # Each folder of the name narrows the candidates, for as long as any is left.
        shared_folders = 0
        for folder in folders_of(name):
            if (*key, folder) not in self._paths:
                break
            key = (*key, folder)
            shared_folders += 1

        # The same extension settles a tie.
        paths = self._paths[key]
        file_name = name.replace("\\", "/").rpartition("/")[2]
        exact_paths = [path for path in paths if path.name == file_name]
        return _Candidates(_first_two_files(exact_paths or paths), shared_folders)

    def _key_of_id(self, name_id: str) -> tuple[object, ...] | None:
        # ActivityNet's ids begin with "v_", which downloads of its videos often lack.
        for variant in (name_id, name_id.removeprefix("v_"), "v_" + name_id):
            # A video file is preferred to a folder of its frames.
            for is_file in (True, False):
                if (is_file, variant) in self._paths:
                    return is_file, variant
        return None


def video_id(name: str) -> str:
    """Return the last part of a path, without video extensions.

    "clips/a.avi.mp4" gives "a". Other dots stay, as in "NUsG9_210.0_360.0".
    """
    path = name.replace("\\", "/").rstrip("/.")
    stem = path.rpartition("/")[2]

    dot = stem.rfind(".")
    while dot > 0 and stem[dot:].lower() in VIDEO_SUFFIXES:
        stem = stem[:dot].rstrip(".")
        dot = stem.rfind(".")
    return stem


def path_parts(name: str) -> list[str]:
    """Return a path's folders and its file's name. It may have been written on Windows."""
    parts = name.replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")]


def folders_of(name: str) -> list[str]:
    """Return a path's folders from the innermost outwards: "day/cam/a.mp4" gives cam, then day."""
    folders = path_parts(name)[:-1]
    folders.reverse()
    return folders[:_MAX_FOLDERS_COMPARED]


def is_local_name(name: str) -> bool:
    """Return whether a row's video can be looked for on disk, being neither empty nor a URL."""
    return bool(name) and "://" not in name


def holds_videos(folder: Path) -> bool:
    """Return whether there is a video file in the folder, at any depth."""
    return any(walk_video_files(folder))


def walk_video_files(folder: Path) -> Iterator[Path]:
    """Yield the video files at any depth, without a word about the other files."""
    for path, is_file in _walk(folder):
        if is_file:
            yield path


def videos_in(folder: Path) -> list[Path]:
    """Return the video files at any depth, sorted, and warn of the other files.

    Of several links to one file, the first is returned.
    """
    path_of_file: dict[str, Path] = {}
    skipped: list[str] = []
    for path, is_file in _walk(folder, on_skip=skipped.append):
        if is_file:
            path_of_file.setdefault(os.path.realpath(path), path)

    if skipped:
        _warn_of_skipped_files(skipped, folder)
    return sorted(path_of_file.values())


def _warn_of_skipped_files(skipped: Sequence[str], folder: Path) -> None:
    ordered = sorted(skipped, key=lambda path: path.lower().endswith(_COMPANION_SUFFIXES))

    names = []
    for path in ordered[:_MAX_SKIPPED_FILES_NAMED]:
        names.append(os.path.relpath(path, folder))
    unnamed_count = len(skipped) - len(names)
    if unnamed_count:
        names.append(f"and {unnamed_count:,} more")

    log.warning(
        "Skipped %s in %s, for want of a video's extension: %s. "
        "If one is a video, give its own path.",
        "1 file" if len(skipped) == 1 else f"{len(skipped):,} files",
        folder,
        ", ".join(names),
    )


def _warn_of_unreadable_folder(error: OSError) -> None:
    log.warning("Skipped the folder %s: %s.", error.filename, error.strerror)


def find_videos(
    samples: Sequence[Sample], data: Path, videos: str | os.PathLike[str] | None
) -> dict[str, str]:
    """Set each sample's path, and return a message for each name that fits several videos.

    Videos are looked for under `videos`, or else beside the annotation file `data`.
    """
    roots = _search_roots(data, videos)

    path_of_name = {}
    unresolved_names = []
    distinct_names = dict.fromkeys(sample.video for sample in samples)
    for name in distinct_names:
        if not is_local_name(name):
            continue
        path = _as_written(name, roots)
        if path:
            path_of_name[name] = path
        else:
            unresolved_names.append(name)

    # Walking the folder is slow, so it is done only for names that are not paths as they stand.
    ambiguities = {}
    if unresolved_names:
        paths_by_name = _look_up_by_id(unresolved_names, path_of_name, _VideoIndex(roots[0]))
        for name, paths in paths_by_name.items():
            if len(paths) == 1:
                path_of_name[name] = paths[0]
            else:
                ambiguities[name] = (
                    f"The video {name!r} could be {paths[0]} or {paths[1]}. "
                    "Name it fully, or move one."
                )

    for sample in samples:
        sample.path = path_of_name.get(sample.video)
    _use_clip_files(samples, data, videos)
    return ambiguities


def _search_roots(data: Path, videos: str | os.PathLike[str] | None) -> list[Path]:
    """Return the folders that a relative path may start from. Only the first is searched by id."""
    data_folder = data if data.is_dir() else data.parent
    if videos is None:
        return [data_folder]

    videos_folder = Path(videos).expanduser()
    if not videos_folder.is_dir():
        raise UserError(f"--videos {videos} is not a folder.")
    return [videos_folder, data_folder]


def _as_written(name: str, roots: Sequence[Path]) -> Path | None:
    """Return the file that has exactly this path under one of the roots, if there is one."""
    for root in roots:
        # Path's own methods raise on an unknown user, and on a name that is too long.
        path = root / os.path.expanduser(name)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            return path
    return None


def _use_clip_files(
    samples: Sequence[Sample], data: Path, videos: str | os.PathLike[str] | None
) -> None:
    """Where a whole video is missing, use the file of the sample's clip, which some sets ship."""
    pathless = []
    clips = []
    for sample in samples:
        if sample.clip_file and not sample.path:
            pathless.append(sample)
            clips.append(Sample(sample.clip_file, ""))
    if not clips:
        return

    # The stand-ins have no clip files of their own, so this recurses only once.
    find_videos(clips, data, videos)
    for sample, clip in zip(pathless, clips, strict=True):
        if clip.path:
            sample.video = clip.video
            sample.path = clip.path
            sample.clip = None  # the file is the clip


def _look_up_by_id(
    names: Sequence[str], exact_paths: Mapping[str, Path], index: _VideoIndex
) -> dict[str, list[Path]]:
    """Return the one or two files that each name could mean, unless they are another name's."""
    # No match by id outranks a name that is the file's own path.
    best_claims = {}
    for name, path in exact_paths.items():
        best_claims[path] = _Claim(math.inf, name)

    candidates_by_name = {}
    for name in names:
        candidates = index.candidates(name)
        if candidates is None:
            continue
        candidates_by_name[name] = candidates

        claim = _Claim(candidates.shared_folders, name)
        path = candidates.paths[0]
        best_claims[path] = max(best_claims.get(path, claim), claim)

    # If cam1/a.mp4 is missing and cam2/a.mp4 is another sample's, the first must not borrow it.
    paths_by_name = {}
    for name, candidates in candidates_by_name.items():
        best_claim = best_claims[candidates.paths[0]]
        has_best_claim = candidates.shared_folders >= best_claim.strength
        if has_best_claim or _folders_agree(name, best_claim.name):
            paths_by_name[name] = candidates.paths
    return paths_by_name


def _first_two_files(paths: Sequence[Path]) -> list[Path]:
    """Return the first path, with the next that is not just a link to the same file, if any."""
    first_file = os.path.realpath(paths[0])
    for path in paths[1:]:
        if os.path.realpath(path) != first_file:
            return [paths[0], path]
    return [paths[0]]


def _folders_agree(name: str, other_name: str) -> bool:
    """Return whether two names' folders agree, from the innermost, as far as both have any."""
    folders = folders_of(name)
    other_folders = folders_of(other_name)
    depth = min(len(folders), len(other_folders))
    return folders[:depth] == other_folders[:depth]


def _walk(root: Path, on_skip: Callable[[str], None] | None = None) -> Iterator[_VideoOnDisk]:
    """Yield the video files and folders of frames in a fixed order, without the hidden ones.

    `on_skip` is given the path of every other file.
    """
    visited = set()
    on_error = _warn_of_unreadable_folder if on_skip else None
    for folder, subfolders, file_names in os.walk(root, onerror=on_error, followlinks=True):
        # A link can lead back into the tree. os.walk enters only what is left in `subfolders`.
        real_folder = os.path.realpath(folder)
        if real_folder in visited:
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = _visible(subfolders)

        has_images = False
        for name in _visible(file_names):
            # A Path for every file would be slow among millions of frames.
            suffix = name[name.rfind(".") :].lower()
            if suffix in VIDEO_SUFFIXES:
                yield _VideoOnDisk(Path(folder, name), is_file=True)
            elif on_skip:
                on_skip(folder + os.sep + name)
            if suffix in IMAGE_SUFFIXES:
                has_images = True
        if has_images:
            yield _VideoOnDisk(Path(folder), is_file=False)


def _visible(names: Sequence[str]) -> list[str]:
    """Return the names that are not hidden, sorted."""
    return sorted(name for name in names if not name.startswith("."))
