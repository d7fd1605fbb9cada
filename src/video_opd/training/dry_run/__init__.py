"""`train --dry-run`: what a run would take, with no weights loaded and nothing written.

Importing this package loads no torch.
"""

from video_opd.training.dry_run.hardware import PlannedHardware, gpu_named
from video_opd.training.dry_run.records import DryRunReport
from video_opd.training.request import TrainRequest


def estimate_run(
    request: TrainRequest,
    gpus: int | None = None,
    gpu_gb: float | None = None,
    gpu: str | None = None,
) -> DryRunReport:
    """Return a run's steps, tokens, memory and disk space, and with a `gpu`'s name its hours.

    The estimate is for this machine, unless `gpus`, `gpu_gb` or `gpu` describes another.
    """
    gpu_spec = None
    if gpu:
        gpu_spec = gpu_named(gpu)
        gpu_gb = gpu_gb or gpu_spec.gb
    hardware = PlannedHardware(gpus, gpu_gb, gpu, gpu_spec)

    # This loads torch, which a mistake in the GPU's name should not wait for.
    from video_opd.training.dry_run.estimate import estimate_on

    return estimate_on(hardware, request)
