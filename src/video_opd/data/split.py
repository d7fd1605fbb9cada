"""`split` divides data into parts to train, validate and test on, with no video in two of them."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import TypedDict

from video_opd.data.filters import drop_invalid
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    describe_data,
    load_queries,
)
from video_opd.data.readers.columns import fields_of, list_names
from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of, video_id
from video_opd.data.writers.text import json_lines
from video_opd.storage.journal import Journal
from video_opd.storage.overwrite import PathLike
from video_opd.storage.schemas import LABELS
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_HASH_BYTES = 6  # few enough for a float to hold exactly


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
    videos: set[str] = field(default_factory=set)
    labelled_count: int = 0

    def add(self, sample: Sample, video: str) -> None:
        """Add a sample, with the name that `video_names` gives its video."""
        self.samples.append(sample)
        self.videos.add(video)
        if sample.labelled:
            self.labelled_count += 1

    def report(self) -> PartReport:
        """Return the part's file and its counts."""
        return PartReport(
            out=str(self.path),
            videos=len(self.videos),
            samples=len(self.samples),
            labelled=self.labelled_count,
        )


def split(
    data: DataSource,
    out: PathLike,
    val: float = 0.1,
    test: float = 0.1,
    by: str | None = None,
    seed: int = 0,
    videos: PathLike | None = None,
    columns: ColumnNames = None,
) -> SplitReport:
    """Write train.jsonl, val.jsonl and test.jsonl into `out`, and return what each holds.

    The rows of one video stay together; or with `by`, the rows with one value in that column.
    """
    if not (val >= 0 and test >= 0 and 0 < val + test < 1):
        raise UserError(
            "--val and --test are shares such as 0.1, which together lie between 0 and 1."
        )

    # The reader puts the value of the `by` column into each sample's route.
    reader_options = ReaderOptions(columns, by or "source", keep_extra_columns=True)
    samples = drop_invalid(load_queries(data, videos, reader_options), data)

    # A group is what goes into one part as a whole. Both lists have an entry for each sample.
    names = video_names(samples)
    groups = _column_values(samples, by, data) if by else names
    part_of_group = _assign_groups(samples, groups, {"val": val, "test": test}, seed, by)

    folder = Path(out).expanduser()
    parts = {name: _Part(folder / f"{name}.jsonl") for name in ("train", "val", "test")}
    for sample, group, video in zip(samples, groups, names, strict=True):
        parts[part_of_group[group]].add(sample, video)

    _warn_of_shared_videos(parts, by)

    # One large group in val or test can take most of the data with it.
    train_count = len(parts["train"].samples)
    expected_train_count = (1 - val - test) * len(samples)
    if 2 * train_count < expected_train_count:
        log.warning(
            "Only %d of %d samples fell to train. Try another --seed.", train_count, len(samples)
        )

    _write(parts, folder, by, data)
    return SplitReport(
        train=parts["train"].report(), val=parts["val"].report(), test=parts["test"].report()
    )


def video_names(samples: Sequence[Sample]) -> list[str]:
    """Return a name for each sample's video. A file that rows call by several names has the first.

    No name has an extension, and folders follow the id: "day/cam/a.mp4" gives "a/cam/day".
    """
    names = []
    first_name_of_file: dict[str, str] = {}
    for sample in samples:
        name = "/".join([video_id(sample.video), *folders_of(sample.video)])
        if sample.path:
            name = first_name_of_file.setdefault(os.path.realpath(sample.path), name)
        names.append(name)
    return names


def assign_splits(
    groups: Sequence[str], shares: Mapping[str, float], seed: int, noun: str = "videos"
) -> dict[str, str]:
    """Return "train", "val" or "test" for each group. `noun` says in messages what a group is.

    Each group is assigned at random by its own name, so that adding rows moves no other. The
    shares are therefore met only roughly.
    """
    val_share = shares.get("val", 0)
    test_share = shares.get("test", 0)

    # The groups lie on a line from 0 to 1, which is divided as | val | train | test |.
    positions = {group: _position(group, seed) for group in dict.fromkeys(groups)}

    # For each part that is wanted, the point on that line that is furthest from the others.
    centres = {"train": (1 + val_share - test_share) / 2}
    if val_share:
        centres["val"] = 0
    if test_share:
        centres["test"] = 1
    if len(positions) < len(centres):
        raise UserError(
            f"{len(centres)} parts need as many {noun}, and there are {len(positions)}."
        )

    part_of_group = {}
    for group, position in positions.items():
        if position < val_share:
            part_of_group[group] = "val"
        elif position >= 1 - test_share:
            part_of_group[group] = "test"
        else:
            part_of_group[group] = "train"

    # With few groups, chance can leave a part empty.
    for part, centre in centres.items():
        if part not in part_of_group.values():
            group = _nearest_spare_group(part_of_group, positions, centre)
            part_of_group[group] = part
            log.warning(
                "Of so few %s, none fell to %s, so it gets %r. More rows may move that.",
                noun,
                part,
                group.partition("/")[0],  # a video's id, without its folders
            )
    return part_of_group


def _position(group: str, seed: int) -> float:
    """Return a number in [0, 1) that looks random, and depends on the group and the seed alone."""
    digest = sha256(ascii((seed, group)).encode()).digest()
    return int.from_bytes(digest[:_HASH_BYTES]) / 256**_HASH_BYTES


def _nearest_spare_group(
    part_of_group: Mapping[str, str], positions: Mapping[str, float], centre: float
) -> str:
    """Return the group nearest to `centre`, of those that are not alone in their part."""
    part_sizes = Counter(part_of_group.values())
    spare_groups = [group for group, part in part_of_group.items() if part_sizes[part] > 1]
    return min(spare_groups, key=lambda group: abs(positions[group] - centre))


def _column_values(samples: Sequence[Sample], column: str, data: DataSource) -> list[str]:
    """Return each sample's value in the column, whatever its case and spacing. Each needs one."""
    values = []
    lacking = []
    for sample in samples:
        values.append(" ".join(sample.route.casefold().split()))
        if not sample.route:
            lacking.append(sample)

    if lacking:
        raise UserError(
            f"{len(lacking)} of {len(samples)} samples of {describe_data(data)} "
            f"have no {column!r}, such as {lacking[0].location}. "
            f"Its further columns: {list_names(lacking[0].extra_columns or ())}."
        )
    return values


def _assign_groups(
    samples: Sequence[Sample],
    groups: Sequence[str],
    shares: Mapping[str, float],
    seed: int,
    by: str | None,
) -> dict[str, str]:
    """Return each group's part. If any group has a label, those without one all go to train."""
    noun = f"values of {by!r}" if by else "videos"

    labelled = []
    for group, sample in zip(groups, samples, strict=True):
        if sample.labelled:
            labelled.append(group)
    if not labelled:
        return assign_splits(groups, shares, seed, noun)

    # What has no label cannot be scored, but a teacher can supervise it.
    part_of_group = dict.fromkeys(groups, "train")
    return part_of_group | assign_splits(labelled, shares, seed, f"labelled {noun}")


def _warn_of_shared_videos(parts: Mapping[str, _Part], by: str | None) -> None:
    seen_videos: set[str] = set()
    shared_videos: set[str] = set()
    for part in parts.values():
        shared_videos |= seen_videos & part.videos
        seen_videos |= part.videos

    if shared_videos:
        log.warning(
            "%d videos have rows with several values of %r, and so are in several parts.",
            len(shared_videos),
            by,
        )


def _write(parts: Mapping[str, _Part], folder: Path, by: str | None, data: DataSource) -> None:
    """Write the parts' files, unless that would replace the data or a file that is not ours."""
    # A column that names one of our own fields, such as "ID", is in the row already.
    route_column = by if by and not fields_of([by]) else "source"

    texts = {}
    for part in parts.values():
        rows = (LABELS.with_version(sample.to_row(route_column)) for sample in part.samples)
        texts[part.path] = json_lines(rows)

    journal = Journal(folder / "split")
    with journal.locked(texts, annotation_files(data)):
        journal.write(texts)
