"""Errors that a user can mend. The command line prints them as one line and exits 2."""

import re
from collections.abc import Collection

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # what Python makes of a byte that is not UTF-8


class UserError(ValueError):
    """The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class VideoError(UserError):
    """One video cannot be read. A job over many videos goes on without it."""


class Stopped(UserError):
    """Work cannot go on now, through no fault of the run's. Training saves itself before it ends."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote inside ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def printable(text: object) -> str:
    """One line, in which a name, a query or an answer cannot steer the terminal."""
    return _CONTROL.sub(" ", str(text))


def is_text(text: str) -> bool:
    return not _HALF_CHARACTER.search(text)


def quote_names(names: Collection[str]) -> str:
    first = ", ".join(map(repr, sorted(names)[:3]))
    return first if len(names) <= 3 else f"{first} and {len(names) - 3:,} more"
