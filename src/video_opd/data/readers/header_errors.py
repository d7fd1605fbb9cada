"""A file that lacks a column, or has one twice, is refused with the `--columns` that fixes it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from video_opd.data.readers.column_overrides import ColumnOverrides, flag_text
from video_opd.data.readers.column_sources import cells_by_position
from video_opd.data.readers.columns import FILE_COLUMN, field_of, fields_of, list_names
from video_opd.data.readers.suggestions import columns_by_content
from video_opd.utils.errors import UserError

# A cell looks like a column's name if it has a letter, and is shorter than a sentence.
_LETTER = re.compile(r"[^\W\d]")
_SENTENCE_LENGTH = 60  # characters

# The number after a name that comes again, as in "Start 2", or pandas' "start.1".
_REPEAT_NUMBER = re.compile(r"[ ._#(]*\d{1,2}\)?$")

_NEEDED_SHAPE = "It needs one row for each event, with a query in words, and its start and end."


def check_named_columns(path: Path, header: Sequence[str], overrides: ColumnOverrides) -> None:
    """Raise if `--columns` is meant for this file, but names a column that it does not have."""
    missing_names = overrides.missing_from(header)
    if not missing_names or not overrides.applies_to(header):
        return

    # A file that has only the video and the query may be the unlabelled one of several.
    if fields_of(missing_names) == {"start", "end"}:
        return

    standard_name = missing_names[0]
    column = overrides.sources[standard_name].missing_from(header)[0]
    raise UserError(
        f"{path} has no column {column!r}, which --columns gives for the {standard_name}; "
        f"its fields: {list_names(header)}."
    )


def check_repeated_columns(path: Path, header: Sequence[str], overrides: ColumnOverrides) -> None:
    """Raise if a column that is read comes twice, or has a twin such as "start 2"."""
    suggestion = {}
    repeated_names = []
    for name, column in overrides.renaming(header).items():
        field = field_of(name)
        if not (field and isinstance(column, str)):
            continue

        if header.count(column) > 1:
            repeated_names.append(column)
            suggestion[field] = f"#{header.index(column) + 1}"
        elif field in ("start", "end") and not overrides.source_of(field):
            twins = [other for other in header if _is_twin(other, column)]
            if twins:
                repeated_names.append(column)
                suggestion[field] = column

    if repeated_names:
        raise UserError(
            f"{path} has more than one column for {list_names(repeated_names)}. Give each "
            "occurrence of a query a row of its own, or choose the columns, as with "
            f"{overrides.flag_with(suggestion)}"
        )


def _is_twin(other: str, column: str) -> bool:
    stem = _REPEAT_NUMBER.sub("", other)
    return stem != other and stem.lower() == column.lower()


def raise_no_header(
    path: Path, top_rows: Iterable[Sequence[str]], overrides: ColumnOverrides
) -> NoReturn:
    """Refuse a table that has no header, with a message about the row likeliest meant as one."""
    filled_rows = [row for row in top_rows if any(row)]
    if not filled_rows:
        raise UserError(f"{path} is empty.")

    header = max(filled_rows, key=lambda row: _likeness_to_header(row, overrides))
    check_named_columns(path, header, overrides)

    # A header has names above its times, so a table that has times from its first row has none.
    width = max(map(len, filled_rows))
    has_known_names = len(fields_of(header)) >= 2
    for row in filled_rows:
        suggestion = columns_by_content([cells_by_position(row)])
        looks_like_data = "start" in suggestion and "query" in suggestion
        if looks_like_data and not has_known_names:
            raise UserError(
                f"{path} has no header row. Add one, or give its columns by position, as with "
                f"{overrides.flag_with({'video': FILE_COLUMN} | suggestion)}"
            )

        # The rows under a likely header are data, and their times say nothing against it.
        filled_count = sum(map(bool, row))
        if row is header and (len(row) == width or filled_count > 2):
            break
    raise missing_columns_error(path, header, overrides, overrides.fields_in(header))


def _likeness_to_header(row: Sequence[str], overrides: ColumnOverrides) -> int:
    """Return a point for each cell that looks like a name, and another for each known field."""
    num_names = 0
    for cell in row:
        if _LETTER.search(cell) and len(cell) < _SENTENCE_LENGTH:
            num_names += 1

    # A lone word such as "Video" is more likely a title.
    if num_names <= 1:
        return num_names
    return num_names + len(overrides.fields_in(row))


def missing_columns_error(
    path: Path, header: Sequence[str], overrides: ColumnOverrides, fields: set[str]
) -> UserError:
    """Return an error that lists the fields that are needed besides `fields`."""
    missing_fields = _missing_fields(fields)
    message = (
        f"{path} has no column for {', '.join(missing_fields)}; its fields: {list_names(header)}."
    )

    # The suggested flag keeps what the user got right, and has a placeholder for the rest.
    suggestion = dict(overrides.given)
    unmatched_names = []
    for standard_name in overrides.missing_from(header):
        unmatched_names.append(suggestion.pop(standard_name))
    if unmatched_names:
        message += f" It lacks {list_names(unmatched_names)} of --columns."

    if missing_fields == ["video"]:
        flag = flag_text(suggestion | {"video": FILE_COLUMN})
        return UserError(
            f"{message} Give video=NAME for a column, or video=FILE.mp4 for one video. For the "
            f"video that the file is named after, give {flag}"
        )

    if len(missing_fields) > 1:
        message += f" {_NEEDED_SHAPE}"
    if "video" in missing_fields:
        message += " If all rows are about one video, its file can stand in for a NAME."
    suggestion |= dict.fromkeys(missing_fields, "NAME")
    return UserError(f"{message} Say which is which with {flag_text(suggestion)}")


def _lacking(wanted: Sequence[str], fields: set[str]) -> list[str]:
    return [field for field in wanted if field not in fields]


def _missing_fields(fields: set[str]) -> list[str]:
    missing_fields = _lacking(("video", "query"), fields)

    # A file may be unlabelled. But if its video or its query has an unknown name, its times
    # probably have too.
    has_a_time = "start" in fields or "end" in fields
    if has_a_time or (missing_fields and "spans" not in fields):
        missing_fields += _lacking(("start", "end"), fields)
    if "end" in missing_fields and "event_length" in fields:
        missing_fields.remove("end")
    return missing_fields
