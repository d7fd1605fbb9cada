"""Loading is reading a command's samples, and then finding their videos."""

import logging
from pathlib import Path

from video_opd.data.readers.annotations import ReaderOptions, read_each_file
from video_opd.data.readers.column_overrides import ColumnNames
from video_opd.data.readers.row_filter import subset_in_name
from video_opd.data.readers.sources import (
    DataSource,
    FileName,
    annotation_files_in,
    data_paths,
    describe_data,
)
from video_opd.data.readers.time_scale import find_misfit
from video_opd.data.samples import Sample, number_repeats
from video_opd.data.video_lookup import find_videos
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def load_samples(
    path: DataSource, videos: FileName | None = None, columns: ColumnNames = None
) -> list[Sample]:
    """Return every sample of a file, a list of files, a folder, or rows in memory.

    A sample's `path` is set where its video was found. Videos are looked for under `videos`, and
    then beside their annotation file. `columns` names other headers, as in {"video": "Film"}.
    """
    return _load(path, videos, ReaderOptions(columns))


def load_test_samples(
    path: DataSource, videos: FileName | None, columns: ColumnNames
) -> list[Sample]:
    """Return a comparison's test samples. If `columns` picks a subset, they are the test subset."""
    return _load(path, videos, ReaderOptions(columns, held_out="test"))


def load_queries(path: DataSource, videos: FileName | None, reading: ReaderOptions) -> list[Sample]:
    """Return samples to train on or to select from, which cannot be multiple-choice questions."""
    # `split` and `label` only write the rows again, which does no harm to a test set.
    if not reading.keep_extra_columns:
        for folder in filter(Path.is_dir, data_paths(path)):
            _refuse_folder_of_subsets(folder)

    samples = _load(path, videos, reading)
    if any(sample.choice for sample in samples):
        raise UserError(
            f"{describe_data(path)} holds multiple-choice questions, which only eval takes. "
            "Give queries to ground."
        )
    return samples


def _refuse_folder_of_subsets(folder: Path) -> None:
    """Raise if a folder's files are named for several subsets, as those that `split` writes are."""
    file_of_subset = {}
    for file in annotation_files_in(folder):
        subset = subset_in_name(file.stem)
        if subset:
            file_of_subset[subset] = file

    if len(file_of_subset) > 1:
        names = " and ".join(file.name for file in file_of_subset.values())
        example = file_of_subset.get("train") or file_of_subset["val"]
        raise UserError(
            f"{folder} holds {names}, which would be used together. "
            f"Give the files that you mean by name, such as {example}."
        )


def _load(data: DataSource, videos: FileName | None, options: ReaderOptions) -> list[Sample]:
    """Return the data's samples, with their videos found, their experts named and unique keys."""
    annotations_by_file = read_each_file(data, options)

    # The videos of rows in memory are looked for in the current folder.
    paths = data_paths(data) or [Path()]

    samples = []
    for path, annotations in zip(paths, annotations_by_file, strict=True):
        without_path = [sample for sample in annotations.samples if not sample.path]
        ambiguities = find_videos(without_path, path, videos)
        if ambiguities:
            first_message = next(iter(ambiguities.values()))
            raise UserError(first_message)

        misfit = find_misfit(annotations.samples)
        if misfit:
            location = misfit.sample.location
            raise UserError(f"In {describe_data(data)}, {location}, {misfit.message}")
        samples += annotations.samples

    if videos:
        _warn_if_folder_is_unused(videos, samples, data)

    # Any other field was read from the rows. The source may also be a file's or a sheet's name.
    if options.route_by == "source":
        for sample in samples:
            sample.route = sample.source

    number_repeats(samples)
    return samples


def _warn_if_folder_is_unused(videos: FileName, samples: list[Sample], data: DataSource) -> None:
    """Log a warning if videos were found, but none of them in the folder that the user gave."""
    video_paths = [sample.path for sample in samples if sample.path]
    if not video_paths:
        return

    folder = Path(videos).expanduser()
    for path in video_paths:
        if path.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve()):
            return

    log.warning(
        "--videos %s does nothing for %s, whose videos lie elsewhere.", videos, describe_data(data)
    )
