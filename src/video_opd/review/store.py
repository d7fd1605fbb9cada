"""The store keeps a table in step with the saved file, which others may change at any time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from video_opd.review.original import follow_moved_videos, follow_original, record_copy
from video_opd.review.rows import Row, read_rows
from video_opd.review.saved_file import SavedFile, Signature
from video_opd.review.table import Table


class Store:
    """The saved file's rows. Until that file exists, they are the original's."""

    def __init__(
        self, file: SavedFile, original: list[str] | None, videos: Path | None, beside: Path
    ) -> None:
        """Take the original's lines, if any. Lost videos are sought under `videos` or `beside`."""
        self._file = file
        self._original = original
        self._follows_videos = videos is not None
        self._videos_folder = (videos or beside).absolute()

        self._thread_lock = threading.Lock()
        self._table: Table | None = None
        self._signature: Signature | None = None
        self._has_caught_up = False  # with the original and the videos, which is needed once

    @contextmanager
    def reading(self) -> Iterator[Table]:
        """Yield the present table. The file is always whole, so no other process has to wait."""
        with self._thread_lock:
            table = self._refreshed()
            if self._signature and not self._has_caught_up:
                with self._file.locked():
                    table = self._caught_up()
            yield table

    @contextmanager
    def writing(self) -> Iterator[Table]:
        """Yield the present table, which no other thread or process can change meanwhile."""
        with self._thread_lock, self._file.locked():
            yield self._caught_up()

    def save(self, old_row: Row, row_of_id: dict[str, Row]) -> None:
        """Replace a row in the table and on the disk. This belongs inside `writing`."""
        table = self._table
        assert table is not None

        # A record that an earlier file has left would pass its rows off as deleted.
        if self._signature is None:
            record_copy(self._file, table)

        # If the write fails, the next call reads what the disk really holds.
        self._table = None
        table.replace(old_row, row_of_id)
        self._signature = self._file.write(row.line for row in table.rows)
        self._table = table
        self._has_caught_up = True

    def _refreshed(self) -> Table:
        # The signature is taken first, so that a change during the read shows next time.
        signature = Signature.of(self._file.path)
        if self._table is not None and signature == self._signature:
            return self._table

        if signature is None:
            lines = self._original or []
            self._has_caught_up = False
        else:
            lines = self._file.read()

        self._table = Table(read_rows(lines, self._videos_folder))
        self._signature = signature
        return self._table

    def _caught_up(self) -> Table:
        """Return the table, with what has changed since the last session. This needs the lock."""
        saved = self._refreshed()
        if self._has_caught_up or self._signature is None:
            return saved

        table = saved
        if self._original is not None:
            table = follow_original(self._file, table, self._original, self._videos_folder)
        if self._follows_videos:
            table = follow_moved_videos(self._file, table)

        if table is not saved:
            self._table = table
            self._signature = Signature.of(self._file.path)
        self._has_caught_up = True
        return table
