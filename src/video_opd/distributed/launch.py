"""What torchrun tells a process, which can be known before torch loads."""

import os

from video_opd.utils.errors import UserError
from video_opd.utils.progress import console

# The first rank speaks for all.
console.quiet = os.environ.get("RANK", "0") != "0"


def processes() -> int:
    """Return how many processes the job was started with, on all its nodes."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def gpu_of_this_rank(requested: str) -> str:
    """Return the device for a process that asks for a GPU. Ranks on one node take one each."""
    ranks_on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks_on_this_node == 1:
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
