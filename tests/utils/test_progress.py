"""Progress in a log file and in a terminal. A fake clock stands in for the long waits."""

import io
import multiprocessing
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
from rich.console import Console

from video_opd.utils import progress as progress_module
from video_opd.utils.batching import batched_call, run_batched
from video_opd.utils.progress import progress

PATIENCE_SECONDS = 10  # only a failing test waits this long
HIDE_CURSOR = "\x1b[?25l"
SHOW_CURSOR = "\x1b[?25h"


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now


class Output(io.StringIO):
    """What the console has written."""

    def lines(self):
        return self.getvalue().splitlines()

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text not in self.getvalue():
            assert time.monotonic() < deadline, f"{text!r} is not in {self.getvalue()!r}"
            time.sleep(0.001)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Return the clock that progress reads, and make its thread look at it often."""
    clock = FakeClock()
    monkeypatch.setattr(progress_module, "time", clock)
    monkeypatch.setattr(progress_module, "_SECONDS_BETWEEN_UPDATES", 0.002)
    return clock


@pytest.fixture
def open_output(monkeypatch):
    """Return a function that sends progress to a new `Output`."""

    def open_output(*, is_terminal, term="xterm"):
        monkeypatch.setenv("TERM", term)
        output = Output()
        console = Console(file=output, force_terminal=is_terminal, width=120, color_system=None)
        monkeypatch.setattr(progress_module, "console", console)
        return output

    return open_output


@pytest.fixture
def log(open_output):
    return open_output(is_terminal=False)


@pytest.fixture
def terminal(open_output):
    return open_output(is_terminal=True)


@pytest.fixture(params=["log", "terminal"])
def output(request):
    return request.getfixturevalue(request.param)


def advance_after(seconds, advance, clock, note=""):
    """Finish a unit that took this long, with no line from the thread in between."""
    with progress_module._display.lock:
        clock.now += seconds
        advance(note)


def test_a_short_job_prints_nothing(log, clock):
    with progress("Training", 2) as advance:
        advance_after(7, advance, clock)
        advance_after(7, advance, clock)

    assert log.lines() == []


def test_a_slow_first_unit_prints_the_count_and_the_elapsed_time(log, clock):
    with progress("Training", 4):
        clock.now = 15
        log.wait_for("elapsed")

    assert log.lines() == ["Training 0/4  (0:00:15 elapsed)"]


def test_lines_come_every_15_seconds_and_no_oftener(log, clock):
    with progress("Training", 4):
        clock.now = 15
        log.wait_for("0:00:15")
        clock.now = 29
        time.sleep(0.02)
        clock.now = 30
        log.wait_for("0:00:30")

    assert log.lines() == ["Training 0/4  (0:00:15 elapsed)", "Training 0/4  (0:00:30 elapsed)"]


def test_a_finished_unit_brings_an_estimate_and_its_note(log, clock):
    with progress("Training", 4) as advance:
        advance_after(60, advance, clock, "loss 0.5")

    assert log.lines() == ["Training 1/4  0:03:00 left  loss 0.5  (0:01:00 elapsed)"]


def test_the_estimate_counts_down_while_a_unit_runs(log, clock):
    with progress("Training", 4) as advance:
        advance_after(60, advance, clock)
        clock.now = 80
        log.wait_for("0:01:20 elapsed")

    assert log.lines()[-1] == "Training 1/4  0:02:40 left  (0:01:20 elapsed)"


def test_the_estimate_grows_while_a_unit_is_overdue(log, clock):
    with progress("Training", 4) as advance:
        advance_after(60, advance, clock)
        clock.now = 240
        log.wait_for("0:04:00 elapsed")

    assert log.lines()[-1] == "Training 1/4  0:04:00 left  (0:04:00 elapsed)"


def test_a_resumed_job_estimates_from_its_own_units(log, clock):
    with progress("Training", 100, start=90) as advance:
        advance_after(20, advance, clock)

    assert log.lines() == ["Training 91/100  0:03:00 left  (0:00:20 elapsed)"]


def test_a_note_cannot_steer_the_terminal(log, clock):
    with progress("Training", 1) as advance:
        advance_after(15, advance, clock, "a\nb\x1b[2J")

    assert log.lines() == ["Training 1/1  0:00:00 left  a b [2J  (0:00:15 elapsed)"]


def test_a_quiet_console_prints_nothing(log, clock):
    progress_module.console.quiet = True

    with progress("Training", 1) as advance:
        advance_after(60, advance, clock)

    assert log.lines() == []


def test_nested_jobs_each_print_their_line(log, clock):
    with progress("Labelling", 3), progress("Searching", 9):
        clock.now = 15
        log.wait_for("Searching 0/9")
        log.wait_for("Labelling 0/3")

    assert len(log.lines()) == 2


def test_the_outer_job_keeps_printing_after_the_inner_one_ends(log, clock):
    with progress("Labelling", 3):
        with progress("Searching", 9):
            pass
        clock.now = 15
        log.wait_for("elapsed")

    assert log.lines() == ["Labelling 0/3  (0:00:15 elapsed)"]


def test_a_bar_shows_the_elapsed_time_while_a_unit_runs(terminal, clock):
    with progress("Training", 4):
        clock.now = 3
        terminal.wait_for("0/4 0:00:03 elapsed")


def test_a_bar_shows_the_estimate_and_the_note(terminal, clock):
    with progress("Training", 4) as advance:
        advance_after(2, advance, clock, "loss [0.5]")
        terminal.wait_for("1/4 0:00:02 elapsed  0:00:06 left  loss [0.5]")


def test_a_terminal_that_cannot_redraw_gets_lines(open_output, clock):
    output = open_output(is_terminal=True, term="dumb")

    with progress("Training", 1) as advance:
        advance_after(15, advance, clock)

    assert output.lines() == ["Training 1/1  0:00:00 left  (0:00:15 elapsed)"]


def test_jobs_in_greenlets_join_the_outer_bar_and_may_end_in_any_order(terminal):
    def show_all(titles):
        for title in titles:
            terminal.wait_for(title)
        return titles

    def search(title):
        with progress(title, 1):
            batched_call(show_all, title)

    # The first search begins before the second does, and also ends before it.
    with progress("Labelling", 2):
        list(run_batched([partial(search, "First"), partial(search, "Second")], 2))

    assert terminal.getvalue().count(HIDE_CURSOR) == 1
    assert terminal.getvalue().count(SHOW_CURSOR) == 1


def test_nested_jobs_share_one_thread_that_ends_with_them(output):
    threads_before = set(threading.enumerate())

    with progress("Labelling", 3), progress("Searching", 9):
        new_threads = set(threading.enumerate()) - threads_before

    assert len(new_threads) == 1
    assert not new_threads.pop().is_alive()


def test_an_error_leaves_no_thread_behind(output):
    threads_before = set(threading.enumerate())

    with pytest.raises(KeyboardInterrupt), progress("Training", 3):
        raise KeyboardInterrupt

    assert set(threading.enumerate()) <= threads_before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="a fork is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_process_shows_its_own_jobs_and_leaves_the_parents_alone(output, clock):
    def run_child():
        clock.now = 100
        with progress("Child", 2):
            clock.now = 115
            output.wait_for("Child 0/2  (0:00:15 elapsed)")

        assert "0:01:" not in output.getvalue()  # as the parent's job would show by this clock
        assert threading.active_count() == 1

    with progress("Parent", 2):
        child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        child.start()
        child.join(2 * PATIENCE_SECONDS)

        clock.now = 15
        output.wait_for("0:00:15 elapsed")

    assert child.exitcode == 0


@pytest.mark.slow
def test_a_program_exits_cleanly_with_a_job_still_open():
    program = """
from video_opd.utils.progress import progress

def results():
    with progress("Abandoned", 2):
        yield

generator = results()
next(generator)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)

    assert finished.stderr == b""
    assert finished.returncode == 0
