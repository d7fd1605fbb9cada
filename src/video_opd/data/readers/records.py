"""From a file's bytes to records with line numbers, whatever the file is called."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.data.readers.columns import recognise
from video_opd.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
MAX_ROWS = 20_000_000

# Windows-1252 is Excel's plain "CSV" in western Europe and the Americas. Among more, a short file is guessed wrong.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DECODER = json.JSONDecoder(strict=False)  # people leave real line breaks and tabs in strings
_SPACE = re.compile(r"\s*")
_LINE = re.compile(r"[^\n]*\n?")
_REMARK = re.compile(r"^(?:#|//|```).*", re.MULTILINE)  # a comment, or the fence of a pasted block
_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:[{\["\]]|$))')
_SPARE_COMMA = re.compile(r",\s*(?=[}\]])")
_STRING_OR_SPARE_COMMA = re.compile(rf'("(?:[^"\\]++|\\.)*+"?)|{_SPARE_COMMA.pattern}')
_WRAPPERS = (
    "data",
    "samples",
    "annotations",
    "rows",
    "items",
    "records",
    "results",
    "predictions",
    "database",
)


class Record(NamedTuple):
    line: int  # in Parquet and in a sheet, the row
    value: Any
    key: str | None = None  # where the file is one object, such as {video: record}
    error: str | None = None  # why the value could not be read
    sheet: str = ""  # of a workbook that has several tables


class Document(NamedTuple):
    kind: str  # json, jsonl, parquet, text or workbook
    records: Iterator[Record]  # for text, its lines; for a workbook, its bytes


def read_lines(path: Path) -> list[str]:
    """Those that hold anything, of a plain text file."""
    return [" ".join(line.split()) for line in _lines(_text(path, _read(path))) if line.strip()]


def read_document(path: Path, is_record: Callable[[Any], object] = lambda _: False) -> Document:
    """`is_record` knows the objects that only look like {video: record}."""
    data = _read(path)
    if data.startswith(b"PAR1"):
        return Document("parquet", _parquet(path, data))
    if data.startswith(_WORKBOOKS):
        return Document("workbook", iter([Record(1, data)]))
    text = _text(path, data)
    del data
    if not _JSON_START.match(bare := _REMARK.sub("", text)):
        return Document(
            "text", (Record(number, line) for number, line in enumerate(_lines(text), 1))
        )
    kind = "jsonl" if _is_json_lines(bare) else "json"
    records = _json_lines(bare) if kind == "jsonl" else _Json(path, bare, is_record).records()
    return Document(kind, (each for record in records for each in _spread(record, is_record)))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if (size := path.stat().st_size) > MAX_BYTES:
                raise UserError(f"{path} has {size / 2**30:.1f} GiB; the limit is 2 GiB. Split it.")
            return file.read(size or MAX_BYTES // 8)  # a pipe has no size
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _text(path: Path, data: bytes) -> str:
    import chardet  # slow to import

    encoding = (
        chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
        or "utf-8"
    )
    if "\0" in (text := data.decode(encoding, errors="replace"))[:4096]:
        raise UserError(f"{path} is not text, or is a packed file. Give a table or JSON, unpacked.")
    if not encoding.lower().startswith(("utf", "ascii")):
        log.warning(
            "%s is not UTF-8, so it is read as %s. If letters look wrong, save it as UTF-8.",
            path,
            encoding,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str) -> Iterator[str]:
    """Not str.splitlines, which also breaks at characters that a query may hold."""
    return (match[0].lstrip("\ufeff") for match in _LINE.finditer(text) if match[0])


def _is_json_lines(text: str) -> bool:
    """Several lines, and no bracket around them: the first or the second is a whole object."""
    lines = (line for line in _lines(text) if line.strip())
    first, second = next(lines), next(lines, "")
    if not second or not first.lstrip().startswith("{"):
        return False
    return any(
        next(_json_lines(line)).error is None
        for line in (first, second)
        if line.lstrip().startswith("{")
    )


def _json_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            try:
                value = _DECODER.decode(_without_spare_commas(line))
            except (ValueError, RecursionError) as error:
                yield Record(number, None, error=f"not valid JSON ({_reason(error)})")
                continue
            yield Record(number, value)


def _without_spare_commas(line: str) -> str:
    """After the object, or after the last item of a bracket, as editing by hand leaves them."""
    line = line.rstrip().rstrip(",; \t")
    return _STRING_OR_SPARE_COMMA.sub(r"\1", line) if _SPARE_COMMA.search(line) else line


def _spread(record: Record, is_record: Callable[[Any], object]) -> Iterator[Record]:
    """A line or an entry may itself be {video: record}."""
    value = record.value
    if (
        record.key is None
        and isinstance(value, dict)
        and _is_keyed(value.values())
        and not is_record(value)
    ):
        yield from (Record(record.line, entry, key) for key, entry in value.items())
    else:
        yield record


def _reason(error: Exception) -> str:
    return (
        "nested too deeply"
        if isinstance(error, RecursionError)
        else getattr(error, "msg", first_line(error))
    )


class _Json:
    """Walks the outer list or object and lets the json module read each entry, because that module
    tells no line numbers and would hold the whole file as objects."""

    def __init__(self, path: Path, text: str, is_record: Callable[[Any], object]) -> None:
        self._path, self._text, self._is_record = path, text, is_record
        self._at = self._counted = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        try:
            while opening := self._peek():
                yield from self._entries() if opening == "[" else self._object()
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", self._line)
            raise UserError(
                f"{self._path}, line {line}: not valid JSON ({_reason(error)})."
            ) from None

    def _object(self) -> Iterator[Record]:
        """One row, a wrapper around the rows, or an entry for each video."""
        line, members = self._here(), list(self._entries())
        inner = [member.value for member in members if isinstance(member.value, _Inner)]
        names_a_video = any(
            "video" in recognise((str(m.key),)) for m in members if isinstance(m.value, str)
        )
        whole = {
            m.key: m.value.plain() if isinstance(m.value, _Inner) else m.value for m in members
        }
        if self._is_record(whole):
            yield Record(line, whole)
        elif inner and not names_a_video:
            yield from inner[0]
        elif {"video", "query"} <= recognise(
            tuple(str(m.key) for m in members[:50])
        ).keys() and all(
            isinstance(member.value, list | dict) for member in members
        ):  # column by column, as pandas writes it
            columns = [
                dict(enumerate(m.value)) if isinstance(m.value, list) else m.value for m in members
            ]
            for row in columns[0]:
                yield Record(
                    line,
                    {m.key: column.get(row) for m, column in zip(members, columns, strict=True)},
                )
        elif _is_keyed([member.value for member in members]):
            yield from members
        else:
            yield Record(
                line,
                {
                    m.key: [r.value for r in m.value] if m.value in inner else m.value
                    for m in members
                },
            )

    def _entries(self, outer: bool = True) -> Iterator[Record]:
        closing = {"[": "]", "{": "}"}[self._take("[{")]
        while self._peek() != closing:
            line, key = self._here(), None
            if closing == "}":
                key = self._value()
                self._take(":")
            if outer and str(key).lower() in _WRAPPERS and self._peek() in ("[", "{"):
                yield Record(line, _Inner(self._entries(outer=False)), str(key))
            else:
                yield Record(line, self._value(), None if key is None else str(key))
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _value(self) -> Any:
        self._peek()
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value

    def _peek(self) -> str:
        space = _SPACE.match(self._text, self._at)
        assert space
        self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _take(self, expected: str) -> str:
        found = self._peek()
        if not found or found not in expected:
            raise json.JSONDecodeError(
                f"Expecting {' or '.join(map(repr, expected))}", self._text, self._at
            )
        self._at += 1
        return found

    def _here(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line


class _Inner(list[Record]):
    """The records inside a wrapper such as {"data": [...]}."""

    def plain(self) -> Any:
        return (
            {r.key: r.value for r in self}
            if self and self[0].key is not None
            else [r.value for r in self]
        )


def _is_keyed(values: Collection[Any]) -> bool:
    """Whether an object's values are records, or lists of them, and not the fields of one record."""
    firsts = (value[0] if isinstance(value, list) and value else value for value in values)
    return 2 * sum(isinstance(first, dict) for first in firsts) > len(values)


def _parquet(path: Path, data: bytes) -> Iterator[Record]:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        unpacked = sum(
            file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)
        )
        if unpacked > MAX_BYTES or file.metadata.num_rows > MAX_ROWS:
            raise UserError(
                f"{path} unpacks to more than 2 GiB or {MAX_ROWS:,} rows, which is the limit. Split it."
            )
        rows = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
        yield from (Record(number, row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
