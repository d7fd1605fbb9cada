"""`split`: data to train, validate and test on, with no video in two of them."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from video_opd.data.filters import drop_invalid
from video_opd.data.readers import (
    ColumnNames,
    DataSource,
    ReaderOptions,
    annotation_files,
    describe_data,
    load_queries,
)
from video_opd.data.readers.columns import fields_of, listed
from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of, video_id
from video_opd.data.writers.text import json_lines
from video_opd.storage.journal import Journal
from video_opd.storage.overwrite import PathLike
from video_opd.storage.schemas import LABELS
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def split(
    data: DataSource,
    out: PathLike,
    val: float = 0.1,
    test: float = 0.1,
    by: str | None = None,
    seed: int = 0,
    videos: PathLike | None = None,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """Writes train.jsonl, val.jsonl and test.jsonl. Rows of one video, or of one value of `by`, stay together."""
    if not (val >= 0 and test >= 0 and 0 < val + test < 1):
        raise UserError(
            "--val and --test are shares such as 0.1, which together lie between 0 and 1."
        )
    samples = drop_invalid(
        load_queries(data, videos, ReaderOptions(columns, by or "source", others=True)), data
    )
    if by and (lacking := [sample for sample in samples if not sample.route]):
        others = f" Its further columns: {listed(lacking[0].extra_columns or ())}."
        which = f"{len(lacking)} of {len(samples)} samples of {describe_data(data)}"
        raise UserError(f"{which} have no {by!r}, such as {lacking[0].location}.{others}")
    names = video_names(samples)
    groups = [" ".join(sample.route.casefold().split()) for sample in samples] if by else names
    scorable = [group for group, sample in zip(groups, samples, strict=True) if sample.labelled]
    what = "labelled " * bool(scorable) + (f"values of {by!r}" if by else "videos")
    # What has no label cannot be scored, and a teacher can teach it.
    part_of = dict.fromkeys(groups, "train") | assign_splits(
        scorable or groups, {"val": val, "test": test}, seed, what
    )
    parts: dict[str, list[Sample]] = {"train": [], "val": [], "test": []}
    seen: dict[str, set[str]] = {}
    for sample, group, name in zip(samples, groups, names, strict=True):
        parts[part_of[group]].append(sample)
        seen.setdefault(name, set()).add(part_of[group])
    if shared := sum(len(its) > 1 for its in seen.values()):
        log.warning(
            "%d videos have rows with several values of %r, and so are in several parts.",
            shared,
            by,
        )
    if 2 * len(parts["train"]) < (1 - val - test) * len(samples):
        log.warning(
            "Only %d of %d samples fell to train. Try another --seed.",
            len(parts["train"]),
            len(samples),
        )
    folder, column = Path(out).expanduser(), by if by and not fields_of([by]) else "source"
    files = {
        folder / f"{part}.jsonl": json_lines(LABELS.with_version(s.to_row(column)) for s in its)
        for part, its in parts.items()
    }
    with (journal := Journal(folder / "split")).locked(files, annotation_files(data)):
        journal.write(files)
    counts = {
        part: {
            "videos": sum(part in its for its in seen.values()),
            "samples": len(parts[part]),
            "labelled": sum(s.labelled for s in parts[part]),
        }
        for part in parts
    }
    return {part: {"out": str(folder / f"{part}.jsonl"), **its} for part, its in counts.items()}


def video_names(samples: Sequence[Sample]) -> list[str]:
    """For each sample. A file that rows call by several names has the first, and no name has an extension."""
    files, first = {s.path: os.path.realpath(s.path) for s in samples if s.path}, dict[str, str]()
    names = {
        sample.video: "/".join([video_id(sample.video), *folders_of(sample.video)])
        for sample in samples
    }
    return [
        first.setdefault(files[s.path], names[s.video]) if s.path else names[s.video]
        for s in samples
    ]


def assign_splits(
    groups: Sequence[str], shares: Mapping[str, float], seed: int, what: str = "videos"
) -> dict[str, str]:
    """Each group draws its own lot, so no other row can move it. The shares are therefore met only about."""
    lots = {
        group: int.from_bytes(sha256(ascii((seed, group)).encode()).digest()[:6]) / 2**48
        for group in {*groups}
    }
    val, test = shares.get("val", 0), shares.get("test", 0)
    if len(lots) < (needed := 1 + bool(val) + bool(test)):
        raise UserError(f"{needed} parts need as many {what}, and there are {len(lots)}.")
    parts = {
        group: "val" if lot < val else "test" if lot >= 1 - test else "train"
        for group, lot in lots.items()
    }
    for part, middle in {"train": (1 + val - test) / 2, "val": 0, "test": 1}.items():
        if shares.get(part, part == "train") and part not in (drawn := Counter(parts.values())):
            spare = (group for group, its in parts.items() if drawn[its] > 1)
            parts[nearest := min(spare, key=lambda group: abs(lots[group] - middle))] = part
            log.warning(
                "Of so few %s, none fell to %s, so it gets %r. More rows may move that.",
                what,
                part,
                nearest.partition("/")[0],
            )
    return parts
