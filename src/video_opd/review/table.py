"""The saved file's rows in memory, with their items in the order in which they are shown."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from video_opd.data.samples import BY_MODEL
from video_opd.review.history import Proposal
from video_opd.review.items import Item, Kind
from video_opd.review.rows import Row, item_key

# A model's labels rank by their confidence, from 0 to 1. These come after them.
_RANK_WITHOUT_CONFIDENCE = 2.0
_RANK_OF_PERSONS_LABELS = 3.0
_RANK_OF_FAULTY_ROWS = 4.0
_RANK_OF_ADDED_SPANS = 5.0


@dataclass(frozen=True, slots=True)
class Entry:
    """An item, with the row that holds it."""

    item: Item
    proposal: Proposal
    row: Row

    @classmethod
    def of(cls, item_id: str, proposal: Proposal, row: Row) -> "Entry":
        """Return the entry for one of a row's proposals."""
        return cls(row.item(item_id, proposal), proposal, row)


class Table:
    """Rows in the file's order, and their entries by id, least confident first."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)
        self.row_of_video: dict[str, Row] = {}  # one for each video that was found, by real path
        self._real_paths: dict[Path, str] = {}
        self._ids_of_row: dict[Row, list[str]] = {}

        entries = []
        key_counts: Counter[str] = Counter()
        for row in rows:
            self._note_video(row)
            self._ids_of_row[row] = []
            for proposal in row.proposals():
                key = self.key_of(row, proposal)

                # Rows that say the same are told apart by their order, which no decision changes.
                key_counts[key] += 1
                item_id = key if key_counts[key] == 1 else f"{key}-{key_counts[key]}"
                self._ids_of_row[row].append(item_id)
                entries.append(Entry.of(item_id, proposal, row))

        entries.sort(key=lambda entry: _rank(entry.proposal))
        self.entries = {entry.item.id: entry for entry in entries}
        self.latest_version = max((entry.item.version for entry in entries), default=0)

    def key_of(self, row: Row, proposal: Proposal) -> str:
        """Return the id of the first item that asks what this one does."""
        path = row.sample.path
        video = self.real_path(path) if path else row.name
        return item_key(video, row.sample.query, proposal)

    def keys_of(self, row: Row) -> list[str]:
        """Return the key of each of a row's items."""
        return [self.key_of(row, proposal) for proposal in row.proposals()]

    def real_path(self, path: Path) -> str:
        """Return the one name of a video that links give several."""
        if path not in self._real_paths:
            self._real_paths[path] = os.path.realpath(path)
        return self._real_paths[path]

    def ids_of(self, row: Row) -> list[str]:
        """Return the ids of a row's items, in the order of its spans. A new row has none yet."""
        return self._ids_of_row.get(row, [])

    def replace(self, old_row: Row, row_of_id: dict[str, Row]) -> None:
        """Put rows of one item each in the place of a row, or at the end if that is a new one."""
        if old_row in self._ids_of_row:
            index = self.rows.index(old_row)
            self.rows[index : index + 1] = row_of_id.values()
        else:
            self.rows += row_of_id.values()

        for item_id in self._ids_of_row.pop(old_row, []):
            if item_id not in row_of_id:
                del self.entries[item_id]

        for item_id, row in row_of_id.items():
            (proposal,) = row.proposals()
            entry = Entry.of(item_id, proposal, row)
            self.entries[item_id] = entry
            self.latest_version = max(self.latest_version, entry.item.version)
            self._ids_of_row[row] = [item_id]
            self._note_video(row)

    def _note_video(self, row: Row) -> None:
        if row.sample.path:
            self.row_of_video.setdefault(self.real_path(row.sample.path), row)


def _rank(proposal: Proposal) -> float:
    """Return a key that sorts first what most needs a person."""
    if proposal.is_added:
        return _RANK_OF_ADDED_SPANS
    if proposal.kind == Kind.FAULTY:
        return _RANK_OF_FAULTY_ROWS
    if proposal.confidence is not None:
        return proposal.confidence
    if proposal.kind == Kind.UNLABELLED or proposal.labelled_by.startswith(BY_MODEL):
        return _RANK_WITHOUT_CONFIDENCE
    return _RANK_OF_PERSONS_LABELS
