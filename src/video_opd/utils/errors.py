"""Errors that a user can fix. The command line prints them as one line and exits 2."""

import re
from collections.abc import Collection

# Python turns a byte that is not UTF-8 into a lone surrogate, which cannot be encoded again.
_SURROGATES = "\ud800-\udfff"
_SURROGATE = re.compile(f"[{_SURROGATES}]")

# Control codes, Unicode's line breaks, the marks that reverse the writing direction, surrogates.
_UNPRINTABLE = re.compile(f"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069{_SURROGATES}]")

_MAX_QUOTED_CHARACTERS = 300
_MAX_QUOTED_NAMES = 3


class UserError(ValueError):
    """A user's mistake. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class VideoError(UserError):
    """One video cannot be read. A job over many videos continues without it."""


class OutOfMemory(UserError):
    """The device had too little memory for some work. Less at a time may still fit."""


class Stopped(UserError):
    """Work cannot continue, through no fault of the run's. Training saves itself before it ends."""


class DiskFull(OSError):
    """There is no room for the file `filename`. Whatever was saved before it is whole."""

    def __str__(self) -> str:
        return printable(
            f"Cannot write {self.filename}: {self.strerror}. "
            "Make room, and the same command resumes from what it has saved."
        )


def first_line(error: BaseException) -> str:
    """Return a library's error message, made short enough to quote inside one of ours."""
    line = str(error).strip().partition("\n")[0]
    return line[:_MAX_QUOTED_CHARACTERS] or type(error).__name__


def printable(text: object) -> str:
    """Return the text as one line, in which a name or an answer cannot steer the terminal."""
    return _UNPRINTABLE.sub(" ", str(text))


def is_text(text: str) -> bool:
    """Return whether the string can be written as UTF-8."""
    return not _SURROGATE.search(text)


def quote_names(names: Collection[str]) -> str:
    """Return the first few names for a message, as in "'a', 'b', 'c' and 12 more"."""
    first_names = sorted(names)[:_MAX_QUOTED_NAMES]
    quoted = ", ".join(repr(name) for name in first_names)

    omitted_count = len(names) - len(first_names)
    if omitted_count:
        return f"{quoted} and {omitted_count:,} more"
    return quoted
