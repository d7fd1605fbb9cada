"""A bounded queue for one kind of work, so that a slow kind holds up no other."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from anyio import to_thread
from fastapi import HTTPException, Request

Result = TypeVar("Result")

MAX_WAITING = 64


class WorkQueue:
    """Runs functions in threads, a few at a time, in the order in which they came."""

    def __init__(self, workers: int) -> None:
        self._turns = asyncio.Semaphore(workers)
        self._capacity = workers + MAX_WAITING

        # Only the event loop's thread touches this, so it needs no lock.
        self._admitted = 0

    async def run(self, work: Callable[[], Result], wanted_by: Request | None = None) -> Result:
        """Return the work's result. It is skipped if `wanted_by` hangs up before its turn."""
        if self._admitted >= self._capacity:
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "Too many requests are waiting. Try again in a moment.",
                {"Retry-After": "1"},
            )

        self._admitted += 1
        try:
            async with self._turns:
                if wanted_by and await wanted_by.is_disconnected():
                    raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "Nobody waits for this.")

                # Ctrl-C must not have to wait for a long search.
                return await to_thread.run_sync(work, abandon_on_cancel=True)
        except asyncio.CancelledError:
            # Only a stopping server cancels a request, and it would print a traceback for each.
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE, "The server has stopped. Its terminal says why."
            ) from None
        finally:
            self._admitted -= 1
