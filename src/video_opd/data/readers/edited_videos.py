"""In a file that we wrote, the `video` cell decides which video a row is about.

The row's `video_path` only says where that video lay. When a person changes the name or adds a row,
the video is looked for where those of the other rows are.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.samples import Sample
from video_opd.data.stamps import OwnCells, hash_of_name, video_stem
from video_opd.data.video_lookup import is_local_name, path_parts, video_id

_MAX_FOLDERS_TRIED = 10


def read_video_cells(samples: Sequence[Sample]) -> None:
    """Set the video of each of one file's samples to the path that its `video` cell stands for."""
    # In a user's own table, `video` may be a title, and then only `video_path` names the file.
    if not any(_is_written_by_us(sample) for sample in samples):
        return
    has_stamps = any(sample.in_label_file for sample in samples)

    _note_exchanged_names(samples)

    known = _KnownVideos()
    unsettled = []
    for sample in samples:
        cells = sample.own_cells
        if cells is None:
            # A line that was added to JSON Lines need not have any key of ours.
            if has_stamps:
                unsettled.append(sample)
        elif _path_still_holds(cells):
            known.add(cells.video, cells.video_path)
        elif cells.video and (has_stamps or "video_path" in cells.columns):
            unsettled.append(sample)

    for sample in unsettled:
        if sample.own_cells:
            _follow_video_cell(sample, sample.own_cells, known)
        else:
            sample.video = known.find(sample.video, "") or sample.video


def _note_exchanged_names(samples: Sequence[Sample]) -> None:
    """Mark the rows that now have a name that we wrote for another video.

    With no `video_path` left, nothing else tells "day/a.mp4" that became "a.mp4" from a mere move.
    """
    written_names = set()
    renamed_rows = []
    for sample in samples:
        cells = sample.own_cells
        if cells is None or cells.stamp is None:
            continue
        if hash_of_name(cells.video) == cells.stamp.name_hash:
            written_names.add(cells.video)
        else:
            renamed_rows.append(cells)

    for cells in renamed_rows:
        if not cells.video_path and cells.video in written_names:
            cells.names_another_video = True


def _is_written_by_us(sample: Sample) -> bool:
    is_versioned = sample.own_cells is not None and sample.own_cells.is_versioned
    return is_versioned or sample.in_label_file or sample.by_model


def _path_still_holds(cells: OwnCells) -> bool:
    """Return whether the row's `video` cell is the one that its path was written for."""
    if not (cells.video and cells.video_path):
        return False
    if cells.stamp is None:
        return _is_name_of(cells.video, cells.video_path)

    is_same_name = hash_of_name(cells.video) == cells.stamp.name_hash
    return is_same_name and _have_same_id(cells.video, cells.video_path)


def _follow_video_cell(sample: Sample, cells: OwnCells, known: "_KnownVideos") -> None:
    path = known.find(cells.video, cells.video_path)

    # A video is found by its id whatever its folder or extension, so this path may be the one.
    if not path and _have_same_id(cells.video, cells.video_path):
        path = cells.video_path
    sample.video = path or cells.video

    # What the row says of the video that it was written for does not hold for another.
    if cells.video_path and sample.video != cells.video_path:
        cells.names_another_video = True
        sample.unread = ()
        if not sample.clip:
            sample.duration = None


class _KnownVideos:
    """The videos of a file's untouched rows, and the folders that their names start from."""

    def __init__(self) -> None:
        self._paths_by_name: dict[str, set[str]] = defaultdict(set)
        self._paths_by_id: dict[str, set[str]] = defaultdict(set)
        self._folders: Counter[Path] = Counter()
        self._answers: dict[tuple[str, str], str | None] = {}

    def add(self, name: str, path: str) -> None:
        """Note that a row's name stands for this path."""
        if path in self._paths_by_name[name]:
            return
        self._paths_by_name[name].add(path)
        self._paths_by_id[video_id(path)].add(path)

        # "day/a.mp4" starts from the folder above day. A full path starts from its own folder.
        depth = len(path_parts(name))
        parents = Path(path).parents
        if depth < len(parents) and _is_name_of(name, path):
            self._folders[parents[depth - 1]] += 1
        else:
            self._folders[Path(path).parent] += 1

    def find(self, name: str, old_path: str) -> str | None:
        """Return the one path that a name stands for, in a row that was written for `old_path`."""
        key = (name, old_path)
        if key not in self._answers:
            paths = self._candidates(name, old_path) if is_local_name(name) else set()
            self._answers[key] = next(iter(paths)) if len(paths) == 1 else None
        return self._answers[key]

    def _candidates(self, name: str, old_path: str) -> set[str]:
        """Return the paths that the name fits by the surest test that any path passes."""
        if self._paths_by_name.get(name):
            return self._paths_by_name[name]

        commonest_folders = self._folders.most_common(_MAX_FOLDERS_TRIED)
        folders = [folder for folder, _ in commonest_folders]
        files = set(_files_named(name, folders))
        if files:
            return files

        nearby_files = _files_named(name, Path(old_path).parents) if old_path else []
        if nearby_files:
            return {nearby_files[0]}

        same_id = self._paths_by_id.get(video_id(name), set())
        return {path for path in same_id if _is_name_of(name, path)}


def _files_named(name: str, folders: Sequence[Path]) -> list[str]:
    files = []
    for folder in folders:
        path = str(folder / name)
        # Path's own method raises on a name that is too long.
        if os.path.isfile(path):  # noqa: PTH113
            files.append(path)
    return files


def _is_name_of(name: str, path: str) -> bool:
    """Return whether a path ends in the name, which may leave the extension out."""
    *folders, file_name = path_parts(name) or [""]
    *path_folders, path_file_name = path_parts(path) or [""]
    if folders and path_folders[-len(folders) :] != folders:
        return False

    is_id = file_name == video_id(file_name)
    return file_name == path_file_name or (is_id and _have_same_id(name, path))


def _have_same_id(name: str, path: str) -> bool:
    if video_id(name).removeprefix("v_") == video_id(path).removeprefix("v_"):
        return True

    # A spreadsheet saves the id 0012 as 12.
    return name.isdigit() and video_stem(name) == video_stem(path)
