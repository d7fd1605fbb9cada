"""What torchrun tells a process, which can be known before torch loads."""

import os
import socket

from video_opd.utils.errors import UserError
from video_opd.utils.progress import console


def own_rank() -> int:
    """Return this process's number among those of all nodes."""
    return int(os.environ.get("RANK", "0"))


# The first rank speaks for all.
console.quiet = own_rank() != 0


def processes() -> int:
    """Return how many processes the job was started with, on all its nodes."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def has_several_nodes() -> bool:
    """Return whether some of the job's processes were started on another node."""
    return processes() > _processes_on_this_node()


def is_first_on_node() -> bool:
    """Return whether this is the process that acts for its node."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def process_name() -> str:
    """Return how a message names this process, as in "rank 8 on node-2"."""
    return f"rank {own_rank()} on {socket.gethostname()}"


def gpu_of_this_rank(requested: str) -> str:
    """Return the device for a process that asks for a GPU. Ranks on one node take one each."""
    if _processes_on_this_node() == 1:
        return requested

    if requested != "cuda":
        raise UserError(
            "Under torchrun each rank takes its own GPU. "
            "Leave --device out, or set CUDA_VISIBLE_DEVICES."
        )
    return f"cuda:{os.environ['LOCAL_RANK']}"


def refuse_torchrun(command: str) -> None:
    """Raise if a command that cannot share its work was started as several processes."""
    if processes() > 1:
        raise UserError(f"{command} runs in one process. Start it without torchrun.")


def _processes_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
