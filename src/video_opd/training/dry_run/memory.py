"""What a run holds on each device, and the mildest settings that make it fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from video_opd.distributed.devices import pick_dtype
from video_opd.engine.session import LOGITS_AT_ONCE
from video_opd.models.footprint import Footprint
from video_opd.objectives.presets import build_method
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.training.config import RunConfig
from video_opd.training.vetting.tuning import TEACHER_LORA_RANK

_RUNTIME_GB = {"cpu": 0.7, "cuda": 1.5}  # Python with torch; CUDA's context and buffers
_WASTE = {"cpu": 0.15, "cuda": 0.05}  # what an allocator holds beyond the tensors, as a share


class Load(NamedTuple):
    """A model, and the tokens of its prompts."""

    size: Footprint
    prompt_builder: PromptBuilder
    mean: float
    longest: int

    def with_half(self, *settings: str) -> "Load":
        """Each group of frames has its time in text, however small the frames get."""
        spec = self.prompt_builder.spec
        half = spec.model_copy(update={name: max(1, getattr(spec, name) // 2) for name in settings})
        return self._replace(
            longest=min(
                self.longest,
                self.prompt_builder.geometry.longest(half) + self.prompt_builder.text_tokens,
            )
        )


class Job(NamedTuple):
    """All that memory and time depend on."""

    config: RunConfig
    student: Load
    teachers: list[Load]
    answer_tokens: int  # the most for one video
    device: str
    devices: int
    tunes_teachers: bool = False

    @property
    def bytes(self) -> int:
        """Of a number."""
        return pick_dtype(self.config.model.runtime.dtype, torch.device(self.device)).itemsize

    @property
    def trained(self) -> int:
        return self.config.memory.lora_rank * self.student.size.lora or self.student.size.language


def gigabytes(job: Job) -> dict[str, float]:
    weights, state, in_passing = _student(job)
    reference = job.student.size.weights * job.bytes * job.config.resolved_method.needs_reference
    parts = {
        "student": weights,
        "optimizer and gradient": state,
        "teachers": sum(_teacher(job, each.size) for each in job.teachers) + reference,
        "the longest video": _video(job) + in_passing,
    }
    if job.tunes_teachers and job.teachers:
        # It is over before the first step, so its video takes the room of the student's.
        peak = max(_tuning(job, teacher) for teacher in job.teachers)
        loras = sum(TEACHER_LORA_RANK * teacher.size.lora for teacher in job.teachers) * job.bytes
        parts["fine-tuning the teacher"] = loras + max(0.0, peak - parts["the longest video"])
    found = {name: value / 1e9 for name, value in parts.items()}
    return found | {"runtime": _RUNTIME_GB[job.device] + _WASTE[job.device] * sum(found.values())}


def _student(job: Job) -> tuple[float, float, float]:
    """The bytes of its weights, of what training adds to them, and of what a backward pass holds for a moment."""
    config, student, size, trained = job.config, job.student.size, job.bytes, job.trained
    weights = (student.weights + config.memory.lora_rank * student.lora) * size
    if not (config.memory.shard_student and job.devices > 1):
        # The gradient, AdamW's two moments, and for bf16 the master.
        return (
            weights,
            trained * ((12 if size == 4 else 16) + 4 * bool(config.teachers.teacher_average)),
            0,
        )
    whole, layer = (student.weights - student.in_layers) * size, student.in_layers / student.layers
    if config.memory.lora_rank:
        return (
            whole + (student.in_layers / job.devices + 2 * layer) * size,
            16 * trained / job.devices,
            0,
        )
    # The ends' gradient adds up whole, in fp32. A layer's is there as it is made, and in fp32 as it is sent.
    state = 12 * trained / job.devices + 4 * (student.language - student.in_layers)
    return whole + 4 * trained / job.devices + 2 * layer * size, state, layer * (size + 2 * 4)


def _teacher(job: Job, teacher: Footprint) -> float:
    options = job.config.teachers
    each = options.teacher_bits / 8 * 1.06 if options.teacher_bits else job.bytes
    layers = (teacher.in_layers - teacher.experts) * each + teacher.experts * job.bytes
    share = min(1, 1 / job.devices + 2 / teacher.layers) if options.shard_teacher else 1
    return layers * share + (teacher.weights - teacher.in_layers) * job.bytes


def _tuning(job: Job, teacher: Load) -> float:
    """Return the bytes of a teacher's LoRA optimizer and of its longest video's backward pass."""
    memory = {"lora_rank": TEACHER_LORA_RANK, "shard_student": False}
    as_student = job._replace(
        config=job.config.with_changes(**memory), student=teacher, teachers=[]
    )
    _, optimizer_bytes, _ = _student(as_student)
    return optimizer_bytes + _video(as_student)


def _video(job: Job) -> float:
    config, student, tokens, size = job.config, job.student.size, job.student.longest, job.bytes
    others = job.teachers + [job.student] * config.resolved_method.needs_reference
    # The student's keys and values are copied for sampling, and later have a gradient as large. A GPU keeps the copy.
    copies = (1 + (job.device == "cuda")) * student.keys_and_values(size)
    kept = tokens * (
        student.activations(size, checkpointing=config.memory.checkpoints_activations(job.device))
        + copies
    )
    kept += sum(each.longest * each.size.keys_and_values(size) for each in others)
    pixels = (
        tokens
        * job.student.prompt_builder.geometry.pixel_values_per_token
        * (size + (job.device == "cpu"))
    )
    # With no gradient, a layer holds about half as much at a time.
    layers = [
        tokens * student.layer_activations(size),
        *(m.longest * m.size.layer_activations(size) // 2 for m in others),
    ]
    head = 6 * 4 * min(job.answer_tokens * student.vocabulary, LOGITS_AT_ONCE[job.device])
    head += (
        0 if config.memory.lora_rank else 2 * size * student.vocabulary * student.width
    )  # gradients on their way
    return kept + (config.model.runtime.workers + 2) * pixels + max(*layers, head)


def advice(job: Job, available: float) -> str:
    """Remedies from the mildest on, each on top of the last, until the job fits."""

    def changed(**settings: Any) -> Job:
        return job._replace(config=job.config.with_changes(**settings))

    def halved(*settings: str) -> Job:
        student, *teachers = (each.with_half(*settings) for each in (job.student, *job.teachers))
        return job._replace(student=student, teachers=teachers)

    served = build_method(
        job.config.job.method,
        job.config.objective,
        replace(job.config.method_context, teacher_is_served=True),
    )
    servable = not served.needs_teacher_vocabulary and "kl" not in job.config.selection.measures
    was_sharded = job.config.teachers.shard_teacher
    remedies = {
        "--activation-checkpointing": lambda: changed(activation_checkpointing=True),
        "--shard-student": lambda: changed(shard_student=True),
        "--shard-teacher": lambda: changed(shard_teacher=not job.config.teachers.teacher_bits),
        "--lora-rank 32": lambda: changed(
            lora_rank=min(job.config.memory.lora_rank or 32, 32), shard_student=False
        ),
        "--teacher-bits 8": lambda: changed(teacher_bits=8, shard_teacher=False),
        "--teacher-bits 4": lambda: changed(teacher_bits=4, shard_teacher=False),
        "a served teacher": lambda: job._replace(teachers=[]) if servable else job,
        "half the --video-tokens": lambda: halved("video_tokens"),
        "half the --video-tokens and --max-frames": lambda: halved("video_tokens", "max_frames"),
    }
    taken: list[str] = []
    for name, remedy in remedies.items():
        if sum(gigabytes(remedy()).values()) < 0.99 * sum(gigabytes(job).values()):
            job = remedy()
            taken = [earlier for earlier in taken if not _replaces(name, earlier)] + [name]
            if (total := sum(gigabytes(job).values())) <= available:
                taken += ["--no-shard-teacher"] * (
                    was_sharded and not job.config.teachers.shard_teacher
                )
                return f"With {', '.join(taken)} it takes about {total:.1f} GB."
    return "No setting makes it fit. Choose a smaller student, or a larger device."


def _replaces(later: str, earlier: str) -> bool:
    are_alike = any(word in later and word in earlier for word in ("teacher", "half"))
    return are_alike or (later, earlier) == ("--lora-rank 32", "--shard-student")
