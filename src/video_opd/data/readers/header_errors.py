"""A file that lacks a column is refused with the `--columns` flag that would fix it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from video_opd.data.readers.column_overrides import ColumnOverrides
from video_opd.data.readers.columns import fields_of, list_names
from video_opd.utils.errors import UserError

# A cell looks like a column's name if it has a letter, and is shorter than a sentence.
_LETTER = re.compile(r"[^\W\d]")
_SENTENCE_LENGTH = 60  # characters

# Any character that a shell may treat specially.
_NEEDS_SHELL_QUOTES = re.compile(r"[^\w=,]")


def check_named_columns(path: Path, header: Sequence[str], overrides: ColumnOverrides) -> None:
    """Raise if `--columns` is meant for this file, but names a column that it does not have."""
    missing_names = overrides.missing_from(header)
    if not missing_names or not overrides.applies_to(header):
        return

    # A file that has only the video and the query may be the unlabelled one of several.
    if fields_of(missing_names) == {"start", "end"}:
        return

    standard_name = missing_names[0]
    raise UserError(
        f"{path} has no column {overrides.user_names[standard_name]!r}, "
        f"which --columns gives for the {standard_name}; its fields: {list_names(header)}."
    )


def raise_no_header(
    path: Path, top_rows: Iterable[Sequence[str]], overrides: ColumnOverrides
) -> NoReturn:
    """Refuse a table that has no header, with a message about the row likeliest meant as one."""
    filled_rows = [row for row in top_rows if any(row)]
    if not filled_rows:
        raise UserError(f"{path} is empty.")

    header = max(filled_rows, key=lambda row: _likeness_to_header(row, overrides))
    check_named_columns(path, header, overrides)

    subject = f"{path} is in no known format: a table needs a header row, and this one"
    raise missing_columns_error(subject, header, overrides)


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
    subject: str, header: Sequence[str], overrides: ColumnOverrides
) -> UserError:
    """Return an error that lists the fields without a column. Its message begins with `subject`."""
    missing_fields = _missing_fields(overrides.fields_in(header))

    # The suggested flag keeps what the user got right, and has a placeholder for the rest.
    suggestion = dict(overrides.user_names)
    unmatched_names = []
    for standard_name in overrides.missing_from(header):
        unmatched_names.append(suggestion.pop(standard_name))
    suggestion |= dict.fromkeys(missing_fields, "NAME")

    missing = ", ".join(missing_fields)
    message = f"{subject} has no column for {missing}; its fields: {list_names(header)}."
    if unmatched_names:
        message += f" It lacks {list_names(unmatched_names)} of --columns."
    return UserError(f"{message} Say which is which with --columns {_as_flag_value(suggestion)}")


def _missing_fields(fields: set[str]) -> list[str]:
    missing_fields = [field for field in ("video", "query") if field not in fields]

    # A file may be unlabelled. But if its video or its query has an unknown name, its times
    # probably have too.
    has_a_time = "start" in fields or "end" in fields
    if has_a_time or (missing_fields and "spans" not in fields):
        missing_fields += [field for field in ("start", "end") if field not in fields]
    return missing_fields


def _as_flag_value(user_names: dict[str, str]) -> str:
    """Return the names as they are typed after `--columns` in a shell."""
    value = ",".join(f"{name}={column}" for name, column in user_names.items())
    if _NEEDS_SHELL_QUOTES.search(value):
        return f"'{value}'"
    return value
