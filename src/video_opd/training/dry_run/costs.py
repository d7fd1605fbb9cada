"""What a run takes of the disk, and of a GPU's time."""

import math

from video_opd.training.dry_run.hardware import GpuSpec
from video_opd.training.dry_run.job import FP32_BYTES, Job, SizedModel
from video_opd.training.dry_run.workload import Workload

_UTILISATION = 0.45  # the share of a data sheet's figures that a run reaches
_PASSES_PER_ANSWER = 8  # for an answer in a format whose fixed words are drafted


def disk_gb(job: Job, steps: int) -> float:
    """Return the most GB that the run's folder holds: its model and its checkpoints."""
    output = job.config.output
    model_bytes = job.student.footprint.weights * job.dtype_bytes

    # A checkpoint adds each trained weight and AdamW's two moments, and any moving average.
    fp32_copies = 4 if job.config.teachers.teacher_average else 3
    checkpoint_bytes = model_bytes + job.trained_weights * fp32_copies * FP32_BYTES

    # Beside the checkpoints that are kept, one more is there while it is being written.
    max_held = (output.keep_checkpoints or steps) + 1
    written = math.ceil(steps / (output.save_every or 1))
    checkpoints = min(max_held, written)

    # A validated run writes a better model before it removes the last best one.
    models = 2 if job.config.validation.validates else 1
    return (models * model_bytes + checkpoints * checkpoint_bytes) / 1e9


def gpu_hours(job: Job, gpu: GpuSpec, work: Workload) -> float:
    """Return the hours that the run's arithmetic takes, shared among the job's GPUs.

    This leaves out loading, validation, alignment, exchanges between GPUs, and waiting for frames.
    """
    # All times are in seconds for one video. With several teachers, the slowest counts.
    teacher_prefill = 0.0
    teacher_decoding = 0.0
    for teacher in job.teachers:
        teacher_prefill = max(teacher_prefill, _prefill_seconds(teacher, gpu))
        teacher_decoding = max(teacher_decoding, _decoding_seconds(job, teacher, gpu))
    teacher_answer = teacher_prefill + teacher_decoding

    student_prefill = _prefill_seconds(job.student, gpu)
    student_decoding = _decoding_seconds(job, job.student, gpu)
    student_answer = student_prefill + student_decoding

    training = _training_seconds(job, gpu, teacher_prefill)
    scoring = student_answer + teacher_answer

    # A warm-up step trains the student, and a LoRA of the teacher too.
    warm_up = training + teacher_prefill * _passes_per_update(job, trains_lora=True)
    warm_up_videos = work.warm_up_steps * job.config.batches.batch_size

    # The check shows the teacher each video twice: as it is, and shifted in time.
    seconds = (
        work.trained_videos * training
        + work.scored_videos * scoring
        + work.checked_videos * 2 * teacher_answer
        + warm_up_videos * warm_up
    )
    return seconds / job.devices / 3600


def _training_seconds(job: Job, gpu: GpuSpec, teacher_prefill: float) -> float:
    """Return the seconds that a training step spends on one video."""
    method = job.config.resolved_method
    passes = _passes_per_update(job, trains_lora=bool(job.config.memory.lora_rank))

    student_seconds = _prefill_seconds(job.student, gpu, passes)
    if method.is_on_policy:
        student_seconds += _decoding_seconds(job, job.student, gpu)

    frozen_seconds = 0.0
    if method.needs_teacher_scores:
        frozen_seconds += teacher_prefill
    if method.needs_reference:
        frozen_seconds += _prefill_seconds(job.student, gpu)
    return student_seconds + frozen_seconds


def _passes_per_update(job: Job, *, trains_lora: bool) -> int:
    """Return the cost of a forward and a backward pass together, in forward passes."""
    # The activations' gradient costs one pass, and the weights' another, which a LoRA spares.
    passes = 2 if trains_lora else 3
    if job.checkpoints_activations:
        passes += 1
    return passes


def _prefill_seconds(model: SizedModel, gpu: GpuSpec, passes: int = 1) -> float:
    """Return the seconds of some passes over a mean video. The GPU's arithmetic limits these."""
    footprint = model.footprint
    tokens = model.mean_video_tokens

    # A token meets each weight in a multiplication and an addition, so in two operations. The
    # vision tower is frozen, and so runs only once.
    attention = footprint.layers * footprint.queries * tokens
    tower_flops = 2 * footprint.tower
    language_flops = passes * 2 * (footprint.active + attention)

    flops_per_second = _UTILISATION * gpu.teraflops * 1e12
    return tokens * (tower_flops + language_flops) / flops_per_second


def _decoding_seconds(job: Job, model: SizedModel, gpu: GpuSpec) -> float:
    """Return the seconds of writing a video's answers. The speed of the memory limits these."""
    spec = model.prompt_builder.spec

    # Reasoning cannot be drafted, and is taken to fill half of the tokens that it may.
    passes: float = _PASSES_PER_ANSWER
    if spec.thinking:
        passes = spec.max_new_tokens / 2

    bytes_read = passes * model.footprint.active * job.dtype_bytes
    bytes_per_second = _UTILISATION * gpu.terabytes_per_second * 1e12
    return bytes_read / bytes_per_second
