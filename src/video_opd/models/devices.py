"""Where a model runs, and how much memory it takes there."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from video_opd.errors import UserError


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "cpu" and name not in gpus and not (name == "cuda" and gpus):
        raise UserError(f"There is no device {name!r} here. Give --device {' or '.join(['cpu', *gpus])}.")
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and device.type == "cuda") else torch.float32


def peak_memory_gb(device: torch.device) -> float | None:
    """The most that this process has held on the device so far."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / 1e9, 2)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2)


@contextmanager
def memory_advice(what: object, remedy: str = "Lower --video-tokens") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory on {what}. {remedy}.") from error
