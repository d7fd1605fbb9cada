"""Finding the mildest settings with which a run fits into a device's memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from video_opd.objectives.presets import build_method
from video_opd.training.dry_run.job import Job
from video_opd.training.dry_run.memory import total_gb

_ADVISED_LORA_RANK = 32
_MAX_SHARE_LEFT = 0.99  # a remedy that saves less than 1% of the memory is not worth naming


@dataclass(frozen=True)
class _Remedy:
    """A change that may save memory."""

    name: str
    target: str  # what it shrinks; it replaces an earlier remedy for the same target
    apply: Callable[[Job], Job]


def memory_advice(job: Job, available_gb: float) -> str:
    """Return a sentence that names the settings which make the job fit, or says that none do."""
    began_with_sharded_teacher = job.config.teachers.shard_teacher
    names_by_target: dict[str, str] = {}  # of the remedies that have been applied, in order

    # Each remedy goes on top of those before it.
    for remedy in _REMEDIES:
        smaller_job = remedy.apply(job)
        needed_gb = total_gb(smaller_job)
        if needed_gb >= _MAX_SHARE_LEFT * total_gb(job):
            continue

        # It replaces an earlier remedy for its target: a teacher at 4 bits is no longer at 8.
        job = smaller_job
        names_by_target.pop(remedy.target, None)
        names_by_target[remedy.target] = remedy.name

        if needed_gb <= available_gb:
            names = list(names_by_target.values())

            # The user's own --shard-teacher would be refused beside --teacher-bits.
            if began_with_sharded_teacher and not job.config.teachers.shard_teacher:
                names.append("--no-shard-teacher")
            return f"With {', '.join(names)} it takes about {needed_gb:.1f} GB."

    return "No setting makes it fit. Choose a smaller student, or a larger device."


def _checkpoint_activations(job: Job) -> Job:
    return job.with_settings(activation_checkpointing=True)


def _shard_student(job: Job) -> Job:
    return job.with_settings(shard_student=True)


def _shard_teacher(job: Job) -> Job:
    # A quantised teacher cannot be sharded.
    return job.with_settings(shard_teacher=not job.config.teachers.teacher_bits)


def _train_lora(job: Job) -> Job:
    # A lower rank that the user has chosen stays.
    rank = min(job.config.memory.lora_rank or _ADVISED_LORA_RANK, _ADVISED_LORA_RANK)
    return job.with_settings(lora_rank=rank, shard_student=False)


def _quantise_teacher(job: Job, bits: int) -> Job:
    return job.with_settings(teacher_bits=bits, shard_teacher=False)


def _serve_teacher(job: Job) -> Job:
    """Return the job with no teacher in memory, unless it needs more than a server sends."""
    config = job.config
    context = replace(config.method_context, teacher_is_served=True)
    method = build_method(config.job.method, config.objective, context)

    # A server scores only the tokens that were written, and not the whole vocabulary.
    if method.needs_teacher_vocabulary or "kl" in config.selection.measures:
        return job
    return replace(job, teachers=[])


def _halve(job: Job, *settings: str) -> Job:
    """Return the job with half of each of these input limits, for every model."""
    teachers = [teacher.with_halved(settings) for teacher in job.teachers]
    student = job.student.with_halved(settings)
    return replace(job, student=student, teachers=teachers)


# The mildest come first. The first three change no result, and the last two show less of a video.
_REMEDIES = (
    _Remedy("--activation-checkpointing", "activations", _checkpoint_activations),
    _Remedy("--shard-student", "student", _shard_student),
    _Remedy("--shard-teacher", "teacher", _shard_teacher),
    _Remedy(f"--lora-rank {_ADVISED_LORA_RANK}", "student", _train_lora),
    _Remedy("--teacher-bits 8", "teacher", lambda job: _quantise_teacher(job, 8)),
    _Remedy("--teacher-bits 4", "teacher", lambda job: _quantise_teacher(job, 4)),
    _Remedy("a served teacher", "teacher", _serve_teacher),
    _Remedy("half the --video-tokens", "video", lambda job: _halve(job, "video_tokens")),
    _Remedy(
        "half the --video-tokens and --max-frames",
        "video",
        lambda job: _halve(job, "video_tokens", "max_frames"),
    ),
)
