"""Finding a video by its id, whatever its extension or subfolder."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError
from video_opd.video.frame_folder import IMAGE_SUFFIXES

_CONTAINERS = """mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts flv f4v wmv asf 3gp 3g2 ogv gif mxf vob y4m h264 hevc dv
rm rmvb"""
VIDEO_SUFFIXES = frozenset(f".{name}" for name in _CONTAINERS.split())
_DEPTH = 6  # folders that are compared

# The video files and folders of frames: by (is it a file, id), and by that with each further folder around it.
Index = dict[tuple[object, ...], list[Path]]


def video_id(name: str) -> str:
    """The last part of a path, without video extensions. Other dots stay, as in "NUsG9_210.0_360.0"."""
    stem = name.replace("\\", "/").rstrip("/.").rpartition("/")[2]
    while (dot := stem.rfind(".")) > 0 and stem[dot:].lower() in VIDEO_SUFFIXES:
        stem = stem[:dot].rstrip(".")
    return stem


def find_videos(
    samples: Sequence[Sample], data: Path, videos: str | os.PathLike[str] | None
) -> dict[str, str]:
    """Sets each sample's path, where its video is found. Returns a message for each name that fits several."""
    roots = [data if data.is_dir() else data.parent]
    if videos is not None:
        roots.insert(0, Path(videos).expanduser())
        if not roots[0].is_dir():
            raise UserError(f"--videos {videos} is not a folder.")
    names = dict.fromkeys(
        sample.video for sample in samples if sample.video and "://" not in sample.video
    )
    found = {name: path for name in names if (path := _as_written(name, roots))}
    ambiguous = {}
    if len(found) < len(names):
        index = _index(roots[0])
        for name, paths in _by_id(
            [name for name in names if name not in found], found, index
        ).items():
            if len(paths) == 1:
                found[name] = paths[0]
            else:
                ambiguous[name] = (
                    f"The video {name!r} could be {paths[0]} or {paths[1]}. Name it fully, or move one."
                )
    for sample in samples:
        sample.path = found.get(sample.video)
    if whole := [sample for sample in samples if sample.clip_file and not sample.path]:
        find_videos(clips := [Sample(sample.clip_file, "") for sample in whole], data, videos)
        for sample, clip in zip(whole, clips, strict=True):
            if clip.path:
                sample.video, sample.path, sample.clip = clip.video, clip.path, None
    return ambiguous


def _as_written(name: str, roots: Sequence[Path]) -> Path | None:
    for root in roots:
        path = root / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            return path
    return None


def _same_folders(one: str, other: str) -> bool:
    """Whether two names' folders agree, counted from the end, as far as both have any."""
    return all(a == b for a, b in zip(folders_of(one), folders_of(other), strict=False))


def _by_id(names: list[str], found: dict[str, Path], index: Index) -> dict[str, list[Path]]:
    """The candidates whose folders agree best with each name. The same extension settles a tie."""
    candidates = {}
    best_claim = {path: (math.inf, name) for name, path in found.items()}
    for name in names:
        key, folders = video_id(name), folders_of(name)
        # ActivityNet's ids have a "v_" that downloads of its videos often lack.
        ids = [
            (is_file, each)
            for each in (key, key.removeprefix("v_"), "v_" + key)
            for is_file in (True, False)
        ]
        if start := next((each for each in ids if each in index), None):
            fit = max(
                depth for depth in range(len(folders) + 1) if (*start, *folders[:depth]) in index
            )
            paths = index[*start, *folders[:fit]]
            paths = [
                path for path in paths if path.name == name.replace("\\", "/").rpartition("/")[2]
            ] or paths
            real = os.path.realpath(paths[0])  # links to one file are one candidate
            rival = next((path for path in paths if os.path.realpath(path) != real), None)
            candidates[name] = fit, [paths[0], rival] if rival else paths[:1]
            best_claim[paths[0]] = max(best_claim.get(paths[0], (-1, "")), (fit, name))
    # If cam1/a.mp4 is missing and cam2/a.mp4 is another sample's video, that file is not the first one's.
    return {
        name: paths
        for name, (fit, paths) in candidates.items()
        if fit >= best_claim[paths[0]][0] or _same_folders(name, best_claim[paths[0]][1])
    }


def folders_of(name: str) -> list[str]:
    """From the innermost outwards."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")][-2::-1][
        :_DEPTH
    ]


def videos_in(folder: Path) -> list[Path]:
    """The video files at any depth, in order, each once."""
    files = [path for is_file, path in _walk(folder) if is_file]
    return sorted({os.path.realpath(path): path for path in reversed(files)}.values())


def _index(root: Path) -> Index:
    index: Index = defaultdict(list)
    for is_file, path in _walk(root):
        key, folders = video_id(path.name), folders_of(str(path))
        for depth in range(len(folders) + 1):
            index[is_file, key, *folders[:depth]].append(path)
    return index


def _walk(root: Path) -> Iterator[tuple[bool, Path]]:
    """Video files and folders of frames, each with whether it is a file."""
    seen = set()
    for folder, inner, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        inner[:] = (
            [] if real in seen else sorted(name for name in inner if not name.startswith("."))
        )
        if real in seen:  # a link back into the tree
            continue
        seen.add(real)
        suffixes = {
            name: name[name.rfind(".") :].lower()
            for name in sorted(files)
            if not name.startswith(".")
        }
        yield from (
            (True, Path(folder, name))
            for name, suffix in suffixes.items()
            if suffix in VIDEO_SUFFIXES
        )
        if not IMAGE_SUFFIXES.isdisjoint(suffixes.values()):
            yield False, Path(folder)
