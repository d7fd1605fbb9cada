"""Progress on standard error: a bar in a terminal, and now and then a line in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from video_opd.utils.errors import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15
_shown: ContextVar[Progress | None] = ContextVar(
    "shown", default=None
)  # a job inside another adds a line to its bar


@contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[str], None]]:
    """Yields a function to call, with a short note, after each unit of work."""
    outer = _shown.get()
    bar = outer or Progress(
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total, completed=start, title=title)
    started = printed = time.monotonic()
    done = start

    def advance(note: str) -> None:
        nonlocal done, printed
        done, now = done + 1, time.monotonic()
        left = timedelta(seconds=round((now - started) / (done - start) * (total - done)))
        note = f"{left} left  {printable(note)}".rstrip()
        bar.update(task, completed=done, description=note)
        if bar.disable and now - printed >= _SECONDS_BETWEEN_LINES:
            printed = now
            console.print(f"{title} {done}/{total}  {note}")

    with nullcontext() if outer or bar.disable else bar:
        _shown.set(bar)
        try:
            yield advance
        finally:
            _shown.set(outer)
            if outer:
                bar.remove_task(task)
