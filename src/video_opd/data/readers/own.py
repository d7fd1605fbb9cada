"""A user's own rows, under any names and in any nesting."""

import datetime
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from video_opd.data.readers import cells
from video_opd.data.readers.columns import LABEL, Columns, fields_of, listed, recognise
from video_opd.data.readers.records import Record
from video_opd.data.readers.rows import Place, Row, sample_from
from video_opd.data.readers.tables import lacks_columns, refuse_misnamed
from video_opd.data.samples import Sample, normalize_column_name
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_OUTER_ID = "\0"  # where a row carries the id of the record around it
_NOT_CARRIED = {"", _OUTER_ID, "format_version", "model_confidence"}


@dataclass
class OwnRows:
    columns: Columns
    mark: str | None = None  # the decimal marks that the file's times use
    length: str | None = None  # the column that holds how long an event lasts

    @classmethod
    def of(
        cls, path: Path, first: list[Record], columns: Columns, mark: str | None, labels: bool
    ) -> Self:
        """As the first records show them. Refuses a file that lacks a column."""
        own = cls(columns)
        raw = [
            row for record in first for row in own._unnested(record.value) if isinstance(row, dict)
        ]
        if not raw and (broken := next((record for record in first if record.error), None)):
            raise UserError(f"{path}, line {broken.line}: {broken.error}.")
        header = tuple(dict.fromkeys(name for row in raw for name in row))
        refuse_misnamed(path, header, columns)
        rows = [
            own._named(row, r.key)
            for r in first
            for row in own._unnested(r.value)
            if isinstance(row, dict)
        ]
        found = {
            field: column.name for row in rows for field, column in recognise(tuple(row)).items()
        }
        if (
            "start" in found
            and not {"end", "event_length"} & found.keys()
            and "video" not in normalize_column_name(found.get("duration", "video"))
        ):
            own.length = found["event_length"] = found["duration"]
        is_paired = ("start" in found) == ("end" in found) or "event_length" in found
        if first and not ({"video", "query"} <= found.keys() and is_paired):
            raise lacks_columns(str(path), header, columns)
        if (
            labels
            and columns.names
            and len(columns.lacks(header)) == len(columns.names)
            and not {*header} >= {"video", "query"}
        ):
            log.warning("--columns does nothing for %s; its fields: %s.", path, listed(header))
        if (
            labels
            and not {"start", "spans"} & found.keys()
            and any(n and not fields_of([n]) for n in columns.renamed(header))
            and "format_version" not in header
        ):
            remedy = "If two are, give --columns start=NAME,end=NAME"
            log.warning(
                "%s is read as unlabelled, since none of its fields is start or end: %s. %s",
                path,
                listed(header),
                remedy,
            )
        own.mark = _decimal_mark(rows) or mark
        return own

    def rows(self, value: Any, key: str | None) -> list[Row]:
        rows = self._unnested(value)
        if not all(isinstance(row, dict) for row in rows):
            raise cells.Unreadable("expected an object with video and query")
        return [self._named(row, key) for row in rows]

    def samples(self, value: Any, at: Place, others: bool = False) -> Iterator[Sample]:
        for row in self.rows(value, at.key):
            sample = sample_from(row, self.mark, zeros_are_none=True)
            sample.extra_columns = _others(row) if others else None
            yield sample

    def _unnested(self, value: Any) -> list[Any]:
        """A record is a row; or, under a video's name or beside it, a list of rows."""
        if isinstance(value, dict):
            lists = (
                n
                for n, rows in value.items()
                if isinstance(rows, list) and rows and isinstance(rows[0], dict)
            )
            if inner := next(
                (name for name in lists if "query" in self._fields(value[name][0])), None
            ):
                outer = {name: item for name, item in value.items() if name != inner}
                return [
                    self._under(outer, row) if isinstance(row, dict) else row
                    for row in value[inner]
                ]
        return value if isinstance(value, list) else [value]

    def _under(self, outer: Row, row: Row) -> Row:
        """A row takes its video and the like from the record around it, and never its query or its label."""
        own = {"query", "id", *LABEL, *self._fields(row)}
        taken = {
            name: value for name, value in outer.items() if own.isdisjoint(self._fields([name]))
        }
        if "video" not in self._fields(row) and (
            name := _instead_of_video(self.columns.applied(outer))
        ):
            taken[_OUTER_ID] = self.columns.applied(outer)[name]
        return taken | row

    def _fields(self, names: Any) -> set[str]:
        return fields_of(self.columns.renamed(tuple(names)))

    def _named(self, row: Row, key: str | None) -> Row:
        """With our names for its columns, and a video: if it names none, the key that it stands under, or an id."""
        row = self.columns.applied(row)
        if self.length in row:
            row = {
                f"event {name}" if name == self.length else name: value
                for name, value in row.items()
            }
        if _has_video(row):
            return row
        name = _OUTER_ID if _OUTER_ID in row else _instead_of_video(row)
        return (
            row | {"video": key} if key is not None else row | {"video": row[name]} if name else row
        )


def _has_video(row: Row) -> bool:
    """An id beats a URL, since nothing is fetched."""
    column = recognise(tuple(row)).get("video")
    return bool(
        column
        and not (
            normalize_column_name(column.name) == "videourl" and "://" in str(row[column.name])
        )
    )


def _instead_of_video(row: Row) -> str | None:
    column = None if _has_video(row) else recognise(tuple(row)).get("id")
    return column.name if column else None


def _others(row: Row) -> dict[str, object]:
    """The plain values that a sample does not hold."""
    used = {column.name for column in recognise(tuple(row)).values()} | _NOT_CARRIED
    rest = {
        name: value
        for name, value in row.items()
        if name not in used and not fields_of([name]) & LABEL
    }
    plain = {
        name: str(v) if isinstance(v, datetime.date | datetime.time) else v
        for name, v in rest.items()
    }
    return {
        n: v
        for n, v in plain.items()
        if isinstance(v, str | int) or (isinstance(v, float) and math.isfinite(v))
    }


def _decimal_mark(rows: list[Row]) -> str:
    """The marks that the file's times surely use, which settles what "1,250" means."""
    times = (
        (row, recognise(tuple(row)).get(field))
        for row in rows
        for field in ("start", "end", "duration")
    )
    return "".join({cells.decimal_mark(row[column.name]) or "" for row, column in times if column})
