"""A command's data is a file, a folder, a list of those, or rows in memory."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from video_opd.config.values import InMemory
from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError

FileName = str | os.PathLike[str]
_FileNames = FileName | Sequence[FileName]

# A DataFrame and a Hugging Face dataset are taken too, as rows in memory.
DataSource = _FileNames | Iterable[Mapping[str, Any] | Sample] | InMemory

PRIMARY_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet"}
SUBTITLE_SUFFIXES = {".srt", ".vtt"}

# Beside a table, a file of these kinds is often the table's source, or a copy of it.
SECONDARY_SUFFIXES = {".xlsx", ".xls", ".ods", ".eaf", *SUBTITLE_SUFFIXES}

# Hidden files, and the lock files that Office keeps beside an open workbook.
_IGNORED_PREFIXES = (".", "~$")

# What tools put between a video's name and their file's suffix: a language, or a word for the file.
_NAME_ENDING = re.compile(
    r"\.(?:[a-z]{2}(?:-\w+)?|eng|labels?|markers?|annotations?|transcript|captions?|subs)$"
)


def video_named_like(path: Path) -> str:
    """Return the video that a file is named after: "talk.en.vtt" gives "talk"."""
    return _NAME_ENDING.sub("", path.stem)


def data_paths(data: DataSource) -> list[Path]:
    """Return the files and folders that the data names. Rows in memory name none."""
    if InMemory.holds(data):
        return []

    names = _file_names(data)
    if "" in names:
        raise UserError(
            "An annotation file's name is empty. Give a file, or . for the current folder."
        )
    return [Path(name).expanduser() for name in names]


def annotation_files(data: DataSource) -> list[Path]:
    """Return the files that the data names, with each folder replaced by its annotation files."""
    files = []
    for path in data_paths(data):
        if path.is_dir():
            files += annotation_files_in(path)
        else:
            files.append(path)
    return files


def annotation_files_in(folder: Path) -> list[Path]:
    """Return a folder's files of the primary kinds, or if it has none, of the secondary ones."""
    primary_files = files_with_suffixes(folder, PRIMARY_SUFFIXES)
    return primary_files or files_with_suffixes(folder, SECONDARY_SUFFIXES)


def files_with_suffixes(folder: Path, suffixes: set[str]) -> list[Path]:
    """Return a folder's visible files that have one of the suffixes, sorted by name."""
    files = []
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() in suffixes and not file.name.startswith(_IGNORED_PREFIXES):
            files.append(file)
    return files


def describe_data(data: DataSource) -> str:
    """Return what a message calls the data."""
    if InMemory.holds(data):
        return InMemory.NAME
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    return " + ".join(map(str, _file_names(data)))


def _file_names(data: DataSource) -> Sequence[FileName]:
    """Return the names as the user wrote them, of data that is not in memory."""
    if isinstance(data, str | os.PathLike):
        return [data]
    return cast(Sequence[FileName], data)
