"""Ending every rank within seconds of one's failure, even if it is busy or stuck in a collective.

A thread on each rank exchanges its status with the others twice a second, over connections of its
own. A rank that crashes closes them, and one that meets a bug reports it there.
"""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from video_opd.utils.errors import UserError, first_line, printable

RANK_IS_GONE = (
    "Another rank has ended or does not answer, and its own output says why. "
    "Run the same command again."
)
EXIT_BUG = 1
EXIT_USER_ERROR = 2

# A rank's status is one of these two, or else the description of a bug.
_RUNNING = ""
_DONE = "done"

_HEARTBEAT_SECONDS = 0.5
_HEARTBEATS_TO_NOTICE = 3
_GRACE_SECONDS = 3.0  # for a rank to end in its own way
_MAX_SILENCE = timedelta(minutes=5)  # of a machine that has frozen, and so closes nothing


@contextmanager
def watch_ranks() -> Iterator[None]:
    """End this rank if another fails meanwhile, and end the others if this one meets a bug."""
    # With this, a decoder's crash shows where it was. It fails where standard error is no file.
    with suppress(OSError, ValueError):
        faulthandler.enable()

    watchdog = _Watchdog()
    watchdog.start()
    try:
        yield
    except (UserError, OSError):
        raise  # `propagate_errors` has raised these on every rank
    except Exception as error:
        # A collective raises this when another rank is killed in the middle of it, which is no bug.
        if isinstance(error, RuntimeError) and watchdog.loses_a_rank():
            exit_at_once(RANK_IS_GONE, EXIT_USER_ERROR)

        traceback.print_exc()
        cause = f"{type(error).__name__}: {first_line(error)}"
        watchdog.report(f"Rank {dist.get_rank()} failed with {cause}")
        exit_at_once(None, EXIT_BUG)
    finally:
        watchdog.report(_DONE)


def exit_at_once(message: str | None, code: int) -> NoReturn:
    """End the process without cleaning up, which would wait for ranks that are stuck."""
    if message:
        print(f"Error on rank {dist.get_rank()}: {printable(message)}", file=sys.stderr)
    sys.stderr.flush()
    os._exit(code)


class _Watchdog(threading.Thread):
    """Exchanges statuses with the other ranks until one of them is no longer running."""

    def __init__(self) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._process_group: Any = dist.new_group(backend="gloo", timeout=_MAX_SILENCE)
        self._status = _RUNNING
        self._has_ended = threading.Event()
        self._has_lost_a_rank = threading.Event()

    def loses_a_rank(self) -> bool:
        """Return whether another rank has gone, which shows by the next heartbeat or two."""
        return self._has_lost_a_rank.wait(_HEARTBEATS_TO_NOTICE * _HEARTBEAT_SECONDS)

    def report(self, status: str) -> None:
        """Tell the other ranks how this one has ended, and wait briefly until they have heard."""
        self._status = status
        self._has_ended.set()
        self.join(_GRACE_SECONDS)

    def run(self) -> None:
        """Watch the other ranks, and end this process if one of them fails."""
        statuses = [_RUNNING] * dist.get_world_size()
        try:
            while all(status == _RUNNING for status in statuses):
                self._has_ended.wait(_HEARTBEAT_SECONDS)
                dist.all_gather_object(statuses, self._status, self._process_group)
            dist.destroy_process_group(self._process_group)
        except RuntimeError:
            self._has_lost_a_rank.set()
            # A connection has closed. This rank may be about to end with a better message.
            if not self._has_ended.wait(_GRACE_SECONDS):
                exit_at_once(RANK_IS_GONE, EXIT_USER_ERROR)

        bugs = [status for status in statuses if status and status != _DONE]
        if bugs and self._status == _RUNNING:
            exit_at_once(bugs[0], EXIT_BUG)
