"""What torchrun tells a process, which can be known before torch loads."""

import os

from video_opd.utils.errors import UserError
from video_opd.utils.progress import console

console.quiet = os.environ.get("RANK", "0") != "0"  # the first rank speaks for all


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def own_gpu(asked: str) -> str:
    """The device for a process that asks for a GPU."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) == 1:
        return asked
    if asked != "cuda":
        raise UserError(
            "Under torchrun each rank takes its own GPU. Leave --device out, or set CUDA_VISIBLE_DEVICES."
        )
    return f"cuda:{os.environ['LOCAL_RANK']}"


def refuse_torchrun(command: str) -> None:
    if processes() > 1:
        raise UserError(f"{command} runs in one process. Start it without torchrun.")
