"""Turning SIGTERM and Ctrl-C into a stop between two videos, where a run can be saved."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from video_opd.utils.errors import Stopped
from video_opd.utils.progress import console

log = logging.getLogger(__name__)

_STDERR = 2  # its file descriptor
_EXIT_CODE_BASE = 128  # shells report a process that signal N ended as 128 + N

_received_signals: list[int] = []


class Interrupted(Stopped):
    """A signal has asked the job to stop. The exception's argument is the signal's number."""


def raise_if_interrupted() -> None:
    """Raise `Interrupted` if a signal has been deferred. Call this where it is safe to stop."""
    if _received_signals:
        raise Interrupted(_received_signals[0])


@contextmanager
def defer_signals() -> Iterator[None]:
    """Make SIGINT and SIGTERM wait for the next `raise_if_interrupted`, or for the block's end.

    On the way out of the block, the signal ends the program as it would have done.
    """
    previous_handlers = {}
    # Python lets only the main thread set handlers.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            # A handler that was not set from Python shows as None, and could not be put back.
            if signal.getsignal(number) is not None:
                previous_handlers[number] = signal.signal(number, _record_signal)

    try:
        yield
        raise_if_interrupted()
    except Interrupted as interruption:
        log.info("Stopped. The same command resumes from here.")
        signal_number = interruption.args[0]

        # The program around us may have a handler of its own, which must hear of the signal too.
        handler = previous_handlers.get(signal_number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(signal_number, None)

        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(_EXIT_CODE_BASE + signal_number) from None
    finally:
        _received_signals.clear()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _record_signal(number: int, _frame: object) -> None:
    # Only a second Ctrl-C insists. A scheduler's SIGTERM often comes twice, once through torchrun.
    if number == signal.SIGINT and number in _received_signals:
        raise KeyboardInterrupt

    if not _received_signals and not console.quiet:
        # This bypasses the console, which the signal may have interrupted in the middle of a write.
        os.write(_STDERR, b"\nSaving and stopping after this video. Ctrl-C again stops at once.\n")
    _received_signals.append(number)
