"""A file becomes records with line numbers. Its content tells its kind, whatever it is called."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from video_opd.data.readers import json_records
from video_opd.data.readers.base import Record
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.file_text import (
    MAX_BYTES,
    NotUnicodeError,
    decode_text,
    read_bytes,
    split_lines,
)
from video_opd.data.readers.json_records import RecordTest
from video_opd.utils.errors import UserError, first_line

MAX_ROWS = 20_000_000  # of a Parquet file
_PARQUET_BATCH_SIZE = 4096  # rows

# The bytes that a file of each kind begins with. .xlsx and .ods are zip archives, and .xls is not.
_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Document:
    """A file's records, before their format is known."""

    kind: str  # json, jsonl, parquet, text or workbook; rows, for those in memory
    records: Iterator[Record]  # for text, its lines; for a workbook, one that holds its bytes


def read_lines(path: Path) -> list[str]:
    """Return the lines of a plain text file that hold anything, with single spaces."""
    text = decode_text(path, read_bytes(path))

    lines = []
    for line in split_lines(text):
        words = line.split()
        if words:
            lines.append(" ".join(words))
    return lines


def read_document(
    path: Path, overrides: ColumnOverrides, is_record: RecordTest = lambda _: False
) -> Document:
    """Return a file's records, which are parsed as they are asked for.

    `is_record` knows the JSON objects that are one record, though they look like {video: record}.
    """
    content = read_bytes(path)
    if content.startswith(_PARQUET_SIGNATURE):
        return Document("parquet", _parquet_records(path, content))
    if content.startswith(_WORKBOOK_SIGNATURES):
        return Document("workbook", iter([Record(1, content)]))

    try:
        text = decode_text(path, content, overrides.encoding)
    except NotUnicodeError as error:
        raise UserError(
            f"{error} Or give {overrides.flag_with({'encoding': 'NAME'})}, "
            "such as cp1252 for Western European or cp1251 for Cyrillic."
        ) from None
    del content  # up to 2 GiB, and the next step makes another copy of the text

    json_text = json_records.without_comments(text)
    if not json_records.starts_like_json(json_text):
        return Document("text", _line_records(text))
    if json_records.is_json_lines(json_text):
        return Document("jsonl", json_records.read_json_lines(json_text, is_record))
    return Document("json", json_records.read_json(path, json_text, is_record))


def _line_records(text: str) -> Iterator[Record]:
    for number, line in enumerate(split_lines(text), 1):
        yield Record(number, line)


def _parquet_records(path: Path, content: bytes) -> Iterator[Record]:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))

        # A small file can unpack to a huge table, so its stated size is checked first.
        unpacked_bytes = 0
        for index in range(file.num_row_groups):
            unpacked_bytes += file.metadata.row_group(index).total_byte_size
        if unpacked_bytes > MAX_BYTES or file.metadata.num_rows > MAX_ROWS:
            raise UserError(
                f"{path} unpacks to more than 2 GiB or {MAX_ROWS:,} rows, which is the limit. "
                "Split it."
            )

        # A row would keep only the last of two columns with one name.
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1:
                raise UserError(f"{path} has more than one column {name!r}. Rename one.")

        row_number = 0
        for batch in file.iter_batches(_PARQUET_BATCH_SIZE):
            for row in batch.to_pylist():
                row_number += 1
                yield Record(row_number, row)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
