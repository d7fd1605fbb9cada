"""The user's own labels are copied into the saved file, and their later changes follow.

That is a three-way merge. A record of the last copy tells a row that has changed in the original
from one that was decided, edited or deleted in the saved file.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from video_opd.data.readers import ColumnNames, ReaderOptions, load_queries
from video_opd.data.writers.faulty_rows import faulty_row
from video_opd.review.rewriting import one_row_for_each_span
from video_opd.review.rows import Row, line_of, read_rows
from video_opd.review.saved_file import SavedFile
from video_opd.review.table import Table
from video_opd.storage.schemas import REVIEW

# For each line that was copied, by its hash, the keys of its items.
CopyRecord = dict[str, list[str]]

_RECORD_NAME = "original.json"


def read_original(labels: Path, videos: Path | None, columns: ColumnNames) -> list[str]:
    """Return the labels as lines of the saved file, each with the full path of its video."""
    reading = ReaderOptions(columns, keep_extra_columns=True)

    lines = []
    for sample in load_queries(labels, videos, reading):
        if sample.problem:
            lines.append(line_of(faulty_row(sample)))
        else:
            lines.append(line_of(replace(sample, in_label_file=True).to_row()))
    return lines


def record_copy(file: SavedFile, copy: Table) -> None:
    """Note beside the saved file that it has been given these rows of the original."""
    record = {_hash_of(row.line): copy.keys_of(row) for row in copy.rows}
    REVIEW.write(file.folder / _RECORD_NAME, {"rows": record})


def follow_original(file: SavedFile, saved: Table, original: Sequence[str], folder: Path) -> Table:
    """Bring the saved file up to date with the original, and return what it then holds.

    The caller holds the lock. Lost videos are looked for under `folder`.
    """
    record_path = file.folder / _RECORD_NAME
    record: CopyRecord = REVIEW.read(record_path)["rows"] if record_path.exists() else {}
    hashes = {_hash_of(line) for line in original}
    if hashes == record.keys():
        return saved

    # A row goes with its original only if nobody has touched it.
    gone_hashes = record.keys() - hashes
    kept_rows = [row for row in saved.rows if _hash_of(row.line) not in gone_hashes]

    # What is there already does not come again, and nor does what a person has deleted.
    settled_keys = _keys_in(saved, kept_rows)
    present_keys = _keys_in(saved, saved.rows)
    for keys in record.values():
        settled_keys.update(key for key in keys if key not in present_keys)

    copy = Table(read_rows(original, folder))
    new_rows = []
    for row in copy.rows:
        if _hash_of(row.line) not in record:
            new_rows += _unsettled_part(row, copy, settled_keys)

    # The record comes second. If a kill comes between, the new rows count as there already.
    merged = Table([*kept_rows, *new_rows])
    file.write(row.line for row in merged.rows)
    record_copy(file, copy)
    return merged


def follow_moved_videos(file: SavedFile, saved: Table) -> Table:
    """Write the new place of each video that was found elsewhere, so that training finds it too."""
    rows = []
    for row in saved.rows:
        path = row.sample.path
        if path and path != Path(row.sample.video):
            rows.append(Row.from_cells(row.cells() | {"video_path": str(path)}, path))
        else:
            rows.append(row)
    if rows == saved.rows:
        return saved

    file.write(row.line for row in rows)
    return Table(rows)


def _keys_in(table: Table, rows: Sequence[Row]) -> set[str]:
    keys = set()
    for row in rows:
        keys.update(table.keys_of(row))
    return keys


def _unsettled_part(row: Row, table: Table, settled_keys: set[str]) -> list[Row]:
    """Return the row, or else a row for each of its spans that is not settled."""
    if settled_keys.isdisjoint(table.keys_of(row)):
        return [row]

    parts = one_row_for_each_span(row)
    return [part for part in parts if settled_keys.isdisjoint(table.keys_of(part))]


def _hash_of(line: str) -> str:
    return sha256(line.encode()).hexdigest()[:16]
