"""What this machine has, and what keeps a job from using it."""

import os
import platform
import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import torch

from video_opd.utils.errors import UserError, first_line
from video_opd.version import VERSION

# The packages that have a say in a model's numbers.
_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "triton",
    "bitsandbytes",
    "flash-linear-attention",
    "causal-conv1d",
)
_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"
_NVIDIA_SMI_SECONDS = 10


def library_versions() -> dict[str, str | None]:
    """Return the version of Python and of each library, with None for one that is not installed."""
    versions: dict[str, str | None] = {"video-opd": VERSION, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions | {"cuda": torch.version.cuda}


def device_name(device: torch.device) -> str:
    """Return what kind of device this is, such as "NVIDIA H100" or "x86_64 CPU with AVX2"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def c_compiler() -> str | None:
    """Return the compiler that Triton would take, or None if it or Python's headers are missing."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def unused_gpu() -> str | None:
    """Return why this machine's GPU cannot be used, with the remedy, if it has such a GPU."""
    if torch.backends.mps.is_available():
        return "This Mac's GPU (MPS) is not supported. Its CPU serves for small models."

    # A user who hides the GPUs does so on purpose.
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or are_hidden:
        return None
    gpu = _gpu_by_driver()
    if gpu is None:
        return None

    if torch.version.cuda is None:
        return (
            f"The {gpu} is not used, because this build of torch has no CUDA. "
            f"Install one that has, from {_TORCH_BUILDS}"
        )
    return (
        f"The {gpu} is not used, because torch cannot start CUDA {torch.version.cuda} on it. "
        f"Update the driver, or install a torch for an earlier CUDA from {_TORCH_BUILDS}"
    )


def start_device(device: torch.device) -> None:
    """Make sure that a job can run on the device. Raise, with the remedy, if it cannot."""
    if device.type != "cuda":
        return

    # torch sends some of its own operations to Triton, which could only raise without a compiler.
    native_kernels = getattr(torch.backends, "python_native", None)
    if native_kernels and not c_compiler() and "triton" in native_kernels.available_dsls:
        native_kernels.triton.enabled = False

    # A GPU that is too new or too old for this build of torch looks usable until its first kernel.
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise UserError(
            f"torch cannot run on {device}: {first_line(error)} If no other job is holding it, "
            f"install a torch for this GPU from {_TORCH_BUILDS}, or give --device cpu."
        ) from error


def _gpu_by_driver() -> str | None:
    """Return the first GPU that NVIDIA's driver knows, as in "NVIDIA T4 (driver 470.82)"."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None

    name, _, driver = listing.stdout.partition("\n")[0].rpartition(", ")
    return f"{name} (driver {driver})" if name else None
