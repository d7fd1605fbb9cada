"""What a run takes of the disk, and of a GPU's time."""

from typing import NamedTuple

from video_opd.training.dry_run.memory import Job, Load
from video_opd.utils.errors import UserError


class Gpu(NamedTuple):
    """From its maker's data sheet."""

    gb: float
    teraflops: float  # dense, in bf16
    terabytes_a_second: float


GPUS = {
    "H200": Gpu(150, 989, 4.8),
    "H100": Gpu(85, 989, 3.35),
    "A100": Gpu(85, 312, 2.0),
    "L40S": Gpu(48, 362, 0.86),
    "L4": Gpu(24, 121, 0.3),
    "RTX4090": Gpu(25.7, 165, 1.0),
    "RTX3090": Gpu(25.7, 71, 0.94),
}
_REACHED = 0.45  # of the sheet's figures
_PASSES = 8  # for an answer in a format whose words are drafted


def gpu_named(name: str) -> Gpu:
    if not (gpu := GPUS.get(name.upper().replace(" ", ""))):
        raise UserError(
            f"--gpu is one of {', '.join(GPUS)}. For another, give the nearest, and its --gpu-gb."
        )
    return gpu


def disk_gb(job: Job, steps: int) -> float:
    """The model, and the checkpoints that are kept with one more that is being written."""
    output, model = job.config.output, job.student.size.weights * job.bytes
    state = job.trained * (12 + 4 * bool(job.config.teachers.teacher_average))
    checkpoints = min((output.keep_checkpoints or steps) + 1, -(-steps // (output.save_every or 1)))
    return (model * (1 + job.config.validation.validates) + checkpoints * (model + state)) / 1e9


def hours(job: Job, gpu: Gpu, trained: int, scored: int, checked: int, tuned: int) -> float:
    """From the arithmetic for so many videos. It leaves out loading, validation, exchanges, and a wait for frames."""
    config = job.config

    def read(model: Load, passes: int = 1) -> float:
        size, tokens = model.size, model.mean
        each = 2 * size.tower + passes * 2 * (size.active + size.layers * size.queries * tokens)
        return tokens * each / (_REACHED * gpu.teraflops * 1e12)

    def write(model: Load) -> float:
        passes = (
            model.prompt_builder.spec.max_new_tokens / 2
            if model.prompt_builder.spec.thinking
            else _PASSES
        )
        return passes * model.size.active * job.bytes / (_REACHED * gpu.terabytes_a_second * 1e12)

    teacher_reads = max((read(each) for each in job.teachers), default=0.0)
    teacher_answers = teacher_reads + max(map(write, job.teachers), default=0.0)
    step = read(
        job.student,
        (2 if config.memory.lora_rank else 3) + config.memory.checkpoints_activations(job.device),
    )
    step += write(job.student) * config.resolved_method.is_on_policy
    step += (
        teacher_reads * config.resolved_method.needs_teacher_scores
        + read(job.student) * config.resolved_method.needs_reference
    )
    scoring = read(job.student) + write(job.student) + teacher_answers
    tuning = step + teacher_reads * (2 + config.memory.checkpoints_activations(job.device))
    seconds = trained * step + scored * scoring + checked * 2 * teacher_answers + tuned * tuning
    return seconds / job.devices / 3600
