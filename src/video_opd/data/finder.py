"""Finding a video by its id, whatever its extension or subfolder."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.errors import UserError

VIDEO_SUFFIXES = frozenset(
    [
        ".mp4",
        ".m4v",
        ".mov",
        ".mkv",
        ".webm",
        ".avi",
        ".mpg",
        ".mpeg",
        ".ts",
        ".mts",
        ".m2ts",
        ".flv",
        ".f4v",
        ".wmv",
        ".asf",
        ".3gp",
        ".3g2",
        ".ogv",
        ".gif",
        ".mxf",
        ".vob",
        ".y4m",
        ".h264",
        ".hevc",
        ".dv",
        ".rm",
        ".rmvb",
    ]
)
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp"})


def video_id(name: str) -> str:
    """The last part of a path, without video extensions. Other dots stay, as in "NUsG9_210.0_360.0"."""
    stem = name.replace("\\", "/").rstrip("/.").rpartition("/")[2]
    while (dot := stem.rfind(".")) > 0 and stem[dot:].lower() in VIDEO_SUFFIXES:
        stem = stem[:dot].rstrip(".")
    return stem


def find_videos(samples: Sequence[Sample], data: Path, videos: str | os.PathLike[str] | None) -> dict[str, str]:
    """Sets each sample's path, where its video is found. Returns a message for each name that fits several."""
    roots = [data if data.is_dir() else data.parent]
    if videos is not None:
        roots.insert(0, Path(videos).expanduser())
        if not roots[0].is_dir():
            raise UserError(f"--videos {videos} is not a folder.")
    names = dict.fromkeys(sample.video for sample in samples if sample.video and "://" not in sample.video)
    found = {name: path for name in names if (path := _as_written(name, roots))}
    ambiguous = {}
    if len(found) < len(names):
        index = _index(roots[0])
        for name, paths in _by_id([name for name in names if name not in found], found, index).items():
            if len(paths) == 1:
                found[name] = paths[0]
            else:
                ambiguous[name] = f"The video {name!r} could be {paths[0]} or {paths[1]}. Name it fully, or move one."
    for sample in samples:
        sample.path = found.get(sample.video)
    return ambiguous


def _as_written(name: str, roots: Sequence[Path]) -> Path | None:
    for root in roots:
        path = root / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on an unknown user)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            return path
    return None


def _by_id(names: list[str], found: dict[str, Path], index: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The candidates whose paths agree best with each name."""
    candidates = {}
    best_claim = {path: (float("inf"), _parts(name)[:-1]) for name, path in found.items()}
    for name in names:
        key = video_id(name)
        # ActivityNet's ids have a "v_" that downloads of its videos often lack.
        paths = index.get(key) or index.get(key.removeprefix("v_")) or index.get("v_" + key) or []
        paths = [path for path in paths if path.is_file()] or paths
        if paths:
            fit = max(_agreement(name, path) for path in paths)
            paths = list({path.resolve(): path for path in paths if _agreement(name, path) == fit}.values())
            candidates[name] = fit, paths
            best_claim[paths[0]] = max(best_claim.get(paths[0], (-1.0, [])), (fit, _parts(name)[:-1]))
    # If cam1/a.mp4 is missing and cam2/a.mp4 is another sample's video, that file is not the first one's.
    return {
        name: paths
        for name, (fit, paths) in candidates.items()
        if fit >= best_claim[paths[0]][0] or _same_folder(_parts(name)[:-1], best_claim[paths[0]][1])
    }


def _same_folder(one: list[str], other: list[str]) -> bool:
    return all(a == b for a, b in zip(reversed(one), reversed(other), strict=False))


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _agreement(name: str, path: Path) -> float:
    """How many folders agree, counted from the end; the same extension settles a tie."""
    *folders, file = _parts(name) or [""]
    pairs = zip(reversed(folders), reversed(path.parts[:-1]), strict=False)
    same = [ours == theirs for ours, theirs in pairs]
    return [*same, False].index(False) + 0.5 * (file == path.name)


def _index(root: Path) -> dict[str, list[Path]]:
    """The video files and the folders of frames under `root`, by id."""
    index, seen = defaultdict(list), set()
    for folder, inner, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        inner[:] = [] if real in seen else sorted(name for name in inner if not name.startswith("."))
        if real in seen:  # a link back into the tree
            continue
        seen.add(real)
        suffixes = {name: name[name.rfind(".") :].lower() for name in sorted(files) if not name.startswith(".")}
        for name, suffix in suffixes.items():
            if suffix in VIDEO_SUFFIXES:
                index[video_id(name)].append(Path(folder, name))
        if not IMAGE_SUFFIXES.isdisjoint(suffixes.values()):
            index[Path(folder).name].append(Path(folder))
    return index
