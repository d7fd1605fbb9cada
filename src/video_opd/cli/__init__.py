"""The command line: thin commands over the library."""

import io
import logging
import os
import sys

import typer

from video_opd.cli import archive_commands, commands, file_commands
from video_opd.cli.options import PanelledCommand, StrictCommand
from video_opd.distributed.launch import is_first_on_node
from video_opd.utils.errors import UserError, printable
from video_opd.utils.progress import console

_EXIT_CODE_OF_A_MISTAKE = 2

app = typer.Typer(
    help="Teach a video language model when things happen, by on-policy distillation.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

# --help lists the commands in this order.
app.command(cls=StrictCommand)(commands.demo)
app.command(cls=PanelledCommand)(archive_commands.index)
app.command(cls=PanelledCommand)(archive_commands.search)
app.command(cls=PanelledCommand)(commands.train)
app.command(cls=PanelledCommand)(commands.select)
app.command(cls=PanelledCommand)(commands.compare)
app.command("eval", cls=PanelledCommand)(commands.evaluate)
app.command(cls=StrictCommand)(file_commands.score)
app.command(cls=StrictCommand)(file_commands.check)
app.command(cls=StrictCommand)(file_commands.split)
app.command(cls=PanelledCommand)(commands.ground)
app.command(cls=PanelledCommand)(commands.label)
app.command(cls=StrictCommand)(file_commands.report)
app.command(cls=PanelledCommand)(commands.doctor)


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through the console, and so does not tear a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._said_once: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        # A message that is logged with extra={"once": True} is not repeated within a command.
        if getattr(record, "once", False):
            if text in self._said_once:
                return
            self._said_once.add(text)

        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {text}", style="yellow")
        else:
            console.print(text)


def _print_error(error: Exception) -> None:
    # Under torchrun each node has an output of its own, which must say why the job ended there.
    console.quiet = not is_first_on_node()
    sentences = [str(error), *getattr(error, "__notes__", ())]
    console.print(f"Error: {printable(' '.join(sentences))}", style="red")


def main(arguments: list[str] | None = None) -> None:
    """Run a command line, by default the process's own, and exit with its status."""
    # A query may have letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    # In a log file, a download's progress bar would be thousands of lines.
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    log = logging.getLogger("video_opd")
    handler = _ConsoleHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)

    try:
        app(arguments, prog_name="video-opd")
    except (UserError, OSError) as error:
        # The user can fix these, so they get one line. Any other error is a bug, and a traceback.
        _print_error(error)
        sys.exit(_EXIT_CODE_OF_A_MISTAKE)
    finally:
        log.removeHandler(handler)
