"""A format that comes as a table is known by its header, whatever a spreadsheet did to its case."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from video_opd.data.readers.base import AnnotationFormat, AnnotationRow, RecordContext
from video_opd.data.samples import normalize_column_name
from video_opd.utils.files import JsonObject


def table_format(
    name: str,
    required_columns: Sequence[str],
    read: Callable[[JsonObject, RecordContext], Iterable[AnnotationRow]],
) -> AnnotationFormat:
    """Return the format of the tables that have these columns.

    `read` gets each record under names without case and punctuation: "Start (s)" is "starts".
    """
    required_spellings = set(map(normalize_column_name, required_columns))

    def fits(record: JsonObject) -> bool:
        return required_spellings <= _spellings(tuple(record))

    def read_normalized(record: JsonObject, context: RecordContext) -> Iterable[AnnotationRow]:
        normalized = {}
        for column, cell in record.items():
            normalized[normalize_column_name(column)] = cell

        # The user may choose the query's columns, and still have the format read the times.
        query_source = context.overrides.source_of("query")
        for row in read(normalized, context):
            if query_source and not query_source.missing_from(record):
                row["query"] = query_source.value_in(record)
            yield row

    return AnnotationFormat(name, fits, read_normalized)


# Each format asks about each of a file's first records, and all have the same header.
@lru_cache(maxsize=16)
def _spellings(header: tuple[str, ...]) -> set[str]:
    return set(map(normalize_column_name, header))
