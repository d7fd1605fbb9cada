"""Connecting the ranks. A node that never comes, or cannot be reached, is reported in minutes."""

import atexit
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from video_opd.distributed.launch import processes
from video_opd.utils.errors import UserError, first_line

# Ranks start together, and then each imports torch and reads the data.
_ARRIVAL_TIMEOUT = timedelta(minutes=15)
_SECONDS_BETWEEN_LOOKS = 0.02
# gloo lets the rank that waits for a connection wait five times as long.
_NETWORK_TIMEOUT = timedelta(seconds=30)


def connect(device: torch.device, timeout: timedelta) -> None:
    """Start torch's process group, for as long as this process lives.

    `timeout` is for its collectives. It is too long to wait for a rank that will never connect.
    """
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Needs and other small values stay on the CPU, where they do not wait for the GPU.
        backend = "cpu:gloo,cuda:nccl"

    try:
        job_store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL_TIMEOUT))
        store = wait_for_ranks(job_store, rank, size)
    except dist.DistError as error:
        raise UserError(
            f"Not all {processes()} ranks have started, and the other nodes' output says why. "
            f"The wait ended with: {first_line(error)}"
        ) from error
    _try_network(store, rank, size)

    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(dist.destroy_process_group)


def wait_for_ranks(job_store: dist.Store, rank: int, size: int) -> dist.Store:
    """Return an empty part of the job's store, the same on all ranks, once they have all come.

    When torchrun restarts the ranks, its store still has the addresses of the dead ones. So each
    process draws a ticket, and only a first rank that is alive can tell it which part to use.
    """
    tickets = dist.PrefixStore("video-opd/tickets", job_store)
    ticket = str(tickets.add("count", 1))
    part = ticket if rank == 0 else tickets.get(ticket).decode()

    store = dist.PrefixStore(f"video-opd/{part}", job_store)
    store.set(f"arrived/{rank}", "")
    arrivals = [f"arrived/{other_rank}" for other_rank in range(size)]

    deadline = time.monotonic() + _ARRIVAL_TIMEOUT.total_seconds()
    answered_count = 0
    while rank == 0 and not store.check(arrivals):
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"a timeout after {_ARRIVAL_TIMEOUT}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)

        ticket_count = tickets.add("count", 0)
        for new_ticket in range(answered_count + 1, ticket_count + 1):
            tickets.set(str(new_ticket), part)
        answered_count = ticket_count

    store.wait(arrivals, _ARRIVAL_TIMEOUT)
    return store


def _try_network(store: dist.Store, rank: int, size: int) -> None:
    """Raise unless every rank can connect to every other."""
    try:
        trial_store = dist.PrefixStore("trial", store)
        trial_group = dist.ProcessGroupGloo(trial_store, rank, size, _NETWORK_TIMEOUT)
        trial_group.barrier().wait()
    except RuntimeError as error:
        # gloo listens at the address of the machine's name, which is often the loopback address.
        raise UserError(
            "The ranks cannot connect to each other. On each node, set GLOO_SOCKET_IFNAME to the "
            f"network interface that joins the nodes, such as eth0. torch says: {first_line(error)}"
        ) from error
