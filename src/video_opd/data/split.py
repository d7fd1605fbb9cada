"""`split` divides data into parts to train, validate and test on, with no video in two of them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from video_opd.data.copies import contents_of
from video_opd.data.failures import require_videos
from video_opd.data.filters import drop_invalid
from video_opd.data.loading import measure_durations
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    describe_data,
    load_queries,
)
from video_opd.data.readers.columns import fields_of, list_names
from video_opd.data.samples import Sample, group_by_video, normalize_column_name
from video_opd.data.split_groups import assign_splits, plain_name, value_groups, video_groups
from video_opd.data.split_record import (
    PARTS,
    Placement,
    SplitRecord,
    SplitSettings,
    earlier_parts,
    journal_of,
    part_files,
    read_record,
    updated_placements,
)
from video_opd.data.writers.text import json_lines
from video_opd.storage.overwrite import PathLike, check_overwrite
from video_opd.storage.schemas import LABELS
from video_opd.utils.errors import UserError, quote_names
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

_DEFAULT_SEED = 0


class PartReport(TypedDict):
    """What one of the three files holds."""

    out: str
    videos: int
    samples: int
    labelled: int


class SplitReport(TypedDict):
    """What `split` wrote."""

    train: PartReport
    val: PartReport
    test: PartReport


@dataclass
class _Part:
    """One of the three files, with the samples that go into it."""

    path: Path
    samples: list[Sample] = field(default_factory=list)
    videos: set[str] = field(default_factory=set)  # as `video_groups` gives them

    def rows(self, route_column: str) -> Iterator[JsonObject]:
        """Yield the rows of the part's file."""
        for sample in self.samples:
            row = sample.to_row(route_column)
            yield LABELS.with_version(row)

    def report(self) -> PartReport:
        """Return the part's file and its counts."""
        return PartReport(
            out=str(self.path),
            videos=len(self.videos),
            samples=len(self.samples),
            labelled=sum(sample.labelled for sample in self.samples),
        )


def split(
    data: DataSource,
    out: PathLike,
    val: float = 0.1,
    test: float = 0.1,
    by: str | None = None,
    seed: int = _DEFAULT_SEED,
    videos: PathLike | None = None,
    columns: ColumnNames = None,
) -> SplitReport:
    """Write train.jsonl, val.jsonl and test.jsonl into `out`, and return what each holds.

    The rows of one video and of its copies stay together, and with `by` so do the rows with one
    value in that column. A video that `out` holds already keeps its part.
    """
    if not (val >= 0 and test >= 0 and 0 < val + test < 1):
        raise UserError(
            "--val and --test are shares such as 0.1, which together lie between 0 and 1."
        )
    settings = SplitSettings(float(val), float(test), by or None, int(seed))
    folder = Path(out).expanduser()

    # The reader puts the value of the `by` column into each sample's route.
    reader_options = ReaderOptions(columns, by or "source", keep_extra_columns=True)
    samples = drop_invalid(load_queries(data, videos, reader_options), data)
    check_overwrite(part_files(folder).values(), annotation_files(data), is_own_output=True)
    earlier = _earlier_placements(folder, data, settings)
    samples = _drop_bad_videos(samples, expects_videos=videos is not None)

    # Each of these lists has an entry for every sample.
    names = [plain_name(sample.video) for sample in samples]
    contents = contents_of(samples)
    own_videos = video_groups(samples, contents)
    groups = own_videos
    if by:
        groups = value_groups(_column_values(samples, by, data), own_videos)

    kept = _kept_parts(samples, groups, earlier_parts(earlier, names, contents))
    part_of_group = _assign_groups(samples, groups, settings, kept)

    parts = {}
    for part_name, path in part_files(folder).items():
        parts[part_name] = _Part(path)

    placements = []
    for index, sample in enumerate(samples):
        part_name = part_of_group[groups[index]]
        part = parts[part_name]
        part.samples.append(sample)
        part.videos.add(own_videos[index])
        placements.append(Placement(names[index], contents[index], part_name))

    _check_sizes(parts, settings)
    record = SplitRecord(folder, updated_placements(earlier, placements), settings)
    _write(parts, record, by, data)
    return SplitReport(
        train=parts["train"].report(), val=parts["val"].report(), test=parts["test"].report()
    )


def _earlier_placements(folder: Path, data: DataSource, settings: SplitSettings) -> list[Placement]:
    """Return the parts that videos have in the output folder, and in a split that is the data."""
    records = []
    own_record = read_record(folder)
    if own_record:
        _require_same_settings(own_record, settings)
        records.append(own_record)

    for data_folder in _folders_of_parts(data):
        record = read_record(data_folder)
        if not record:
            continue
        # Another seed asks for a new division.
        earlier_seed = record.settings.seed if record.settings else _DEFAULT_SEED
        if earlier_seed == settings.seed:
            records.append(record)

    placements = []
    for record in records:
        log.info(
            "Videos keep the parts that they have in %s. "
            "For a new division, give another --seed and another --out.",
            record.folder,
        )
        placements += record.placements
    return placements


def _folders_of_parts(data: DataSource) -> list[Path]:
    """Return the folders of those of the data's files that are named as a split's parts are."""
    folders = []
    for file in annotation_files(data):
        if file in part_files(file.parent).values():
            folders.append(file.parent)
    return list(dict.fromkeys(folders))


def _require_same_settings(record: SplitRecord, settings: SplitSettings) -> None:
    """Refuse to divide a folder anew, since a model may have been trained on it."""

    def comparable(given: SplitSettings) -> SplitSettings:
        return replace(given, by=normalize_column_name(given.by or ""))

    if record.settings and comparable(record.settings) != comparable(settings):
        raise UserError(
            f"{record.folder} holds a split made with {record.settings.as_flags()}, and other "
            "settings would move its videos between the parts. Give those, or another --out."
        )


def _drop_bad_videos(samples: list[Sample], *, expects_videos: bool) -> list[Sample]:
    """Return the samples whose videos can be read, and name the other videos."""
    # The annotations can be split by themselves, while the videos are on another machine.
    any_is_found = any(sample.path for sample in samples)
    if not (expects_videos or any_is_found):
        log.warning(
            "No video was found, so they are split by their names, and copies and misspelt names "
            "go unnoticed. Give their folder with --videos."
        )
        return samples

    require_videos(group_by_video(samples))
    durations = measure_durations(samples)

    usable = []
    bad_clips = set()
    for sample in samples:
        # If no file opens at all, they are placeholders, such as those of Git LFS.
        if sample.path and (sample.clip_id in durations or not durations):
            usable.append(sample)
        elif sample.clip_id not in bad_clips:
            bad_clips.add(sample.clip_id)
            fault = "cannot be read" if sample.path else "was not found"
            log.warning(
                "Leaving out the video %r (%s), which %s.", sample.video, sample.location, fault
            )
    return usable


def _column_values(samples: Sequence[Sample], column: str, data: DataSource) -> list[str]:
    """Return each sample's value in the column. Each needs one."""
    values = []
    lacking = []
    for sample in samples:
        values.append(sample.route)
        if not sample.route.strip():
            lacking.append(sample)

    if lacking:
        example = lacking[0]
        raise UserError(
            f"{len(lacking)} of {len(samples)} samples of {describe_data(data)} "
            f"have no {column!r}, such as {example.location}. "
            f"Its further columns: {list_names(example.extra_columns or ())}."
        )
    return values


def _kept_parts(
    samples: Sequence[Sample], groups: Sequence[str], parts_by_sample: Sequence[set[str]]
) -> dict[str, str]:
    """Return the part of each group that has a video from an earlier split."""
    parts_of_group: dict[str, set[str]] = defaultdict(set)
    for group, parts in zip(groups, parts_by_sample, strict=True):
        if parts:
            parts_of_group[group] |= parts

    # What a model may have been trained or chosen on can never test it, so the first part wins.
    kept = {}
    for group, parts in parts_of_group.items():
        kept[group] = min(parts, key=PARTS.index)

    moved_videos = set()
    for sample, group, parts in zip(samples, groups, parts_by_sample, strict=True):
        if parts and parts != {kept[group]}:
            moved_videos.add(sample.video)
    if moved_videos:
        log.warning(
            "%s had a copy or a group in another part, and so joined it there. "
            "Earlier scores on these videos were too good.",
            quote_names(moved_videos),
        )
    return kept


def _assign_groups(
    samples: Sequence[Sample],
    groups: Sequence[str],
    settings: SplitSettings,
    kept: Mapping[str, str],
) -> dict[str, str]:
    """Return each group's part. If any group has a label, new ones without go to train."""
    shares = {"val": settings.val, "test": settings.test}
    noun = "videos"
    if settings.by:
        noun = f"values of {settings.by!r} that share no video"

    labelled = []
    for group, sample in zip(groups, samples, strict=True):
        if sample.labelled and not sample.is_rejected_stretch:
            labelled.append(group)
    if not labelled:
        return assign_splits(groups, shares, settings.seed, noun, kept)

    # What has no label cannot be scored, but a teacher can supervise it.
    part_of_group = dict.fromkeys(groups, "train") | dict(kept)
    part_of_labelled = assign_splits(labelled, shares, settings.seed, f"labelled {noun}", kept)
    return part_of_group | part_of_labelled


def _check_sizes(parts: Mapping[str, _Part], settings: SplitSettings) -> None:
    """Refuse a part that is wanted and empty, and warn of a training part that is far too small."""
    train_share = 1 - settings.val - settings.test
    shares = {"train": train_share, "val": settings.val, "test": settings.test}
    for name, share in shares.items():
        if share and not parts[name].samples:
            raise UserError(
                f"No video is left for {name}, since all keep the parts of an earlier split. "
                "To divide them anew, give another --seed and another --out."
            )

    # One large group in val or test can take most of the data with it.
    train_count = len(parts["train"].samples)
    sample_count = sum(len(part.samples) for part in parts.values())
    if 2 * train_count < train_share * sample_count:
        log.warning(
            "Only %d of %d samples fell to train. Try another --seed, with another --out.",
            train_count,
            sample_count,
        )


def _write(
    parts: Mapping[str, _Part], record: SplitRecord, by: str | None, data: DataSource
) -> None:
    """Write the parts' files, unless that would replace the data or a file that is not ours."""
    # A column that names one of our own fields, such as "ID", is in the row already.
    route_column = by if by and not fields_of([by]) else "source"

    texts = {}
    for part in parts.values():
        texts[part.path] = json_lines(part.rows(route_column))

    journal = journal_of(record.folder)
    with journal.locked(texts, annotation_files(data)):
        # The record comes first, so that after a kill the same command writes the same parts.
        record.write()
        journal.write(texts)
