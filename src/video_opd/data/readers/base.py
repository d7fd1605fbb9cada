"""These are the types that the stages of reading pass to one another.

A record is an entry of a file as the file has it: a line, a table's row or a JSON value. A row is
one query about one video, under column names that we know. One record may hold several rows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from video_opd.data.readers.cells import IncompleteRecordError, RecordError
from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.samples import Sample
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

AnnotationRow = dict[str, Any]  # the cells, not yet parsed, by their columns' names
Item = TypeVar("Item")


# One of each of the next two is made for every row. They are not frozen, because a frozen
# dataclass takes several times as long to make.
@dataclass(slots=True)
class Record:
    """An entry of a file, with where it stands."""

    line: int  # in Parquet and in a sheet, the row
    value: Any
    key: str | None = None  # where the file is one object, such as {video: record}
    error: str | None = None  # why the value could not be read
    sheet: str = ""  # in a workbook that has several tables
    wrapper: str = ""  # where the file is like {"data": [records]}
    text: str = ""  # what the file has there, if `value` could not take all of it


@dataclass(slots=True)
class RecordContext:
    """What a format may need to know besides a record's value."""

    key: str | None  # where the file is one object, such as {video: record}
    path: Path
    overrides: ColumnOverrides


@dataclass(frozen=True)
class AnnotationFormat:
    """The format of a published set or of a labelling tool."""

    name: str
    # Whether a record's value is in this format.
    fits: Callable[[JsonObject], bool]
    # The rows of a record's value, or finished samples where a row cannot say it all.
    read: Callable[[Any, RecordContext], Iterable[AnnotationRow | Sample]]


def first_item(value: Any) -> Any:
    """Return the first item of a list that has one, and any other value as it is."""
    if isinstance(value, list) and value:
        return value[0]
    return value


def has_keys(*key_paths: str) -> Callable[[Any], bool]:
    """Return a test of whether a value is an object with all of these keys.

    In "a/b", b is a key of the value under a. A list is judged by its first item.
    """

    def has_all_keys(value: Any) -> bool:
        return all(_has_key_path(value, key_path) for key_path in key_paths)

    return has_all_keys


def _has_key_path(value: Any, key_path: str) -> bool:
    for key in key_path.split("/"):
        value = first_item(value)
        if not isinstance(value, dict) or key not in value:
            return False
        value = value[key]
    return True


def first_filled(mapping: JsonObject, keys: Iterable[str]) -> Any:
    """Return the value of the first key under which there is something, or else None."""
    for key in keys:
        if mapping.get(key):
            return mapping[key]
    return None


def parse_records(
    records: Iterable[Record], read: Callable[[Any, str | None], Iterable[Item]]
) -> Iterator[tuple[Record, Item | str]]:
    """Yield each record with every item that `read` makes of its value and its key.

    A record that cannot be read is yielded once, with the reason as text.
    """
    for record in records:
        if record.error:
            yield record, record.error
            continue

        try:
            # All are made before any is yielded, so that a faulty record gives none.
            items = list(read(record.value, record.key))
        except IncompleteRecordError:
            raise
        except (RecordError, UserError) as error:
            yield record, str(error)
        except KeyError as error:
            yield record, f"it has no {error}"
        except (TypeError, AttributeError, ValueError):
            # Formats take their records' shape for granted, and this is how another shape fails.
            yield record, "it is not shaped like the file's other records"
        else:
            for item in items:
                yield record, item
