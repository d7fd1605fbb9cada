"""The processes that torchrun starts. With only one, everything here is a plain call.

Ranks do unequal work: other videos, answers of other lengths, a file that only one finds broken. So none
enters a collective blindly. They first `meet`, and say what they need. A rank that needs nothing helps with
what another does, such as a pass through a sharded teacher, and a rank that has failed tells the rest.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from video_opd.errors import Stopped, UserError

T = TypeVar("T")

_FAILED, _NOTHING = -1, 1 << 30  # needs are met from the lowest up; between these lie the services
_services: list[Callable[[], None]] = []
_PATIENCE = timedelta(hours=2)  # for the slowest rank, which may be loading or saving a model
_PATIENCE_AFTER_FAILING = timedelta(minutes=5)


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def leads() -> bool:
    """The first rank alone writes, but for its part of a checkpoint."""
    return rank() == 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Around a whole job."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
    try:
        with together():
            yield
    finally:
        _services.clear()


@contextmanager
def together() -> Iterator[None]:
    """A user's error on one rank is raised on all."""
    try:
        yield
    except (UserError, OSError) as error:
        if size() == 1 or hasattr(error, "known_to_all"):
            raise
        try:
            _lowest(_FAILED, _PATIENCE if isinstance(error, Stopped) else _PATIENCE_AFTER_FAILING)
        except UserError:  # the others are stuck in a pass that this rank has left
            print(f"Error on rank {rank()}: {error}", file=sys.stderr, flush=True)
            os._exit(2)  # an orderly exit would wait for them, and torchrun would never end them
        raise _first_failure(error) from error
    meet()


def offer(service: Callable[[], None]) -> Callable[[], None]:
    """`service` is how a rank joins in something that it does not need. Returns what to call before doing
    that thing in earnest. All ranks must offer the same services in the same order."""
    _services.append(service)
    return partial(meet, len(_services) - 1)


def meet(need: int = _NOTHING) -> None:
    while size() > 1 and (first := _lowest(need, _PATIENCE)) != need:
        if first == _FAILED:
            raise _first_failure(None)
        _services[first]()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    meet()
    return _gather(value) if size() > 1 else [value]


def from_lead(work: Callable[[], T]) -> T:
    """Done once, for what must be the same everywhere, such as reading a folder that is being written to."""
    return gather([work()] if leads() else [])[0][0]


def share(items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
    """This rank's items. The dearest go first, each to the rank that has least so far."""
    if size() == 1:
        return list(items)
    loads, mine = [0] * size(), []
    for item in sorted(items, key=cost, reverse=True):
        idlest = loads.index(min(loads))
        loads[idlest] += cost(item)
        if idlest == rank():
            mine.append(item)
    return mine


def _lowest(need: int, patience: timedelta) -> int:
    needs = torch.tensor(need)
    try:
        dist.all_reduce(needs, dist.ReduceOp.MIN, async_op=True).wait(patience)
    except RuntimeError as error:
        raise _known(UserError("Another rank has ended or does not answer. Run the same command again.")) from error
    return int(needs)


def _gather(value: Any) -> list[Any]:
    values = [None] * size()
    dist.all_gather_object(values, value)
    return values


def _first_failure(own: Exception | None) -> Exception:
    return _known(next(error for error in _gather(own) if error))


def _known(error: Exception) -> Exception:
    vars(error)["known_to_all"] = True
    return error
