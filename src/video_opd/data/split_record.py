"""A split's folder remembers the part of every video, so that splitting again moves none."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from video_opd.data.copies import contents_of
from video_opd.data.samples import Sample
from video_opd.data.split_groups import plain_name
from video_opd.storage.journal import Journal
from video_opd.storage.schemas import JOURNAL
from video_opd.utils.files import read_log

PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class SplitSettings:
    """What decides the part of a video that has none yet."""

    val: float
    test: float
    by: str | None
    seed: int

    def as_flags(self) -> str:
        """Return the settings as they are typed on the command line."""
        flags = f"--val {self.val} --test {self.test} --seed {self.seed}"
        if self.by:
            return f"{flags} --by {self.by!r}"
        return f"{flags} and no --by"


class Placement(NamedTuple):
    """The part that one video was put into."""

    name: str  # its `plain_name`
    content: str  # its fingerprint, or "" if that is not known
    part: str


@dataclass(frozen=True)
class SplitRecord:
    """What a folder's split has decided so far."""

    folder: Path
    placements: list[Placement]
    settings: SplitSettings | None  # None if the folder has only the three files to go by

    def write(self) -> None:
        """Store the record in its folder's journal."""
        assert self.settings
        stored = {"settings": asdict(self.settings), "placements": self.placements}
        JOURNAL.write(_record_file(self.folder), stored)


def part_files(folder: Path) -> dict[str, Path]:
    """Return the file of each part."""
    return {part: folder / f"{part}.jsonl" for part in PARTS}


def journal_of(folder: Path) -> Journal:
    """Return the journal that a split's files are written through."""
    return Journal(folder / "split")


def read_record(folder: Path) -> SplitRecord | None:
    """Return the record of the split in a folder, or None if it holds no split."""
    existing_files = [file for file in part_files(folder).values() if file.is_file()]
    # Deleting the three files is a way to start over.
    if not existing_files:
        return None

    if _record_file(folder).is_file():
        stored = JOURNAL.read(_record_file(folder))
        placements = [Placement(*entry) for entry in stored["placements"]]
        return SplitRecord(folder, placements, SplitSettings(**stored["settings"]))

    # The journal is hidden, and so is easily left behind when the files are copied.
    if len(existing_files) < len(PARTS):
        return None
    placements = _placements_in_files(folder)
    return SplitRecord(folder, placements, None) if placements else None


def earlier_parts(
    placements: Sequence[Placement], names: Sequence[str], contents: Sequence[str]
) -> list[set[str]]:
    """Return the parts that each sample's video has been in. Its content counts before its name."""
    current_contents = set(contents) - {""}

    parts_of_content = defaultdict(set)
    parts_of_name = defaultdict(set)
    for placement in placements:
        # A name whose content has gone passes its part on, as to a video that was encoded anew.
        if placement.content in current_contents:
            parts_of_content[placement.content].add(placement.part)
        else:
            parts_of_name[placement.name].add(placement.part)

    parts = []
    for name, content in zip(names, contents, strict=True):
        parts.append(parts_of_content[content] or parts_of_name[name])
    return parts


def updated_placements(
    earlier: Sequence[Placement], current: Sequence[Placement]
) -> list[Placement]:
    """Return the current placements, with those of the videos that are away and may come back."""
    current_contents = set()
    current_names = set()
    for placement in current:
        current_contents.add(placement.content)
        current_names.add(placement.name)

    placements = list(current)
    for placement in earlier:
        if placement.content:
            is_away = placement.content not in current_contents
        else:
            is_away = placement.name not in current_names
        if is_away:
            placements.append(placement)
    return list(dict.fromkeys(placements))


def _record_file(folder: Path) -> Path:
    return journal_of(folder).folder / "parts.json"


def _placements_in_files(folder: Path) -> list[Placement]:
    """Return the placements that the rows of a folder's three files show."""
    placements = []
    for part, file in part_files(folder).items():
        # A row with no version is the user's own, and no part of a split.
        rows = [row for row in read_log(file) if "format_version" in row]

        # A video that still lies at its full path is known by its content too.
        stand_ins = []
        for row in rows:
            path_text = str(row.get("video_path") or "")
            path = Path(path_text) if path_text else None
            stand_ins.append(Sample(path_text, "", path=path))

        for row, content in zip(rows, contents_of(stand_ins), strict=True):
            name = plain_name(str(row.get("video", "")))
            placements.append(Placement(name, content, part))
    return placements
