"""The GPUs that a dry run can plan for. No torch."""

from dataclasses import dataclass

from video_opd.utils.errors import UserError


@dataclass(frozen=True)
class GpuSpec:
    """A GPU's figures, from its maker's data sheet."""

    gb: float
    teraflops: float  # dense, in bf16
    terabytes_per_second: float  # between its memory and its cores


GPUS = {
    "H200": GpuSpec(150, 989, 4.8),
    "H100": GpuSpec(85, 989, 3.35),
    "A100": GpuSpec(85, 312, 2.0),
    "L40S": GpuSpec(48, 362, 0.86),
    "L4": GpuSpec(24, 121, 0.3),
    "RTX4090": GpuSpec(25.7, 165, 1.0),
    "RTX3090": GpuSpec(25.7, 71, 0.94),
}


@dataclass(frozen=True)
class PlannedHardware:
    """What the user said of the machine to plan for. Whatever is None is as on this machine."""

    gpu_count: int | None
    gpu_gb: float | None
    gpu_name: str | None
    gpu_spec: GpuSpec | None


def gpu_named(name: str) -> GpuSpec:
    """Return a GPU's figures. Case and spaces do not matter, so "rtx 4090" is found."""
    key = name.upper().replace(" ", "")
    if key not in GPUS:
        raise UserError(
            f"--gpu is one of {', '.join(GPUS)}. For another, give the nearest, and its --gpu-gb."
        )
    return GPUS[key]
