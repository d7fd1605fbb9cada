"""The command line: thin commands over the library."""

import io
import logging
import os
import sys

from video_opd.cli.commands import app
from video_opd.utils.errors import UserError, printable
from video_opd.utils.progress import console


class _Stderr(logging.Handler):
    """Prints through the console, so that a message does not tear the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable(record.getMessage())
        console.print(f"Warning: {text}" if warning else text, style="yellow" if warning else None)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a query may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log, handler = logging.getLogger("video_opd"), _Stderr()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        app(arguments, prog_name="video-opd")
    except (UserError, OSError) as error:
        console.print(f"Error: {printable(error)}", style="red")
        sys.exit(2)
    finally:
        log.removeHandler(handler)
