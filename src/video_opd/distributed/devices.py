"""Where a model runs, how tensors get there, and how much memory it takes."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from video_opd.distributed.launch import own_gpu
from video_opd.utils.errors import UserError


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "cpu" and gpus:
        name = own_gpu(name)
    if name == "cuda" and gpus:
        name = f"cuda:{torch.cuda.current_device()}"
    if name != "cpu" and name not in gpus:
        raise UserError(
            f"There is no device {name!r} here. Give --device {' or '.join(['cpu', *gpus])}."
        )
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Before Ampere a GPU only emulates bf16, slowly. One that is planned for, and not here, is taken to have it."""
    if name == "auto" and device.type == "cuda":
        name = (
            "float32"
            if torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] < 8
            else "bfloat16"
        )
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def to_device(
    values: Tensor | Sequence[object], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """To the device, without waiting for the work that is queued there, as a copy from unpinned memory would."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload(
    tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """For a loading thread: the copy has a stream of its own, so it runs beside the model's work."""
    if device.type != "cuda":
        return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
    torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would take memory there
    stream = _upload_stream(device)
    with torch.cuda.stream(stream):
        uploaded = {name: to_device(tensor, device, dtype) for name, tensor in tensors.items()}
    stream.synchronize()
    for tensor in uploaded.values():
        tensor.record_stream(
            torch.cuda.default_stream(device)
        )  # or its memory could be reused while still read
    return uploaded


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def total_memory_gb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return (
            torch.cuda.get_device_properties(device).total_memory / 1e9
            if torch.cuda.is_available()
            else None
        )
    return (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
        if sys.platform != "win32"
        else None
    )


def free_memory_gb(device: torch.device) -> float:
    """Of a GPU, with what torch holds in reserve."""
    reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + reserve) / 1e9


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
def explain_out_of_memory(what: object, remedy: str = "Lower --video-tokens") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory on {what}. {remedy}.") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(
            error
        ):  # as torch has it on a CPU
            raise
        raise UserError(f"The machine ran out of memory on {what}. {remedy}.") from error
