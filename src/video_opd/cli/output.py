"""Printing a command's result on standard output."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import typer

from video_opd.utils.errors import printable
from video_opd.utils.files import explain_full_disk
from video_opd.utils.progress import console

Result = TypeVar("Result")


def print_result(result: Result, format_text: Callable[[Result], str], *, as_json: bool) -> None:
    """Print a result as one JSON value, or else as the text that `format_text` makes of it."""
    if as_json:
        print_text(json.dumps(result))
    else:
        print_text(format_text(result))


def print_text(text: str) -> None:
    """Print lines of text, without any control characters that could steer the terminal."""
    # Under torchrun, the console is quiet in every process but the first.
    if console.quiet:
        return

    lines = [printable(line) for line in text.split("\n")]
    with explain_full_disk(Path("the standard output")):  # which may be sent to a file
        typer.echo("\n".join(lines))
