"""Files, folders and rows in memory are read into samples here. No video is looked for yet."""

import logging
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from video_opd.config.values import InMemory
from video_opd.data.in_memory import plain_rows
from video_opd.data.readers.base import AnnotationRow, Record, RecordContext, parse_records
from video_opd.data.readers.column_overrides import ColumnNames, ColumnOverrides
from video_opd.data.readers.columns import find_column
from video_opd.data.readers.edits import apply_edits
from video_opd.data.readers.recognition import RecognisedTable, is_one_record, tables_in
from video_opd.data.readers.records import Document, read_document
from video_opd.data.readers.row_filter import HeldOut, Mixture
from video_opd.data.readers.rows import sample_from_row
from video_opd.data.readers.sources import (
    PRIMARY_SUFFIXES,
    SECONDARY_SUFFIXES,
    SUBTITLE_SUFFIXES,
    DataSource,
    annotation_files_in,
    data_paths,
    describe_data,
    files_with_suffixes,
)
from video_opd.data.readers.user_rows import UserRowReader
from video_opd.data.samples import ReviewDecision, Sample, SourceLocation
from video_opd.data.stamps import ROW_TEXT_COLUMN
from video_opd.data.video_lookup import video_id
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

# In these, the rows of one video and query are its occurrences. Every other format counts as a
# published set, in which each row stays a sample.
_UNPUBLISHED_FORMATS = {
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

_MAX_KEPT_TEXT = 30_000  # characters, which is about what a spreadsheet's cell holds

_SUBSET_PURPOSES = {"train": "training", "val": "validation", "test": "testing"}


@dataclass(frozen=True)
class Annotations:
    """What one file or folder holds."""

    format: str  # several are joined with " + "
    samples: list[Sample]  # a faulty record is a sample too, with its `problem`


@dataclass(frozen=True)
class ReaderOptions:
    """How a command reads its files."""

    columns: ColumnNames = None
    route_by: str = "source"  # the field whose value becomes each sample's route
    keep_extra_columns: bool = False  # whether samples carry their rows' other columns

    # For data to score on during training. If it mixes subsets, this is the one that is read.
    held_out: HeldOut | None = None


_DEFAULT_OPTIONS = ReaderOptions()


def read_each_file(data: DataSource, reading: ReaderOptions) -> list[Annotations]:
    """Return the annotations of each file or folder that the data names, or of its rows."""
    if InMemory.holds(data):
        return [_read_memory(InMemory.of(data).rows, reading)]

    paths = data_paths(data)
    distinct_paths = {path.resolve() for path in paths}
    if len(distinct_paths) < len(paths):
        raise UserError(
            f"{describe_data(data)} names a file twice, which would count its samples twice. "
            "Leave one out."
        )

    annotations_by_file = []
    for path in paths:
        annotations = read_annotations(path, reading)
        if len(paths) > 1:
            _note_file(path, annotations.samples)
        annotations_by_file.append(annotations)
    return annotations_by_file


def read_annotations(path: Path, options: ReaderOptions = _DEFAULT_OPTIONS) -> Annotations:
    """Return the annotations of one file or folder, which must hold at least one sample."""
    read = _read_folder if path.is_dir() else _read_file
    return _read_one_subset(path, options, partial(read, path, options))


def _read_one_subset(
    path: Path, options: ReaderOptions, read: Callable[[ColumnOverrides], Annotations]
) -> Annotations:
    """Return what `read` gives, or raise if that is nothing, or mixes training and test rows."""
    overrides = ColumnOverrides(options.columns, options.held_out)
    row_filter = overrides.row_filter
    annotations = read(overrides)

    mixture = row_filter.mixture()
    if mixture and options.held_out in mixture.values_by_subset:
        row_filter.choose(mixture.filter_for(str(options.held_out)))
        annotations = read(overrides)
        mixture = row_filter.mixture()

    # The filter is for the main data, so held-out data need not have its column.
    if annotations.samples and not options.held_out:
        row_filter.require_columns(str(path))
    if mixture:
        raise _mixture_error(path, mixture, overrides, options.held_out)
    if not annotations.samples:
        raise UserError(f"{path} holds no samples.{row_filter.why_empty()}")
    return annotations


def _mixture_error(
    path: Path, mixture: Mixture, overrides: ColumnOverrides, held_out: HeldOut | None
) -> UserError:
    subsets = []
    purposes = []
    for subset, purpose in _SUBSET_PURPOSES.items():
        if subset in mixture.values_by_subset:
            subsets.append(subset)
            purposes.append(purpose)

    cause = f"By {mixture.column!r}, {path} mixes rows for {' and for '.join(purposes)}"
    if held_out:
        remedy = "--val-share" if held_out == "val" else "a file of test rows"
        return UserError(f"{cause}, and has none for {_SUBSET_PURPOSES[held_out]}. Give {remedy}.")

    flags = []
    for subset in subsets:
        row_filter = mixture.filter_for(subset)
        flags.append(overrides.flag_with(row_filter))
    return UserError(f"{cause}. Choose one subset, with {' or '.join(flags)}")


def _read_folder(folder: Path, options: ReaderOptions, overrides: ColumnOverrides) -> Annotations:
    files = annotation_files_in(folder)
    if not files:
        suffixes = ", ".join(sorted(PRIMARY_SUFFIXES | SECONDARY_SUFFIXES))
        raise UserError(f"{folder} holds no annotation file ({suffixes}).")

    # One of a folder's files may be empty, as long as not all are.
    format_names = []
    samples = []
    for file in files:
        annotations = _read_file(file, options, overrides)
        _note_file(file, annotations.samples)
        format_names.append(annotations.format)
        samples += annotations.samples

    secondary_files = files_with_suffixes(folder, SECONDARY_SUFFIXES)
    skipped_files = [file for file in secondary_files if file not in files]
    if skipped_files:
        _refuse_further_labels(skipped_files, samples, options)
        log.warning(
            "Passing over %d files such as %s, since their folder has others. Give them by name.",
            len(skipped_files),
            skipped_files[0],
        )
    return Annotations(_join_distinct(format_names), samples)


def _refuse_further_labels(
    skipped_files: list[Path], samples: list[Sample], options: ReaderOptions
) -> None:
    """Raise if a workbook or an ELAN file has a label that its folder's tables lack.

    It may be a table's source, or hold a person's corrections to it. Only the user knows.
    """
    known_labels = {_label_of(sample) for sample in samples}
    for file in skipped_files:
        # Subtitles beside a table belong to the videos.
        if file.suffix.lower() in SUBTITLE_SUFFIXES:
            continue

        # A workbook may as well hold something else, such as a list of the participants.
        try:
            annotations = _read_file(file, options, ColumnOverrides(options.columns))
        except UserError:
            continue

        for sample in annotations.samples:
            if sample.labelled and _label_of(sample) not in known_labels:
                raise UserError(
                    f"{file} has labels that the tables in its folder lack, as in "
                    f"{sample.location}. Give the files to read by name, and not their folder."
                )


def _label_of(sample: Sample) -> tuple[object, ...]:
    """Return what a label has in common with its copy in another format."""
    return video_id(sample.video), sample.query, sample.label_in_video, sample.by_model


def _read_file(path: Path, options: ReaderOptions, overrides: ColumnOverrides) -> Annotations:
    is_record = partial(is_one_record, rows_path=overrides.rows_path)
    document = read_document(path, overrides, is_record)
    return _read_samples(path, document, options, overrides)


def _read_memory(rows: list[Any], options: ReaderOptions) -> Annotations:
    # Samples that were loaded before stay as they are. They are copied, since jobs change theirs.
    are_samples = all(isinstance(row, Sample) for row in rows)
    if rows and are_samples:
        return Annotations("rows", [copy(sample) for sample in rows])

    # Frames in memory are written to temporary videos, which the rows then name.
    json_rows, temporary_videos = plain_rows(rows)
    path = Path(InMemory.NAME)

    def read(overrides: ColumnOverrides) -> Annotations:
        records = (Record(number, row) for number, row in enumerate(json_rows, 1))
        return _read_samples(path, Document("rows", records), options, overrides)

    annotations = _read_one_subset(path, options, read)
    for sample in annotations.samples:
        sample.path = temporary_videos.get(sample.video)
    return annotations


def _note_file(file: Path, samples: list[Sample]) -> None:
    """Record which of several files the samples come from. It is also their default source."""
    for sample in samples:
        if not sample.location.file:
            sample.location = replace(sample.location, file=file.name)
        if not sample.source:
            sample.source = file.stem


def _join_distinct(format_names: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(format_names))


def _read_samples(
    path: Path, document: Document, options: ReaderOptions, overrides: ColumnOverrides
) -> Annotations:
    """Return the samples of all of a document's tables, each with its location and its route."""
    format_names = []
    samples = []
    video_names: dict[str, str] = {}

    for table in tables_in(path, document, overrides, expects_labels=True):
        format_names.append(table.format_name)
        is_published = table.format_name not in _UNPUBLISHED_FORMATS

        for record, sample in _samples_of_table(path, table, overrides, options):
            sample.published |= is_published
            sample.location = SourceLocation(sheet=record.sheet, line=record.line)
            sample.source = sample.source or record.sheet
            if options.route_by != "source":
                sample.route = _route_of(record, sample, options.route_by)

            # The many samples of a video share one string, which saves memory in a large file.
            sample.video = video_names.setdefault(sample.video, sample.video)

            # MVBench has a file for each category, and its records do not name theirs.
            if sample.choice and not sample.choice.categories:
                sample.choice.categories["category"] = path.stem.removeprefix("mvbench_")
            samples.append(sample)

    apply_edits(samples)
    samples = [sample for sample in samples if sample.decision != ReviewDecision.LEFT_OUT]
    return Annotations(_join_distinct(format_names), samples)


def _samples_of_table(
    path: Path, table: RecognisedTable, overrides: ColumnOverrides, options: ReaderOptions
) -> Iterator[tuple[Record, Sample]]:
    """Yield each sample with its record. A faulty record gives one that has only a problem."""
    reader = table.reader

    def read_record(value: Any, key: str | None) -> Iterable[AnnotationRow | Sample]:
        if isinstance(reader, UserRowReader):
            return reader.samples(value, key, keep_extra_columns=options.keep_extra_columns)
        return reader.read(value, RecordContext(key, path, overrides))

    for record, outcome in parse_records(table.records, read_record):
        if isinstance(outcome, Sample):
            yield record, outcome
        elif isinstance(outcome, str):
            yield record, _faulty_sample(record, outcome, options)
        else:
            yield record, sample_from_row(outcome)


def _faulty_sample(record: Record, problem: str, options: ReaderOptions) -> Sample:
    """Return the sample of a record that gave no row, with its text if it will be written again."""
    sample = Sample("", "", problem=problem)
    if options.keep_extra_columns:
        text = record.text or str(record.value or "")
        sample.faulty_cells = {ROW_TEXT_COLUMN: text[:_MAX_KEPT_TEXT]}
    return sample


def _route_of(record: Record, sample: Sample, route_by: str) -> str:
    """Return the value of the field that routes a sample, or "" if it has none."""
    # In a nested record, the field may stand in the sample's own row, among its extra columns.
    return _cell_text(record.value, route_by) or _cell_text(sample.extra_columns, route_by)


def _cell_text(row: object, name: str) -> str:
    """Return what a row has under a name, however that is spelled, or "" if it has nothing."""
    if not isinstance(row, dict):
        return ""

    column = find_column(name, row)
    if column is None or row[column] is None:
        return ""
    return str(row[column])
