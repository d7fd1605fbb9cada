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

_received: list[int] = []


class Interrupted(Stopped):
    """Its argument is the signal."""


def raise_if_interrupted() -> None:
    if _received:
        raise Interrupted(_received[0])


@contextmanager
def defer_signals() -> Iterator[None]:
    """Inside, a signal waits for the next `check`, or for the end. On the way out it does what it would have done."""
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    earlier = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
        raise_if_interrupted()
    except Interrupted as stop:
        log.info("Stopped. The same command goes on from here.")
        raise (
            KeyboardInterrupt if stop.args[0] == signal.SIGINT else SystemExit(128 + stop.args[0])
        ) from None
    finally:
        _received.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _note(number: int, _: object) -> None:
    # Only a second Ctrl-C insists. A scheduler's SIGTERM often comes twice, once through torchrun.
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    if (
        not _received and not console.quiet
    ):  # not through the console, which this may have interrupted
        os.write(2, b"\nSaving and stopping after this video. Ctrl-C again stops at once.\n")
    _received.append(number)
