"""Connecting the ranks. A node that never comes, or cannot be reached, is reported in minutes."""

import atexit
from datetime import timedelta

import torch
import torch.distributed as dist

from video_opd.distributed.launch import processes
from video_opd.utils.errors import UserError, first_line

# Ranks start together, and then each imports torch and reads the data.
_ARRIVAL_TIMEOUT = timedelta(minutes=15)
_NETWORK_TIMEOUT = timedelta(minutes=1)


def connect(device: torch.device, timeout: timedelta) -> None:
    """Start torch's process group, for as long as this process lives.

    `timeout` is for its collectives. It is too long to wait for a rank that will never connect.
    """
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Needs and other small values stay on the CPU, where they do not wait for the GPU.
        backend = "cpu:gloo,cuda:nccl"

    store, rank = _wait_for_all_ranks()
    _try_network(store, rank)

    dist.init_process_group(
        backend, store=store, rank=rank, world_size=processes(), timeout=timeout
    )
    atexit.register(dist.destroy_process_group)


def _wait_for_all_ranks() -> tuple[dist.Store, int]:
    """Return the store through which ranks find each other, and this rank, once all are there."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL_TIMEOUT))
        store = dist.PrefixStore("video-opd", store)
        store.set(f"arrived/{rank}", "")
        store.wait([f"arrived/{other_rank}" for other_rank in range(size)], _ARRIVAL_TIMEOUT)
    except dist.DistError as error:
        raise UserError(
            f"Not all {processes()} ranks have started, and the other nodes' output says why. "
            f"torch says: {first_line(error)}"
        ) from error
    return store, rank


def _try_network(store: dist.Store, rank: int) -> None:
    """Raise unless every rank can connect to every other."""
    try:
        trial_store = dist.PrefixStore("trial", store)
        trial_group = dist.ProcessGroupGloo(trial_store, rank, processes(), _NETWORK_TIMEOUT)
        trial_group.barrier().wait()
    except RuntimeError as error:
        # gloo listens at the address of the machine's name, which is often the loopback address.
        raise UserError(
            "The ranks cannot connect to each other. On each node, set GLOO_SOCKET_IFNAME to the "
            f"network interface that joins the nodes, such as eth0. torch says: {first_line(error)}"
        ) from error
