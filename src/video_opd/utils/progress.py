"""Progress on standard error: a bar in a terminal, and a line every 15 seconds in a log file.

All the jobs of a process share one display, and a job inside another adds a row to it. The display
has a thread that keeps it current while a slow unit of work runs, and that ends with the last job.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from video_opd.utils.errors import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_UPDATES = 0.25


@contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[str], None]]:
    """Show a job of `total` units, and yield a function to call, with a short note, after each.

    `start` is the number of units that a resumed job has done already.
    """
    job = _Job(title, total, start)

    def advance(note: str) -> None:
        _display.advance(job, note)

    try:
        _display.add(job)
        yield advance
    finally:
        _display.remove(job)


class _Job:
    """How far one job has come, and how long that has taken."""

    def __init__(self, title: str, total: int, start: int) -> None:
        self.title = title
        self.total = total
        self.done = start
        self.note = ""

        self._done_before = start
        self._start_time = time.monotonic()
        self._seconds_per_unit: float | None = None

    def advance(self, note: str) -> None:
        """Count one more unit as done."""
        self.done += 1
        self.note = printable(note)
        units_timed = self.done - self._done_before
        self._seconds_per_unit = self._elapsed_seconds() / units_timed

    def elapsed_text(self) -> str:
        """Return the time since the job began, as in "0:01:15 elapsed"."""
        return f"{as_clock(self._elapsed_seconds())} elapsed"

    def estimate_text(self) -> str:
        """Return the time left and the latest note, or nothing until a unit has been timed."""
        if self._seconds_per_unit is None:
            return ""

        # The estimate counts down, unless the running unit has taken longer than the mean already.
        elapsed = self._elapsed_seconds()
        units_begun = self.done - self._done_before + 1
        seconds_per_unit = max(self._seconds_per_unit, elapsed / units_begun)

        seconds_in_all = seconds_per_unit * (self.total - self._done_before)
        seconds_left = max(0.0, seconds_in_all - elapsed)
        return f"{as_clock(seconds_left)} left  {self.note}".rstrip()

    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time


class _LogLines:
    """Shows jobs in a log file, where nothing can be redrawn."""

    def __init__(self) -> None:
        self._last_line_times: dict[_Job, float] = {}

    def add(self, job: _Job) -> None:
        """Start the wait for a job's first line, so that a short job prints none."""
        self._last_line_times[job] = time.monotonic()

    def update(self, job: _Job) -> None:
        """Print a line such as "Training 3/90  0:07:15 left  (0:00:15 elapsed)", if one is due."""
        now = time.monotonic()
        if now - self._last_line_times[job] < _SECONDS_BETWEEN_LINES:
            return
        self._last_line_times[job] = now

        count = f"{job.done}/{job.total}"
        status = f"{job.title} {count}  {job.estimate_text()}".rstrip()
        console.print(f"{status}  ({job.elapsed_text()})")

    def redraw(self) -> None:
        """Do nothing, since a line is final once it is printed."""

    def remove(self, job: _Job) -> None:
        """Forget a job."""
        del self._last_line_times[job]

    def close(self) -> None:
        """Do nothing, since the lines stay in the log."""


class _Bars:
    """Shows jobs in a terminal, as one bar for each."""

    def __init__(self) -> None:
        self._rows: dict[_Job, TaskID] = {}
        self._progress = Progress(
            TextColumn("{task.fields[title]}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            auto_refresh=False,  # rich would start a thread of its own, which it never joins
        )
        self._progress.start()

    def add(self, job: _Job) -> None:
        """Add a job's bar below the others."""
        self._rows[job] = self._progress.add_task(
            job.elapsed_text(), total=job.total, completed=job.done, title=job.title
        )

    def update(self, job: _Job) -> None:
        """Set what a job's bar shows at the next redraw."""
        description = f"{job.elapsed_text()}  {job.estimate_text()}".rstrip()
        self._progress.update(self._rows[job], completed=job.done, description=description)

    def redraw(self) -> None:
        """Draw all the bars."""
        self._progress.refresh()

    def remove(self, job: _Job) -> None:
        """Remove a job's bar."""
        self._progress.remove_task(self._rows.pop(job))

    def close(self) -> None:
        """Erase the bars, and show the cursor again."""
        self._progress.stop()


class _Ticker(threading.Thread):
    """A thread that calls a function a few times a second, until it is stopped."""

    def __init__(self, tick: Callable[[], None]) -> None:
        super().__init__(name="progress", daemon=True)
        self._tick = tick
        self._stop_requested = threading.Event()

    def run(self) -> None:
        """Call the function at each interval."""
        while not self._stop_requested.wait(_SECONDS_BETWEEN_UPDATES):
            self._tick()

    def stop(self) -> None:
        """End the thread, and wait for it."""
        self._stop_requested.set()

        # The garbage collector can end a job on any thread, by closing the generator that holds it.
        if self.is_alive() and self is not threading.current_thread():
            self.join()


class _Display:
    """The open jobs of this process.

    They belong to the process, because a greenlet does not inherit context variables. They are not
    a stack, because the jobs of several greenlets end in any order.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held during every change and every write
        self._jobs: list[_Job] = []
        self._view: _LogLines | _Bars = _LogLines()
        self._ticker: _Ticker | None = None
        self._parent_draws_bars = False

    def add(self, job: _Job) -> None:
        """Show a job. The first one starts the thread."""
        with self.lock:
            if self._ticker is None:
                self._view = self._new_view()
                self._ticker = _Ticker(self._update_all)
                self._ticker.start()

            self._view.add(job)
            self._jobs.append(job)

    def advance(self, job: _Job, note: str) -> None:
        """Count one more of a job's units as done."""
        with self.lock:
            job.advance(note)
            if job in self._jobs:
                self._view.update(job)

    def remove(self, job: _Job) -> None:
        """Stop showing a job. The last one ends the thread."""
        with self.lock:
            # A job is missing if it began before a fork, or if the process is exiting.
            if job in self._jobs:
                self._jobs.remove(job)
                self._view.remove(job)

            ticker = self._ticker
            if self._jobs or ticker is None:
                return
            self._ticker = None
            self._view.close()

        # This is outside the lock, which the thread may be waiting for.
        ticker.stop()

    def remove_all(self) -> None:
        """Stop showing the jobs that are still open, such as those of abandoned generators."""
        for job in list(self._jobs):
            self.remove(job)

    def reset_after_fork(self) -> None:
        """Leave the open jobs to the parent process. A fork does not copy the thread."""
        if self._jobs and isinstance(self._view, _Bars):
            self._parent_draws_bars = True

        self._jobs = []
        self._ticker = None
        self.lock.release()

    def _new_view(self) -> _LogLines | _Bars:
        # Two processes that redraw one terminal would erase each other's bars.
        can_redraw = console.is_terminal and not console.is_dumb_terminal
        if can_redraw and not self._parent_draws_bars:
            return _Bars()
        return _LogLines()

    def _update_all(self) -> None:
        with self.lock:
            for job in self._jobs:
                self._view.update(job)
            self._view.redraw()


def as_clock(seconds: float) -> str:
    """Return whole seconds as in "1:02:03"."""
    return str(timedelta(seconds=round(seconds)))


_display = _Display()

# Later in the exit, Python freezes the thread wherever it is, possibly with the lock held.
atexit.register(_display.remove_all)

# A fork waits for the lock. In the middle of a write, it would copy a console that stays locked.
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_display.lock.acquire,
        after_in_parent=_display.lock.release,
        after_in_child=_display.reset_after_fork,
    )
