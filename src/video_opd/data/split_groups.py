"""A group is what goes into one part as a whole. Here groups are formed, and given parts."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import PurePosixPath, PureWindowsPath

from video_opd.data.samples import Sample
from video_opd.data.video_lookup import folders_of, video_id
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_HASH_BYTES = 6  # few enough for a float to hold exactly

# pandas and spreadsheets write the 3 of a column with gaps as 3.0, or as 3,0.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")


def plain_name(video: str) -> str:
    """Return a video's name with no extension, and its folders last: "day/a.mp4" gives "a/day"."""
    return "/".join([video_id(video), *folders_of(video)])


def video_names(samples: Sequence[Sample]) -> list[str]:
    """Return each sample's `plain_name`. A file that rows call by several names has the first."""
    names = []
    first_name_of_file: dict[str, str] = {}
    for sample in samples:
        name = plain_name(sample.video)
        if sample.path:
            name = first_name_of_file.setdefault(os.path.realpath(sample.path), name)
        names.append(name)
    return names


def video_groups(samples: Sequence[Sample], contents: Sequence[str]) -> list[str]:
    """Return each sample's video as a group: its content where that is known, or else its name."""
    groups = []
    for sample, name, content in zip(samples, video_names(samples), contents, strict=True):
        if content:
            groups.append(content)
        elif _is_absolute(sample.video):
            # The folders of a full path change when the videos are moved.
            groups.append(name.partition("/")[0])
        else:
            groups.append(name)
    return groups


def value_groups(values: Sequence[str], videos: Sequence[str]) -> list[str]:
    """Return each sample's group, from its value in a column and from its `video_groups` entry.

    Two values are one group if they differ only in their spelling, or if they share a video.
    """
    names = [_group_name(value) for value in values]

    # This is a union-find: each name points to another of its group, and the leader to itself.
    parent_of = {name: name for name in names}

    def leader_of(name: str) -> str:
        while parent_of[name] != name:
            parent_of[name] = parent_of[parent_of[name]]  # which keeps the chains short
            name = parent_of[name]
        return name

    def join(name: str, other_name: str) -> None:
        # The shortest name leads, so that the order of the rows does not matter.
        leaders = [leader_of(name), leader_of(other_name)]
        leader, follower = sorted(leaders, key=lambda text: (len(text), text))
        parent_of[follower] = leader

    first_name_of_spelling: dict[str, str] = {}
    for name in parent_of:
        first_name = first_name_of_spelling.setdefault(_bare_spelling(name), name)
        join(name, first_name)

    first_name_of_video: dict[str, str] = {}
    for name, video in zip(names, videos, strict=True):
        first_name = first_name_of_video.setdefault(video, name)
        join(name, first_name)
    return [leader_of(name) for name in names]


def assign_splits(
    groups: Sequence[str],
    shares: Mapping[str, float],
    seed: int,
    noun: str = "videos",
    kept: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Return "train", "val" or "test" for each group. `noun` says in messages what a group is.

    Each group is assigned at random by itself, so that adding rows moves no other. The shares are
    therefore met only roughly. The groups in `kept` stay in their parts, even if that leaves
    another part empty.
    """
    kept = kept or {}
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
        if group in kept:
            part_of_group[group] = kept[group]
        elif position < val_share:
            part_of_group[group] = "val"
        elif position >= 1 - test_share:
            part_of_group[group] = "test"
        else:
            part_of_group[group] = "train"

    _fill_empty_parts(part_of_group, positions, centres, kept, noun)
    return part_of_group


def _fill_empty_parts(
    part_of_group: dict[str, str],
    positions: Mapping[str, float],
    centres: Mapping[str, float],
    kept: Mapping[str, str],
    noun: str,
) -> None:
    """Move the nearest spare group into each part that chance has left empty."""
    for part, centre in centres.items():
        if part in part_of_group.values():
            continue
        spare_groups = _spare_groups(part_of_group, kept)
        if spare_groups:
            nearest = min(spare_groups, key=lambda group: abs(positions[group] - centre))
            part_of_group[nearest] = part
            log.info("One of the %s is moved to %s, which would have been empty.", noun, part)


def _is_absolute(video: str) -> bool:
    # The name may have been written on another system.
    return PurePosixPath(video).is_absolute() or PureWindowsPath(video).is_absolute()


def _group_name(value: str) -> str:
    """Return a value in lower case and with single spaces, and "3.0" as "3"."""
    name = " ".join(value.casefold().split())
    whole_number = _WHOLE_NUMBER.fullmatch(name)
    return whole_number[1] if whole_number else name


def _bare_spelling(name: str) -> str:
    """Return what is the same in "p 1" and "p1", in "007" and "7", and in two encodings of "é"."""
    text = unicodedata.normalize("NFKC", name).replace(" ", "")
    if re.fullmatch(r"\d+\.\d*", text):
        text = text.rstrip("0").rstrip(".")
    return text.lstrip("0") if text.isdigit() else text


def _position(group: str, seed: int) -> float:
    """Return a number in [0, 1) that looks random, and depends on the group and the seed alone."""
    digest = sha256(ascii((seed, group)).encode()).digest()
    return int.from_bytes(digest[:_HASH_BYTES]) / 256**_HASH_BYTES


def _spare_groups(part_of_group: Mapping[str, str], kept: Mapping[str, str]) -> list[str]:
    """Return the groups that are free to move, and are not alone in their part."""
    part_sizes = Counter(part_of_group.values())

    spare_groups = []
    for group, part in part_of_group.items():
        if part_sizes[part] > 1 and group not in kept:
            spare_groups.append(group)
    return spare_groups
