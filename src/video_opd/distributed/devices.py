"""Where a model runs, how tensors get there, and how much memory it takes."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from video_opd.distributed.launch import gpu_of_this_rank
from video_opd.distributed.machine import unused_gpu
from video_opd.utils.errors import OutOfMemory, UserError

log = logging.getLogger(__name__)

_BYTES_PER_GB = 1e9
_AMPERE = 8  # the first compute capability with bf16; earlier GPUs only emulate it, slowly

# As the driver, NCCL, cuBLAS and cuDNN say it.
_GPU_OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED")


def pick_device(name: str) -> torch.device:
    """Return the device for a --device setting. A GPU always comes with its index."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else _fall_back_to_cpu()
    if name == "cpu":
        return torch.device("cpu")

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus:
        name = gpu_of_this_rank(name)
        if name == "cuda":
            name = f"cuda:{torch.cuda.current_device()}"

    if name not in gpus:
        choices = " or ".join(["cpu", *gpus])
        remedy = unused_gpu() or f"Give --device {choices}."
        raise UserError(f"There is no device {name!r} here. {remedy}")
    return torch.device(name)


@cache  # so that it warns once
def _fall_back_to_cpu() -> str:
    """Return the CPU's name, with a warning if the machine has a GPU that could have been used."""
    problem = unused_gpu()
    if problem:
        log.warning("This runs on the CPU. %s", problem)
    return "cpu"


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for a --dtype setting. "auto" is bf16 on a GPU that has it, else fp32."""
    if name == "bfloat16":
        return torch.bfloat16
    if name == "auto" and device.type == "cuda" and _has_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def _has_bfloat16(gpu: torch.device) -> bool:
    # A dry run may plan for a GPU that is not here, which is taken to have it.
    if not torch.cuda.is_available():
        return True
    major, _ = torch.cuda.get_device_capability(gpu)
    return major >= _AMPERE


def to_device(
    values: Tensor | Sequence[object], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the values as a tensor on the device, without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        # A copy from unpinned memory would wait.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload(
    tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Copy tensors to the device from a loading thread, while the model works there."""
    if device.type != "cuda":
        return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}

    # A new thread starts on GPU 0, and would take memory there.
    torch.cuda.set_device(device)

    # The copies have a stream of their own, so this thread waits for them and not for the model.
    stream = _upload_stream(device)
    with torch.cuda.stream(stream):
        uploaded = {name: to_device(tensor, device, dtype) for name, tensor in tensors.items()}
    stream.synchronize()

    # Without this, a tensor's memory could be reused while the model's stream still reads it.
    for tensor in uploaded.values():
        tensor.record_stream(torch.cuda.default_stream(device))
    return uploaded


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def total_memory_gb(device: torch.device) -> float | None:
    """Return the size of the device's memory, or None if that cannot be known here."""
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return None
        return torch.cuda.get_device_properties(device).total_memory / _BYTES_PER_GB

    if sys.platform == "win32":
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / _BYTES_PER_GB


def free_memory_gb(device: torch.device) -> float:
    """Return a GPU's free memory, including what torch has reserved and does not use."""
    unused_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return (free_bytes + unused_reserve) / _BYTES_PER_GB


def peak_memory_gb(device: torch.device) -> float | None:
    """Return the most that this process has held on the device, or None if that is unknown."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / _BYTES_PER_GB, 2)
    if sys.platform == "win32":
        return None

    import resource  # Windows has no such module

    # macOS counts in bytes, and Linux in kibibytes.
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return round(peak_bytes / _BYTES_PER_GB, 2)


@contextmanager
def explain_out_of_memory(what: object, remedy: str = "Lower --video-tokens") -> Iterator[None]:
    """Turn a lack of memory into a user's error, which names `what` was too large."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only torch's own allocator has a class for this. Other errors are told by their text.
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(f"The machine ran out of memory on {what}. {remedy}.") from error
        if isinstance(error, torch.OutOfMemoryError) or _GPU_OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemory(f"The GPU ran out of memory on {what}. {remedy}.") from error
        raise
