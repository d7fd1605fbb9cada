"""What a run holds in the memory of each device."""

import math
from dataclasses import dataclass, replace

from video_opd.engine.passes import MAX_PACK_TOKENS
from video_opd.engine.session import MAX_LOGITS
from video_opd.models.footprint import Footprint
from video_opd.training.dry_run.job import FP32_BYTES, Job, SizedModel
from video_opd.training.vetting.tuning import TEACHER_LORA_RANK

_RUNTIME_GB = {"cpu": 0.7, "cuda": 1.5}  # Python with torch; CUDA's context and buffers
_ALLOCATOR_OVERHEAD = {"cpu": 0.15, "cuda": 0.05}  # what it holds beyond the tensors, as a share
_QUANTISATION_OVERHEAD = 1.06  # for the scales that come with quantised weights
_LOGIT_COPIES = 6  # tensors of the logits' size that a loss and its gradient hold together


@dataclass(frozen=True)
class _StudentBytes:
    """The memory of the student itself, whatever the video."""

    weights: float
    training_state: float  # the gradient and the optimizer
    transient: float = 0  # what a backward pass holds only for a moment


def memory_gb(job: Job) -> dict[str, float]:
    """Return the GB that one device holds at the run's peak, by what they hold."""
    student = _student_bytes(job)
    longest_video = _video_bytes(job) + student.transient

    teachers = 0.0
    for teacher in job.teachers:
        teachers += _teacher_bytes(job, teacher.footprint)

    # A reference model is a frozen copy of the student, and is counted with the teachers.
    if job.config.resolved_method.needs_reference:
        teachers += job.student.footprint.weights * job.dtype_bytes

    bytes_by_part = {
        "student": student.weights,
        "optimizer and gradient": student.training_state,
        "teachers": teachers,
        "the longest video": longest_video,
    }
    if job.tunes_teachers and job.teachers:
        bytes_by_part["fine-tuning the teacher"] = _extra_bytes_for_tuning(job, longest_video)

    gb_by_part = {part: size / 1e9 for part, size in bytes_by_part.items()}
    overhead = _ALLOCATOR_OVERHEAD[job.device] * sum(gb_by_part.values())
    gb_by_part["runtime"] = _RUNTIME_GB[job.device] + overhead
    return gb_by_part


def total_gb(job: Job) -> float:
    """Return all the GB that one device holds at the run's peak."""
    return sum(memory_gb(job).values())


def _student_bytes(job: Job) -> _StudentBytes:
    if job.config.memory.shard_student and job.devices > 1:
        return _sharded_student_bytes(job)

    footprint = job.student.footprint
    weight_count = footprint.weights + job.config.memory.lora_rank * footprint.lora

    # Each trained weight has its gradient and AdamW's two moments, in fp32.
    fp32_copies = 3
    if job.dtype_bytes != FP32_BYTES:
        fp32_copies += 1  # the master weight
    if job.config.teachers.teacher_average:
        fp32_copies += 1  # the moving average

    return _StudentBytes(
        weights=weight_count * job.dtype_bytes,
        training_state=job.trained_weights * fp32_copies * FP32_BYTES,
    )


def _sharded_student_bytes(job: Job) -> _StudentBytes:
    """Return one device's part of a student whose layers FSDP divides among the devices."""
    footprint = job.student.footprint
    dtype_bytes = job.dtype_bytes
    trained_bytes = FP32_BYTES * job.trained_weights

    # Every device has all that is outside the layers: the embeddings, the head, the vision tower.
    unsharded = (footprint.weights - footprint.in_layers) * dtype_bytes

    # Two layers are whole at a time: the one that runs, and the one that is fetched ahead.
    layer_weights = footprint.in_layers / footprint.layers
    gathered_weights = 2 * layer_weights

    if job.config.memory.lora_rank:
        frozen_weights = footprint.in_layers / job.devices + gathered_weights
        return _StudentBytes(
            weights=unsharded + frozen_weights * dtype_bytes,
            # The LoRA's weights, their gradient and AdamW's two moments.
            training_state=4 * trained_bytes / job.devices,
        )

    # The gradient of the embeddings and the head adds up whole, in fp32.
    unsharded_gradient = FP32_BYTES * (footprint.language - footprint.in_layers)
    return _StudentBytes(
        weights=unsharded + trained_bytes / job.devices + gathered_weights * dtype_bytes,
        training_state=3 * trained_bytes / job.devices + unsharded_gradient,
        # A layer's gradient is there as it is made, and twice in fp32 as it is sent.
        transient=layer_weights * (dtype_bytes + 2 * FP32_BYTES),
    )


def _teacher_bytes(job: Job, footprint: Footprint) -> float:
    """Return the bytes of one teacher's weights on one device."""
    options = job.config.teachers
    dtype_bytes = job.dtype_bytes

    # Only the layers are quantised, and of a mixture's layers not the experts.
    bytes_per_weight: float = dtype_bytes
    if options.teacher_bits:
        bytes_per_weight = options.teacher_bits / 8 * _QUANTISATION_OVERHEAD
    dense_weights = footprint.in_layers - footprint.experts
    layer_bytes = dense_weights * bytes_per_weight + footprint.experts * dtype_bytes

    # A device holds its shard of every layer, and two whole layers at a time.
    if options.shard_teacher:
        share_held = 1 / job.devices + 2 / footprint.layers
        layer_bytes *= min(1, share_held)

    return layer_bytes + (footprint.weights - footprint.in_layers) * dtype_bytes


def _extra_bytes_for_tuning(job: Job, student_video_bytes: float) -> float:
    """Return what fine-tuning the teachers adds to the run's peak."""
    # Every teacher keeps its LoRA, but only one of them is tuned at a time.
    lora_weights = 0
    peak = 0.0
    for teacher in job.teachers:
        lora_weights += TEACHER_LORA_RANK * teacher.footprint.lora
        peak = max(peak, _tuning_bytes(job, teacher))

    # The tuning is over before the first step, so it can use the room of the student's video.
    return lora_weights * job.dtype_bytes + max(0.0, peak - student_video_bytes)


def _tuning_bytes(job: Job, teacher: SizedModel) -> float:
    """Return the bytes of a teacher's LoRA optimizer, and of its longest video's backward pass."""
    # Tuning is a run of its own, in which the teacher is the student.
    tuning = job.with_settings(lora_rank=TEACHER_LORA_RANK, shard_student=False)
    tuning = replace(tuning, student=teacher, teachers=[])
    return _student_bytes(tuning).training_state + _video_bytes(tuning)


def _video_bytes(job: Job) -> float:
    """Return the bytes that a step holds at its peak for the longest video, or a pack of videos."""
    job = _with_packed_prompts(job)
    frozen_models = list(job.teachers)
    if job.config.resolved_method.needs_reference:
        frozen_models.append(job.student)

    kept = _kept_bytes(job, frozen_models)
    return kept + _pixel_bytes(job) + _working_bytes(job, frozen_models)


def _with_packed_prompts(job: Job) -> Job:
    """Return the job with each model's longest prompt as long as its largest pack of videos."""
    models = [job.student, *job.teachers]
    videos_per_step = math.ceil(job.config.batches.batch_size / job.devices)
    videos_at_once = job.config.model.runtime.videos_at_once or videos_per_step
    max_videos = min(videos_per_step, videos_at_once)

    # The model with the longest prompts fills the budget first. Shorter videos fill what is left.
    longest_prompt = max(model.longest_prompt for model in models)
    videos_in_pack = max(1, min(max_videos, MAX_PACK_TOKENS / longest_prompt))

    packed = []
    for model in models:
        pack_tokens = round(videos_in_pack * model.longest_prompt)
        packed.append(replace(model, longest_prompt=pack_tokens))

    student, *teachers = packed
    return replace(job, student=student, teachers=teachers)


def _kept_bytes(job: Job, frozen_models: list[SizedModel]) -> float:
    """Return the bytes of the activations, keys and values that last until the backward pass."""
    footprint = job.student.footprint
    dtype_bytes = job.dtype_bytes
    activations = footprint.activations(dtype_bytes, checkpointing=job.checkpoints_activations)

    # The student's keys and values are copied for sampling, and later have a gradient as large.
    bytes_per_token = activations + footprint.keys_and_values(dtype_bytes)

    kept = job.student.longest_prompt * bytes_per_token
    for model in frozen_models:
        kept += model.longest_prompt * model.footprint.keys_and_values(dtype_bytes)
    return kept


def _pixel_bytes(job: Job) -> float:
    """Return the bytes of the frames of the videos that are in use, or are loaded ahead."""
    geometry = job.student.prompt_builder.geometry
    pixel_values = job.student.longest_prompt * geometry.pixel_values_per_token

    # On a CPU, the decoded frames are in the same memory, at one byte a value.
    bytes_per_value = job.dtype_bytes
    if job.device == "cpu":
        bytes_per_value += 1

    videos_held = job.config.model.runtime.workers + 2
    return videos_held * pixel_values * bytes_per_value


def _working_bytes(job: Job, frozen_models: list[SizedModel]) -> float:
    """Return the bytes of the largest single operation, which is one layer or the head."""
    footprint = job.student.footprint
    dtype_bytes = job.dtype_bytes

    layer_bytes = [job.student.longest_prompt * footprint.layer_activations(dtype_bytes)]
    for model in frozen_models:
        # With no gradient, a layer holds about half as much at a time.
        with_gradient = model.longest_prompt * model.footprint.layer_activations(dtype_bytes)
        layer_bytes.append(with_gradient // 2)

    logits = min(job.answer_tokens * footprint.vocabulary, MAX_LOGITS[job.device])
    head_bytes = _LOGIT_COPIES * FP32_BYTES * logits
    if not job.config.memory.lora_rank:
        # Two gradients of the head's weights are on their way to being added up.
        head_bytes += 2 * dtype_bytes * footprint.vocabulary * footprint.width

    return max(*layer_bytes, head_bytes)
