"""JSON and JSON Lines become records, in the shapes that programs write and people edit."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from video_opd.data.readers.base import Record, first_item
from video_opd.data.readers.cells import Unreadable
from video_opd.data.readers.columns import field_of, fields_of
from video_opd.data.readers.file_text import split_lines
from video_opd.utils.errors import UserError, first_line
from video_opd.utils.files import JsonObject

# A test of whether an object is one record, though it looks like {video: record}.
RecordTest = Callable[[JsonObject], bool]

_SPACE = re.compile(r"\s*")

# A line that is a comment, or the fence of a block that was pasted from Markdown.
_COMMENT_LINE = re.compile(r"^(?:#|//|```).*", re.MULTILINE)

# An object; or a list of objects, lists, strings or nothing. A title such as "[draft]" is neither.
_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:[{\["\]]|$))')

# A comma before a closing bracket. The second pattern also matches whole strings, as its group 1,
# so that a comma inside one is not taken for spare.
_SPARE_COMMA = re.compile(r",\s*(?=[}\]])")
_STRING_OR_SPARE_COMMA = re.compile(rf'("(?:[^"\\]++|\\.)*+"?)|{_SPARE_COMMA.pattern}')

# The keys under which files wrap their records, as in {"version": 1, "data": [...]}.
_WRAPPER_KEYS = (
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

# An object may have a key for each of a million videos, so only this many are tried as columns.
_MAX_COLUMNS = 50

# An object with one of these keys, or with a field's name, is one record and not {video: record}.
_PART_KEYS = {
    "events", "chunks", "labels", "captions", "actions", "queries", "sentences", "steps", "clips",
    "markers", "chapters", "utterances", "transcript", "transcription", "meta", "metadata", "info",
}  # fmt: skip


def _make_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Return a JSON object. By itself, the json module lets the last of a repeated key win."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        for key, value in pairs:
            if value != json_object[key]:
                json_object[key] = Unreadable(f"the key {key[:60]!r} comes twice in one object")
    return json_object


# It is not strict, because people leave real line breaks and tabs in strings.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_make_object)


def without_comments(text: str) -> str:
    """Return the text with its comment lines emptied, so that the others keep their numbers."""
    return _COMMENT_LINE.sub("", text)


def starts_like_json(text: str) -> bool:
    """Return whether the text begins as JSON or JSON Lines does."""
    return bool(_JSON_START.match(text))


def is_json_lines(text: str) -> bool:
    """Return whether a text that starts like JSON has several lines and no bracket around them."""
    filled_lines = (line for line in split_lines(text) if line.strip())
    first = next(filled_lines)
    second = next(filled_lines, "")
    if not second or not first.lstrip().startswith("{"):
        return False

    # Either line will do, so that a broken first line costs only itself.
    return _is_whole_object(first) or _is_whole_object(second)


def read_json_lines(text: str, is_record: RecordTest) -> Iterator[Record]:
    """Yield the records of JSON Lines. A broken line gives a record with an error."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield from _split_by_key(_parse_line(number, line), is_record)


def read_json(path: Path, text: str, is_record: RecordTest) -> Iterator[Record]:
    """Yield the records of a JSON list or object, or of several that follow one another."""
    walker = _JsonWalker(text)
    try:
        while walker.peek():
            for record in _records_of_next_value(walker, is_record):
                yield from _split_by_key(record, is_record)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", walker.line)
        raise UserError(f"{path}, line {line}: not valid JSON ({_reason(error)}).") from None


def _is_whole_object(line: str) -> bool:
    return line.lstrip().startswith("{") and _parse_line(1, line).error is None


def _parse_line(number: int, line: str) -> Record:
    try:
        return Record(number, _DECODER.decode(_without_spare_commas(line)))
    except (ValueError, RecursionError) as error:
        return Record(number, None, error=f"not valid JSON ({_reason(error)})", text=line.strip())


def _without_spare_commas(line: str) -> str:
    """Remove the commas that editing by hand leaves after an object or a bracket's last item."""
    line = line.rstrip().rstrip(",; \t")

    # Matching every string is slow, so it is done only in a line that may need it.
    if _SPARE_COMMA.search(line):
        return _STRING_OR_SPARE_COMMA.sub(r"\1", line)
    return line


def _reason(error: Exception) -> str:
    """Return why a text is not JSON, without the position that the json module adds."""
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return error.msg
    return first_line(error)


def _split_by_key(record: Record, is_record: RecordTest) -> Iterator[Record]:
    """Yield a record as it is, or if it is itself {video: record}, a record for each key."""
    value = record.value
    is_keyless_object = record.key is None and isinstance(value, dict)
    if is_keyless_object and _is_keyed(value) and not is_record(value):
        for key, entry in value.items():
            yield Record(record.line, entry, key, wrapper=record.wrapper)
    else:
        yield record


def _is_keyed(json_object: JsonObject) -> bool:
    """Return whether most of an object's values are records or lists of them, and not fields."""
    num_records = 0
    for value in json_object.values():
        if isinstance(first_item(value), dict):
            num_records += 1
    if 2 * num_records <= len(json_object):
        return False

    # Among many videos, one may well be called "clip".
    if len(json_object) > _MAX_COLUMNS:
        return True
    return not fields_of(json_object) and _PART_KEYS.isdisjoint(json_object)


class _WrappedRecords(list[Record]):
    """The records under a wrapper's key, which keep their own line numbers."""

    def values(self) -> list[Any]:
        """Return the records' values."""
        return [record.value for record in self]

    def as_json(self) -> JsonObject | list[Any]:
        """Return the list or the object that the file has."""
        is_list = not self or self[0].key is None
        if is_list:
            return self.values()
        return _as_json(self)


class _JsonWalker:
    """A cursor that walks the outer list or object, and lets the json module read each entry.

    By itself, that module tells no line numbers, and would hold the whole file as objects.
    """

    def __init__(self, text: str) -> None:
        self.line = 1  # the last that `current_line` has counted up to
        self._text = text
        self._position = 0
        self._counted_position = 0

    def peek(self) -> str:
        """Skip any spaces, and return the next character, or "" at the end."""
        space = _SPACE.match(self._text, self._position)
        assert space
        self._position = space.end()
        return self._text[self._position : self._position + 1]

    def current_line(self) -> int:
        """Return the number of the line that the cursor is on."""
        self.line += self._text.count("\n", self._counted_position, self._position)
        self._counted_position = self._position
        return self.line

    def entries(self, *, open_wrappers: bool) -> Iterator[Record]:
        """Yield a record for each item of the next list, or for each member of the next object.

        With `open_wrappers`, the value under a key such as "data" is a `_WrappedRecords`.
        """
        is_object = self._expect("[{") == "{"
        closing = "}" if is_object else "]"

        while self.peek() != closing:
            line = self.current_line()
            key = None
            if is_object:
                key = str(self._decode_value())
                self._expect(":")

            if open_wrappers and self._starts_wrapped_records(key):
                yield Record(line, _WrappedRecords(self.entries(open_wrappers=False)), key)
            else:
                yield Record(line, self._decode_value(), key)

            # The loop's own test lets a spare comma before the closing bracket pass.
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _starts_wrapped_records(self, key: str | None) -> bool:
        if key is None or key.lower() not in _WRAPPER_KEYS:
            return False
        return self.peek() in ("[", "{")

    def _decode_value(self) -> Any:
        self.peek()  # the decoder takes no spaces before a value
        value, self._position = _DECODER.raw_decode(self._text, self._position)
        return value

    def _expect(self, characters: str) -> str:
        """Move past the next character and return it, or raise if it is none of these."""
        character = self.peek()
        if not character or character not in characters:
            alternatives = " or ".join(map(repr, characters))
            raise json.JSONDecodeError(f"Expecting {alternatives}", self._text, self._position)

        self._position += 1
        return character


def _records_of_next_value(walker: _JsonWalker, is_record: RecordTest) -> Iterable[Record]:
    """Return the records of the list or the object that the cursor is at."""
    if walker.peek() == "[":
        return walker.entries(open_wrappers=False)

    line = walker.current_line()
    members = list(walker.entries(open_wrappers=True))
    return _records_of_object(line, members, is_record)


def _records_of_object(line: int, members: list[Record], is_record: RecordTest) -> Iterable[Record]:
    """Return the records of an outer object, which has one of five shapes."""
    names_a_video = _names_a_video(members)

    # A format in which the whole file is one record, such as Ego4D's.
    whole_object = _as_json(members)
    if is_record(whole_object):
        return [Record(line, whole_object)]

    # A wrapper: {"version": 1, "data": [...]}. If it names a video, its records need that too.
    for member in members:
        if isinstance(member.value, _WrappedRecords) and not names_a_video:
            for record in member.value:
                record.wrapper = str(member.key)
            return member.value

    # A table, column by column: {"video": [...], "query": [...]}.
    if _are_columns(members):
        return _rows_of_columns(line, members)

    # An entry for each video: {"a.mp4": {...}, "b.mp4": {...}}.
    if _is_keyed(whole_object):
        return members

    # One row: {"video": "a.mp4", "query": ...}, or {"video": "a.mp4", "data": [...]}.
    return [Record(line, _as_row(members))]


def _names_a_video(members: list[Record]) -> bool:
    for member in members:
        if isinstance(member.value, str) and field_of(str(member.key)) == "video":
            return True
    return False


def _as_json(members: list[Record]) -> JsonObject:
    """Return the members as the object that the file has."""
    pairs = []
    for member in members:
        value = member.value
        if isinstance(value, _WrappedRecords):
            value = value.as_json()
        pairs.append((str(member.key), value))
    return dict(pairs)


def _as_row(members: list[Record]) -> JsonObject:
    """Return the members as an object in which any wrapped records are a list of nested rows."""
    pairs = []
    for member in members:
        value = member.value
        if isinstance(value, _WrappedRecords):
            value = value.values()
        pairs.append((str(member.key), value))
    return _make_object(pairs)


def _are_columns(members: list[Record]) -> bool:
    names = [str(member.key) for member in members[:_MAX_COLUMNS]]
    if not {"video", "query"} <= fields_of(names):
        return False
    return all(isinstance(member.value, list | dict) for member in members)


def _rows_of_columns(line: int, members: list[Record]) -> Iterator[Record]:
    # A column is a list, or as pandas writes it, an object whose keys are the rows' indices.
    columns = []
    for member in members:
        cells_by_index = member.value
        if isinstance(cells_by_index, list):
            cells_by_index = dict(enumerate(cells_by_index))
        columns.append(cells_by_index)

    for index in columns[0]:
        row = {}
        for member, column in zip(members, columns, strict=True):
            row[member.key] = column.get(index)
        yield Record(line, row)
