"""Ends every rank within seconds of one's failure, even those that are stuck in a collective or busy.

A thread on each rank exchanges a few words a second with the others, over connections of its own. A rank that
crashes closes them, and one that meets a bug tells of it.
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

GONE = "Another rank has ended or does not answer, and its own output says why. Run the same command again."

_DONE = "done"
_BEAT, _GRACE = 0.5, 3.0  # seconds; the latter for a rank to end in its own way
_SILENCE = timedelta(minutes=5)  # of a machine that has frozen, and so closes nothing


@contextmanager
def watched() -> Iterator[None]:
    with suppress(OSError, ValueError):  # where standard error is no file
        faulthandler.enable()  # a decoder's crash then shows where it was
    dog = _Watchdog()
    dog.start()
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | OSError):
            raise
        traceback.print_exc()
        dog.tell(f"Rank {dist.get_rank()} failed with {type(error).__name__}: {first_line(error)}")
        end(None, 1)
    finally:
        dog.tell(_DONE)


def end(message: str | None, code: int) -> NoReturn:
    """An orderly exit would wait for ranks that are stuck."""
    if message:
        print(f"Error on rank {dist.get_rank()}: {printable(message)}", file=sys.stderr)
    sys.stderr.flush()
    os._exit(code)


class _Watchdog(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._group: Any = dist.new_group(backend="gloo", timeout=_SILENCE)
        self._news, self._has_news = "", threading.Event()

    def tell(self, news: str) -> None:
        self._news = news
        self._has_news.set()
        self.join(_GRACE)

    def run(self) -> None:
        news: list[Any] = [""] * dist.get_world_size()
        try:
            while not any(news):
                self._has_news.wait(_BEAT)
                dist.all_gather_object(news, self._news, self._group)
            dist.destroy_process_group(self._group)
        except RuntimeError:
            if not self._has_news.wait(_GRACE):
                end(GONE, 2)
        if (
            cause := next((each for each in news if each and each != _DONE), None)
        ) and not self._news:
            end(cause, 1)
