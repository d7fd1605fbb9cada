"""Annotation files as they are, recognised by their content."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.annotations import cells, formats
from video_opd.data.annotations.columns import recognise
from video_opd.data.annotations.delimited import table_records
from video_opd.data.annotations.records import Record, read_document
from video_opd.data.annotations.rows import sample_from
from video_opd.data.finder import find_videos
from video_opd.data.samples import Sample, number_repeats
from video_opd.errors import UserError
from video_opd.formats import SELECTION

log = logging.getLogger(__name__)

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Reader = Callable[[Any, str | None], Iterable[Sample]]

_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet"}
OWN_FORMATS = ("csv", "json", "jsonl", "parquet")
_ENOUGH_TO_RECOGNISE = 1000  # records


class Annotations(NamedTuple):
    format: str
    samples: list[Sample]  # a faulty record is a sample too, with its `problem`


class Rows(NamedTuple):
    rows: Iterator[tuple[int, dict[str, Any] | str]]  # each with its line; text says why one cannot be read
    mark: str | None  # the decimal marks that its times use


def load_samples(path: Files, videos: str | os.PathLike[str] | None = None) -> list[Sample]:
    """Every sample of a file, of a list of files, or of those in a folder, with `path` set where its video was found.

    Videos are looked for under `videos`, else beside their file.
    """
    return _found(path, videos, "source")


def load_queries(path: Files, videos: Path | None, route_by: str) -> list[Sample]:
    """Samples to train on or select from, each with its value of the field `route_by`."""
    samples = _found(path, videos, route_by)
    if any(sample.choice for sample in samples):
        raise UserError(
            f"{named(path)} holds multiple-choice questions, which only eval takes. Give queries to ground."
        )
    return samples


def each_file(files: Files) -> list[Path]:
    paths = [files] if isinstance(files, str | os.PathLike) else files
    if "" in paths:
        raise UserError("An annotation file's name is empty. Give a file, or . for the current folder.")
    return [Path(path).expanduser() for path in paths]


def annotation_files(files: Files) -> list[Path]:
    """With each folder's files in its place."""
    return [file for path in each_file(files) for file in (_files_in(path) if path.is_dir() else [path])]


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] != ".")


def named(files: Files) -> str:
    return os.fspath(files) if isinstance(files, str | os.PathLike) else " + ".join(map(str, files))


def read_each_file(files: Files, route_by: str = "source") -> list[list[Sample]]:
    paths = each_file(files)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(f"{named(files)} names a file twice, which would count its samples twice. Leave one out.")
    parts = [read_annotations(path, route_by).samples for path in paths]
    for path, part in zip(paths, parts, strict=True) if len(paths) > 1 else ():
        _name_after(path, part)
    return parts


def _found(files: Files, videos: str | os.PathLike[str] | None, route_by: str) -> list[Sample]:
    parts = read_each_file(files, route_by)
    for path, part in zip(each_file(files), parts, strict=True):
        if ambiguous := find_videos(part, path, videos):
            raise UserError(next(iter(ambiguous.values())))
    samples = list(chain.from_iterable(parts))
    if videos and (found := [sample.path for sample in samples if sample.path]):
        folder = Path(videos).expanduser()
        if not any(path.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve()) for path in found):
            log.warning("--videos %s does nothing for %s, whose videos lie elsewhere.", videos, named(files))
    if route_by == "source":  # formats have their own ways to tell it
        for sample in samples:
            sample.route = sample.source
    number_repeats(samples)
    return samples


def _name_after(file: Path, samples: list[Sample]) -> None:
    for sample in samples:
        sample.file, sample.source = sample.file or file.name, sample.source or file.stem


def read_annotations(path: Path, route_by: str = "source") -> Annotations:
    if not path.is_dir():
        return _read_file(path, route_by)
    if not (files := _files_in(path)):
        raise UserError(f"{path} holds no annotation file ({', '.join(sorted(_SUFFIXES))}).")
    parts = [_read_file(file, route_by) for file in files]
    for file, part in zip(files, parts, strict=True):
        _name_after(file, part.samples)
    names = " + ".join(dict.fromkeys(part.format for part in parts))
    return Annotations(names, [sample for part in parts for sample in part.samples])


def read_rows(path: Path) -> Rows | None:
    """The rows of a user's own file, with all of their fields. None if it is in a published format."""
    _, read, records = _recognise(path, *read_document(path))
    if not isinstance(read, partial):
        return None
    each = read_each(records, _checked_rows)
    return Rows(((record.line, row) for record, row in each), read.args[0])


def read_each(records: Iterable[Record], read: Callable[[Any, str | None], Iterable[Any]]) -> Iterator[Any]:
    """(record, item) for all that `read` makes of each record, or (record, text) where it fails."""
    for record in records:
        try:
            if record.error:
                raise cells.Unreadable(record.error)
            yield from [(record, item) for item in read(record.value, record.key)]
        except (cells.Unreadable, UserError) as error:
            yield record, str(error)
        except KeyError as error:
            yield record, f"it has no {error}"
        except (TypeError, AttributeError):  # a value of another shape than its format has
            yield record, "it is not shaped like the file's other records"


def _read_file(path: Path, route_by: str) -> Annotations:
    kind, records = read_document(path)
    name, read, records = _recognise(path, kind, records, check_labels=True)
    samples, names = [], {"": ""}
    for record, made in read_each(records, read):
        sample = Sample("", "", problem=made) if isinstance(made, str) else made
        sample.line = record.line
        if route_by != "source" and isinstance(record.value, dict) and record.value.get(route_by) is not None:
            sample.route = str(record.value[route_by])
        sample.video = names.setdefault(sample.video, sample.video)  # one string for a video's many samples
        if sample.choice and not sample.choice.categories:  # MVBench has a file for each category
            sample.choice.categories["category"] = path.stem.removeprefix("mvbench_")
        samples.append(sample)
    if not samples:
        raise UserError(f"{path} holds no samples.")
    return Annotations(name, samples)


def _recognise(
    path: Path, kind: str, records: Iterator[Record], check_labels: bool = False
) -> tuple[str, Reader, Iterator[Record]]:
    first = list(islice(records, _ENOUGH_TO_RECOGNISE))
    mark = None
    if kind == "text":
        lines = [record.value for record in first if record.value.strip()]
        if 2 * sum(bool(formats.CHARADES_LINE.fullmatch(line)) for line in lines) >= max(1, len(lines)):
            filled = (record for record in chain(first, records) if record.value.strip())
            return "charades-sta", lambda line, _: formats.charades(line), filled
        delimiter, records = table_records(path, chain(first, records))
        kind, mark = "csv", ".," if delimiter == ";" else None  # semicolons are there to free the comma
        first = list(islice(records, _ENOUGH_TO_RECOGNISE))
    else:
        if first and _is_selection(first[0].value):
            every = chain(first, records)
            records = (
                r._replace(value=SELECTION.opened(r.value, path)) if _is_selection(r.value) else r for r in every
            )
            first = list(islice(records, _ENOUGH_TO_RECOGNISE))
        for record in first:
            if known := formats.published_format(record.value):
                return known.name, known.read, chain(first, records)
    rows = [row for record in first for row in _own_rows(record.value, record.key) if isinstance(row, dict)]
    if first:
        _check_columns(path, rows, next((record for record in first if record.error), None), check_labels)
    read = partial(_own_samples, _decimal_mark(rows) or mark)
    return kind, read, chain(first, records)


def _is_selection(row: Any) -> bool:
    return isinstance(row, dict) and {"chosen", "video_path"} <= row.keys() and type(row.get("format_version")) is int


def _own_rows(value: Any, key: str | None) -> list[Any]:
    """A record is a row; or, under a video's name or beside it, a list of rows."""
    if isinstance(value, dict):
        lists = (n for n, rows in value.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict))
        inner = next((name for name in lists if "query" in recognise(tuple(value[name][0]))), None)
        if inner:
            outer = _with_video({name: item for name, item in value.items() if name != inner}, key)
            return [_under(outer, row) if isinstance(row, dict) else row for row in value[inner]]
    rows = value if isinstance(value, list) else [value]
    return [_with_video(row, key) if isinstance(row, dict) else row for row in rows]


def _under(outer: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """A row takes its video and the like from the record around it, and never its query or its label."""
    own = {"query", "start", "end", "spans", "id", *recognise(tuple(row))}
    return {name: value for name, value in outer.items() if own.isdisjoint(recognise((name,)))} | row


def _with_video(row: dict[str, Any], key: str | None) -> dict[str, Any]:
    columns = recognise(tuple(row))
    if "video" in columns or (key is None and "id" not in columns):
        return row
    return row | {"video": row[columns["id"].name] if key is None else key}


def _own_samples(mark: str | None, value: Any, key: str | None) -> list[Sample]:
    return [sample_from(row, mark, zeros_are_none=True) for row in _checked_rows(value, key)]


def _checked_rows(value: Any, key: str | None) -> list[dict[str, Any]]:
    rows = _own_rows(value, key)
    if not all(isinstance(row, dict) for row in rows):
        raise cells.Unreadable("expected an object with video and query")
    return rows


def _check_columns(path: Path, rows: list[dict[str, Any]], broken: Record | None, labels: bool) -> None:
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    fields = {field for row in rows for field in recognise(tuple(row))}
    listed = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    if broken and not rows:
        raise UserError(f"{path}, line {broken.line}: {broken.error}.")
    if not {"video", "query"} <= fields:
        raise UserError(f"{path} is in no known format. Each record needs video and query; its fields: {listed}.")
    if ("start" in fields) != ("end" in fields):
        raise UserError(f"{path} needs both start and end, or neither. Its fields: {listed}.")
    if labels and not fields & {"start", "spans"} and any(name and not recognise((name,)) for name in names):
        log.warning("%s is read as unlabelled, since none of its fields is start or end: %s.", path, listed)


def _decimal_mark(rows: list[dict[str, Any]]) -> str:
    """The marks that the file's times surely use, which settles what "1,250" means."""
    times = ((row, recognise(tuple(row)).get(field)) for row in rows for field in ("start", "end", "duration"))
    return "".join({cells.decimal_mark(row[column.name]) or "" for row, column in times if column})
