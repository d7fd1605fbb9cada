"""The processes that torchrun starts. With only one, everything here is a plain call.

Ranks do unequal work: other videos, answers of other lengths, a file that only one finds broken. So none
enters a collective blindly. They first `rendezvous`, and say what they need. A rank that needs nothing helps with
what another does, such as a pass through a sharded teacher, and a rank that has failed tells the rest.

Other packages never ask which rank they are. They use `joined`, `together`, `once`, `write`, `held_once` and `gather`.
"""

import atexit
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from video_opd.distributed.launch import processes
from video_opd.distributed.rank0 import Peers, working_with
from video_opd.distributed.watchdog import GONE, end, watched
from video_opd.utils.errors import Stopped, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAILED, _NOTHING = (
    -1,
    1 << 30,
)  # needs are met from the lowest up; between these lie the collectives
_collectives: dict[int, Callable[[], None]] = {}
_PATIENCE = timedelta(hours=2)  # for the slowest rank, which may be loading or saving a model
_PATIENCE_AFTER_FAILING = timedelta(seconds=5)


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def is_main_process() -> bool:
    """The first rank alone writes, but for its part of a checkpoint."""
    return rank() == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Around a whole job."""
    if processes() > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
        )
        atexit.register(dist.destroy_process_group)
    try:
        if size() == 1:
            yield
        else:
            with watched(), working_with(Peers(is_main_process(), gather)), propagate_errors():
                yield
    finally:
        _collectives.clear()


@contextmanager
def propagate_errors() -> Iterator[None]:
    """A user's error on one rank is raised on all."""
    try:
        yield
    except (UserError, OSError) as error:
        if size() == 1 or hasattr(error, "known_to_all"):
            raise
        try:
            _lowest(_FAILED, _PATIENCE if isinstance(error, Stopped) else _PATIENCE_AFTER_FAILING)
        except UserError:  # the others are busy, or stuck in a pass that this rank has left
            end(str(error), 2)
        raise _first_failure(error) from error
    rendezvous()


def register_collective(collective: Callable[[], None], turn: int) -> Callable[[], None]:
    """`collective` is how a rank joins in something that it does not need. Returns what to call before doing
    that thing in earnest. All ranks must register the same ones in the same order. A lower `turn` goes first."""
    _collectives[need := (turn << 16) + len(_collectives)] = collective
    return partial(rendezvous, need)


def rendezvous(need: int = _NOTHING) -> None:
    while size() > 1 and (first := _lowest(need, _PATIENCE)) != need:
        if first == _FAILED:
            raise _first_failure(None)
        _collectives[first]()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    rendezvous()
    return _gather(value) if size() > 1 else [value]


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


def describe(device: torch.device) -> str:
    return str(device) if size() == 1 else f"{size()} ranks on {device.type}"


def warn_of_waste(batch_size: int, shards: bool) -> None:
    if size() == 1 and shards:
        log.warning("There is one process, so nothing is sharded. Start several with torchrun.")
    if size() > batch_size:
        log.warning(
            "A step has fewer videos than there are ranks, so some idle. Raise --batch-size."
        )


def _lowest(need: int, patience: timedelta) -> int:
    needs = torch.tensor(need)
    try:
        dist.all_reduce(needs, dist.ReduceOp.MIN, async_op=True).wait(patience)
    except RuntimeError as error:
        raise _known(UserError(GONE)) from error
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
