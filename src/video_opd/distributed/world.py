"""The processes that torchrun starts. With only one, everything here is a plain call.

Ranks do unequal work: other videos, answers of other lengths, a file that only one finds broken. So
none enters a collective blindly. They first meet in a `rendezvous`, and say what they need. A rank
that needs nothing helps with what another does, such as a pass through a sharded teacher, and a
rank that has failed tells the rest.

Other packages need not ask which rank they are. They use `process_group`, `propagate_errors` and
`gather` from here, and the decorators in rank0.py.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from video_opd.distributed.connection import connect
from video_opd.distributed.launch import has_several_nodes, process_name, processes
from video_opd.distributed.machine import device_name
from video_opd.distributed.nodes import require_same
from video_opd.distributed.rank0 import Peers, working_with
from video_opd.distributed.watchdog import EXIT_USER_ERROR, RANK_IS_GONE, exit_at_once, watch_ranks
from video_opd.storage.cache import library_versions
from video_opd.utils.errors import Stopped, UserError
from video_opd.version import VERSION

log = logging.getLogger(__name__)

Value = TypeVar("Value")

# A rank's need is a number, and the lowest need of any rank is met first. The needs for registered
# collectives lie between these two.
_FAILED = -1
_NOTHING = 1 << 30
_NEEDS_PER_PRIORITY = 1 << 16

# How a rank joins in each collective that another rank needs, by that need.
_collectives: dict[int, Callable[[], None]] = {}

_TIMEOUT = timedelta(hours=2)  # for the slowest rank, which may be loading or saving a model
_TIMEOUT_AFTER_FAILING = timedelta(seconds=5)

# An error with this attribute has been raised on every rank, or cannot be, so it is not sent again.
_PROPAGATED = "known_to_all"


def size() -> int:
    """Return the number of ranks, which is 1 until a process group has been started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def rank() -> int:
    """Return this process's rank, from 0."""
    if size() == 1:
        return 0
    return dist.get_rank()


def is_main_process() -> bool:
    """Return whether this is the first rank, which writes all but the others' checkpoint shards."""
    return rank() == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Run a whole job together with the other ranks, if torchrun has started any."""
    if processes() > 1 and not dist.is_initialized():
        _connect(device)
    # A rank that has failed on its way here says so now.
    rendezvous()
    log.info("Running on %s (%s).", describe(device), device_name(device))

    try:
        if size() == 1:
            yield
        else:
            peers = Peers(is_main_process(), gather)
            with watch_ranks(), working_with(peers), propagate_errors():
                _require_same_setup(device)
                yield
    finally:
        # They hold on to the job's sharded models.
        _collectives.clear()


def connect_to_report(error: UserError | OSError) -> None:
    """Raise an error on all ranks, if it has come before this one connected to the others."""
    if dist.is_initialized() or hasattr(error, _PROPAGATED):
        return

    try:
        _connect(torch.device("cpu"))
    except UserError:
        # The others cannot be told, and this rank's own error is the first to put right.
        raise _mark_as_propagated(error) from None

    with propagate_errors():
        raise error


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise a user's error, or the system's, on all ranks if it happens on one."""
    try:
        yield
    except (UserError, OSError) as error:
        if size() == 1 or hasattr(error, _PROPAGATED):
            raise

        # A stop comes between videos and is followed by a checkpoint, so it is worth waiting for.
        timeout = _TIMEOUT if isinstance(error, Stopped) else _TIMEOUT_AFTER_FAILING
        try:
            _lowest_need(_FAILED, timeout)
        except UserError:
            # The others are busy, or stuck in a pass that this rank has left.
            exit_at_once(str(error), EXIT_USER_ERROR)
        raise _first_error_of_any_rank(error) from error

    # Another rank may yet fail inside this block.
    rendezvous()


def register_collective(join_in: Callable[[], None], priority: int) -> Callable[[], None]:
    """Register how a rank joins in a collective that it has no need of itself.

    This returns the function that a rank must call before it runs that collective in earnest. All
    ranks must register the same collectives in the same order. A lower `priority` goes first.
    """
    need = priority * _NEEDS_PER_PRIORITY + len(_collectives)
    _collectives[need] = join_in
    return partial(rendezvous, need)


def rendezvous(need: int = _NOTHING) -> None:
    """Join in what the other ranks need, until this rank's own need is the first in line."""
    if size() == 1:
        return

    while True:
        lowest_need = _lowest_need(need, _TIMEOUT)
        if lowest_need == need:
            return
        if lowest_need == _FAILED:
            raise _first_error_of_any_rank(None)
        join_in = _collectives[lowest_need]
        join_in()


def gather(value: Value) -> list[Value]:
    """Return every rank's value, on every rank."""
    if size() == 1:
        return [value]
    rendezvous()
    return _all_gather(value)


def share(items: Sequence[Value], cost: Callable[[Value], int]) -> list[Value]:
    """Return this rank's items, such that all ranks get about the same total cost."""
    if size() == 1:
        return list(items)

    # The most expensive go first, each to the rank that has the least so far.
    total_costs = [0] * size()
    own_items = []
    for item in sorted(items, key=cost, reverse=True):
        idlest_rank = total_costs.index(min(total_costs))
        total_costs[idlest_rank] += cost(item)
        if idlest_rank == rank():
            own_items.append(item)
    return own_items


def describe(device: torch.device) -> str:
    """Return where the job runs, such as "cuda:0" or "4 ranks on cuda"."""
    if size() == 1:
        return str(device)
    return f"{size()} ranks on {device.type}"


def warn_of_waste(batch_size: int, *, shards: bool) -> None:
    """Warn if the settings do not suit the number of ranks."""
    if size() == 1 and shards:
        log.warning("There is one process, so nothing is sharded. Start several with torchrun.")
    if size() > batch_size:
        log.warning(
            "A step has fewer videos than there are ranks, so some idle. Raise --batch-size."
        )


def _connect(device: torch.device) -> None:
    try:
        connect(device, _TIMEOUT)
    except UserError as error:
        _mark_as_propagated(error)
        raise


def _require_same_setup(device: torch.device) -> None:
    """Raise unless all ranks run the same releases on the same kind of device."""
    versions = {"video-opd": VERSION, **library_versions()}
    require_same("their versions", versions, "Install the same on every node.")

    # With --device auto, a node whose GPUs do not work has fallen back to its CPU.
    remedy = "Run `video-opd doctor` on both nodes."
    require_same("what they run on", {device.type: True}, remedy)


def _lowest_need(own_need: int, timeout: timedelta) -> int:
    """Return the lowest need of any rank, or raise if one of them does not answer."""
    need = torch.tensor(own_need)
    try:
        exchange = dist.all_reduce(need, dist.ReduceOp.MIN, async_op=True)
        exchange.wait(timeout)
    except RuntimeError as error:
        raise _mark_as_propagated(UserError(RANK_IS_GONE)) from error
    return int(need)


def _all_gather(value: Any) -> list[Any]:
    values = [None] * size()
    dist.all_gather_object(values, value)
    return values


def _first_error_of_any_rank(own_error: Exception | None) -> Exception:
    """Return the error of the lowest rank that has one. Every rank must call this."""
    failures = []
    for name, error in _all_gather((process_name(), own_error)):
        if error:
            failures.append((name, error))

    # A file that is missing on one node is there on the node whose output the user reads.
    name, error = failures[0]
    if has_several_nodes() and len(failures) < size():
        error.add_note(f"This comes from {name}.")
    return _mark_as_propagated(error)


def _mark_as_propagated(error: Exception) -> Exception:
    setattr(error, _PROPAGATED, True)
    return error
