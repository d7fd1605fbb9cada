"""Annotation files as they are, recognised by their content."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.config.values import InMemory
from video_opd.data.in_memory import plain_rows
from video_opd.data.readers import cells
from video_opd.data.readers.columns import Columns
from video_opd.data.readers.own import OwnRows
from video_opd.data.readers.recognition import is_one_record, tables_in
from video_opd.data.readers.records import Document, Record, read_document
from video_opd.data.readers.rows import Place, sample_from
from video_opd.data.samples import Sample, SourceLocation, normalize_column_name, number_repeats
from video_opd.data.video_lookup import find_videos
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
DataSource = (
    Files | Iterable[Mapping[str, Any] | Sample] | InMemory
)  # also a DataFrame, or a Hugging Face dataset
ColumnNames = str | Mapping[str, Any] | None  # as --columns gives them

_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet"}
_RARER_SUFFIXES = {
    ".xlsx",
    ".xls",
    ".ods",
    ".eaf",
    ".srt",
    ".vtt",
}  # beside a table, often its source or a copy
ROW_FORMATS = {
    "csv",
    "json",
    "jsonl",
    "parquet",
    "workbook",
    "rows",
    "boris",
    "elan",
    "label-studio",
    "via",
}


class Annotations(NamedTuple):
    format: str
    samples: list[Sample]  # a faulty record is a sample too, with its `problem`


class Rows(NamedTuple):
    rows: Iterator[
        tuple[int, dict[str, Any] | str]
    ]  # each with its line; text says why one cannot be read
    mark: str | None  # the decimal marks that its times use


class ReaderOptions(NamedTuple):
    """How a command reads its files."""

    columns: ColumnNames = None
    route_by: str = "source"  # the field whose value becomes each sample's route
    others: bool = False  # whether samples carry their rows' other columns


def load_samples(
    path: DataSource, videos: str | os.PathLike[str] | None = None, columns: ColumnNames = None
) -> list[Sample]:
    """Every sample of a file, a list of files, a folder, or rows in memory, with `path` set where its video was found.

    Videos are looked for under `videos`, else beside their file. `columns` names other headers, as {"video": "Film"}.
    """
    return _found(path, videos, ReaderOptions(columns))


def load_queries(
    path: DataSource, videos: str | os.PathLike[str] | None, reading: ReaderOptions
) -> list[Sample]:
    """Samples to train on or select from."""
    samples = _found(path, videos, reading)
    if any(sample.choice for sample in samples):
        raise UserError(
            f"{describe_data(path)} holds multiple-choice questions, which only eval takes. Give queries to ground."
        )
    return samples


def data_paths(data: DataSource) -> list[Path]:
    if InMemory.holds(data):
        return []
    paths: Any = [data] if isinstance(data, str | os.PathLike) else data
    if "" in paths:
        raise UserError(
            "An annotation file's name is empty. Give a file, or . for the current folder."
        )
    return [Path(path).expanduser() for path in paths]


def annotation_files(data: DataSource) -> list[Path]:
    """With each folder's files in its place."""
    return [
        file for path in data_paths(data) for file in (_files_in(path) if path.is_dir() else [path])
    ]


def _files_in(folder: Path, kinds: Sequence[set[str]] = (_SUFFIXES, _RARER_SUFFIXES)) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith((".", "~$")))
    return next(
        filter(None, ([file for file in files if file.suffix.lower() in its] for its in kinds)), []
    )


def describe_data(data: DataSource) -> str:
    if InMemory.holds(data):
        return InMemory.NAME
    return os.fspath(data) if isinstance(data, str | os.PathLike) else " + ".join(map(str, data))  # type: ignore[arg-type]


def read_each_file(data: DataSource, reading: ReaderOptions) -> list[Annotations]:
    if InMemory.holds(data):
        return [_read_memory(InMemory.of(data).rows, reading)]
    paths = data_paths(data)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(
            f"{describe_data(data)} names a file twice, which would count its samples twice. Leave one out."
        )
    parts = [read_annotations(path, reading) for path in paths]
    for path, part in zip(paths, parts, strict=True) if len(paths) > 1 else ():
        _name_after(path, part.samples)
    return parts


def _found(
    data: DataSource, videos: str | os.PathLike[str] | None, reading: ReaderOptions
) -> list[Sample]:
    parts = [part.samples for part in read_each_file(data, reading)]
    for path, part in zip(data_paths(data) or [Path()], parts, strict=True):
        if ambiguous := find_videos([sample for sample in part if not sample.path], path, videos):
            raise UserError(next(iter(ambiguous.values())))
    samples = list(chain.from_iterable(parts))
    if videos and (found := [sample.path for sample in samples if sample.path]):
        folder = Path(videos).expanduser()
        if not any(
            path.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve())
            for path in found
        ):
            log.warning(
                "--videos %s does nothing for %s, whose videos lie elsewhere.",
                videos,
                describe_data(data),
            )
    if reading.route_by == "source":  # formats have their own ways to tell it
        for sample in samples:
            sample.route = sample.source
    number_repeats(samples)
    return samples


def _name_after(file: Path, samples: list[Sample]) -> None:
    for sample in samples:
        sample.location = replace(sample.location, file=sample.location.file or file.name)
        sample.source = sample.source or file.stem


def read_annotations(path: Path, reading: ReaderOptions = ReaderOptions()) -> Annotations:  # noqa: B008 (it cannot change)
    if not path.is_dir():
        return _read(path, read_document(path, is_one_record), reading)
    if not (files := _files_in(path)):
        raise UserError(
            f"{path} holds no annotation file ({', '.join(sorted(_SUFFIXES | _RARER_SUFFIXES))})."
        )
    if passed := [file for file in _files_in(path, [_RARER_SUFFIXES]) if file not in files]:
        log.warning(
            "Passing over %d files such as %s, since their folder has others. Give them by name.",
            len(passed),
            passed[0],
        )
    parts = [
        _read(file, read_document(file, is_one_record), reading, may_be_empty=True)
        for file in files
    ]
    for file, part in zip(files, parts, strict=True):
        _name_after(file, part.samples)
    if not (samples := [sample for part in parts for sample in part.samples]):
        raise UserError(f"{path} holds no samples.")
    return Annotations(" + ".join(dict.fromkeys(part.format for part in parts)), samples)


def read_rows(path: Path, columns: ColumnNames = None) -> Rows | None:
    """The rows of a user's own file, with all of their fields. None if it is in a published format."""
    tables = list(
        tables_in(path, read_document(path, is_one_record), Columns(columns), labels=False)
    )
    readers = [table.reader for table in tables if isinstance(table.reader, OwnRows)]
    if len(readers) < len(tables):
        return None
    each = (
        pair
        for table, own in zip(tables, readers, strict=True)
        for pair in read_each(table.records, own.rows)
    )
    return Rows(((record.line, row) for record, row in each), readers[0].mark)


def read_each(
    records: Iterable[Record], read: Callable[[Any, str | None], Iterable[Any]]
) -> Iterator[Any]:
    """(record, item) for all that `read` makes of each record, or (record, text) where it fails."""
    for record in records:
        try:
            if record.error:
                raise cells.Unreadable(record.error)
            yield from [(record, item) for item in read(record.value, record.key)]
        except cells.Incomplete:
            raise
        except (cells.Unreadable, UserError) as error:
            yield record, str(error)
        except KeyError as error:
            yield record, f"it has no {error}"
        except (
            TypeError,
            AttributeError,
            ValueError,
        ):  # a value of another shape than its format has
            yield record, "it is not shaped like the file's other records"


def _read_memory(rows: list[Any], reading: ReaderOptions) -> Annotations:
    """Samples that were loaded before stay as they are."""
    if rows and all(isinstance(row, Sample) for row in rows):
        return Annotations("rows", [copy(sample) for sample in rows])
    plain, spooled = plain_rows(rows)
    records = (Record(number, row) for number, row in enumerate(plain, 1))
    read = _read(Path(InMemory.NAME), Document("rows", records), reading)
    for sample in read.samples:
        sample.path = spooled.get(sample.video)
    return read


def _read(
    path: Path, document: Document, reading: ReaderOptions, may_be_empty: bool = False
) -> Annotations:
    columns, samples, names, kinds = Columns(reading.columns), [], {"": ""}, dict[str, None]()
    for kind, records, reader in tables_in(path, document, columns, labels=True):
        kinds[kind] = None
        rows = (
            partial(reader.samples, others=reading.others)
            if isinstance(reader, OwnRows)
            else reader.rows
        )
        for record, made in read_each(
            records, lambda value, key, rows=rows: rows(value, Place(key, path, columns))
        ):  # type: ignore[misc]
            sample = Sample("", "", problem=made) if isinstance(made, str) else made
            sample = sample if isinstance(sample, Sample) else sample_from(sample)
            sample.published |= kind not in ROW_FORMATS
            sample.location = SourceLocation(sheet=record.sheet, line=record.line)
            sample.source = sample.source or record.sheet
            if reading.route_by != "source":
                sample.route = _value_of(reading.route_by, record.value) or _value_of(
                    reading.route_by, sample.extra_columns
                )
            sample.video = names.setdefault(
                sample.video, sample.video
            )  # one string for a video's many samples
            if (
                sample.choice and not sample.choice.categories
            ):  # MVBench has a file for each category
                sample.choice.categories["category"] = path.stem.removeprefix("mvbench_")
            samples.append(sample)
    if not (samples or may_be_empty):
        raise UserError(f"{path} holds no samples.")
    return Annotations(" + ".join(kinds), samples)


def _value_of(name: str, row: Any) -> str:
    if not isinstance(row, dict):
        return ""
    value = (
        row[name]
        if name in row
        else next(
            (row[its] for its in row if normalize_column_name(its) == normalize_column_name(name)),
            None,
        )
    )
    return "" if value is None else str(value)
