"""Work that only the first rank does, such as reading and writing a job's folder.

Outside a job under torchrun, everything here is a plain call, and no torch is imported.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Peers:
    """This process's place among those of a running job."""

    is_main_process: bool
    gather: Callable[[Any], list[Any]]  # returns every rank's value, on every rank


_peers: Peers | None = None


@contextmanager
def working_with(peers: Peers | None) -> Iterator[None]:
    """Make the decorators below coordinate with these peers, or with nobody."""
    global _peers
    outer_peers = _peers
    _peers = peers
    try:
        yield
    finally:
        _peers = outer_peers


def has_peers() -> bool:
    """Return whether other ranks are running this same code."""
    return _peers is not None


def gather_from_peers(value: Result) -> list[Result]:
    """Return every rank's value, on every rank. With no peers, that is this one alone."""
    if _peers is None:
        return [value]
    return _peers.gather(value)


def on_rank0(function: Callable[Arguments, object]) -> Callable[Arguments, None]:
    """Make a function run on the first rank alone. The others skip it, and do not wait."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if _peers is None or _peers.is_main_process:
            with working_with(None):  # the others are not here to join a nested broadcast
                function(*arguments, **keywords)

    return wrapper


def on_rank0_and_broadcast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function run on the first rank, while the others wait for its result.

    Every rank must make the call. It suits what must be the same everywhere, such as reading a
    folder that is being written to.
    """

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        peers = _peers
        if peers is None:
            return function(*arguments, **keywords)

        result = None
        if peers.is_main_process:
            with working_with(None):
                result = function(*arguments, **keywords)
        return peers.gather(result)[0]

    return wrapper


def rank0_context(
    resource: AbstractContextManager[Result],
) -> AbstractContextManager[Result | None]:
    """Return a context that only the first rank enters, such as a lock. The others get None."""
    if _peers is None or _peers.is_main_process:
        return resource
    return nullcontext()
