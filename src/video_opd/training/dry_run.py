"""`train --dry-run`: steps, tokens and memory, with no weights loaded and nothing written."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch

from video_opd.data.loading import durations
from video_opd.data.samples import Sample, by_video
from video_opd.devices import pick_device, pick_dtype, total_memory_gb
from video_opd.distributed.launch import processes
from video_opd.engine.session import LOGITS_AT_ONCE
from video_opd.models.footprint import Footprint
from video_opd.models.source import ModelSource, shared_vocabulary
from video_opd.objectives.presets import preset
from video_opd.teachers.routing import route
from video_opd.training.config import TrainConfig
from video_opd.training.preparation import in_use, is_paired, prepare
from video_opd.training.rounds import Round, split_pool
from video_opd.training.rows.bare import stand_ins

log = logging.getLogger(__name__)

_VIDEOS_OPENED = 100
_USUAL_GPU_GB = 85.0  # 80 GiB
_RUNTIME_GB = {"cpu": 0.7, "cuda": 1.5}  # Python with torch; CUDA's context and buffers
_WASTE = {"cpu": 0.15, "cuda": 0.05}  # what an allocator holds beyond the tensors, as a share


class Job(NamedTuple):
    """All that memory depends on."""

    config: TrainConfig
    student: Footprint
    teachers: list[tuple[Footprint, int]]  # each with its longest prompt
    tokens: int  # of the student's longest prompt
    pixels: int  # numbers for each of its tokens
    answer_tokens: int  # the most for one video
    device: str
    devices: int


def dry_run(config: TrainConfig, gpus: int | None = None, gpu_gb: float | None = None) -> dict[str, Any]:
    """For this machine, or with `gpus` or `gpu_gb` for another."""
    guessed = stand_ins(config)
    prepared = prepare(in_use(config), guessed)
    if prepared.student.training_window:
        prepared = prepared.in_windows(durations(prepared.samples), {})
    config, student, samples, _ = prepared
    teachers = route(config.teachers, samples, student, config.model).local.values()
    shared_vocabulary(student, *teachers if is_paired(config) else ())
    mean, longest = _prompt_tokens(samples, student)
    steps, videos, answers = _work(samples, config)

    device = torch.device("cuda") if gpus or gpu_gb else pick_device(config.model.runtime.device)
    available = gpu_gb or total_memory_gb(device) or _USUAL_GPU_GB
    job = Job(
        config,
        Footprint.of(student),
        [(Footprint.of(each), _prompt_tokens(samples, each)[1]) for each in teachers],
        longest,
        student.prompter.geometry.pixels_a_token,
        answers * student.spec.max_new_tokens,
        device.type,
        gpus or processes(),
    )
    parts = _gigabytes(job)
    fits, plan = sum(parts.values()) <= available, config.curriculum
    return {
        "steps": steps,
        "video_tokens": round(videos * mean),
        "scored_videos": plan.rounds * len(by_video(samples)) if plan.select and config.selection.measures else 0,
        "checked_videos": len(by_video(samples)) if config.checks_teacher else 0,
        "upper_bounds": bool(
            plan.select or config.checks_teacher or guessed
        ),  # which videos are chosen is not known yet
        "longest_video_tokens": longest,
        "device": job.device,
        "devices": job.devices,
        "gb": {name: round(gb, 2) for name, gb in parts.items()},
        "total_gb": round(sum(parts.values()), 2),
        "available_gb": round(available, 2),
        "fits": fits,
        "advice": None if fits else _advice(job, available),
    }


def _prompt_tokens(samples: Sequence[Sample], source: ModelSource) -> tuple[float, int]:
    """The mean and the most. Unless every video is opened, one of them is taken to fill the budget."""
    prompter, groups = source.prompter, by_video(samples)
    full = prompter.geometry.tokens(prompter.plan(1e4, (1280, 720)))
    opened = [
        tokens for group in groups[:: -(-len(groups) // _VIDEOS_OPENED)] if (tokens := prompter.video_tokens(group))
    ]
    if not opened:
        log.warning("No video was found, so each is taken to fill the token budget of %s.", source.name)
    return fmean(opened or [full]), max(opened if len(opened) == len(groups) else [*opened, full])


def _work(samples: Sequence[Sample], config: TrainConfig) -> tuple[int, int, int]:
    """Steps, passes over a video, and the most answers for one."""
    taken = [sample for sample in samples if sample.path] or list(samples)
    plan, method = config.curriculum, config.learning
    taken, kept = split_pool(taken, config) if plan.select else (taken, [])
    if plan.select:  # the most work is when the chosen samples are all about different videos
        largest = sorted(by_video(taken), key=len, reverse=True)[: plan.select]
        spare = [sample for group in largest for sample in group[1:]]
        taken = [group[0] for group in largest] + spare[: None if plan.other_queries else plan.select - len(largest)]
    rounds = [Round.over(taken + kept, number, config) for number in range(1, plan.rounds + 1)]
    videos = sum(round_.videos(config.batch_size) for round_ in rounds)
    answers = max(map(len, rounds[0].groups)) * (method.rollouts if method.needs("student answers") else 1)
    return sum(round_.steps for round_ in rounds), videos, answers


def _gigabytes(job: Job) -> dict[str, float]:
    config, student, devices = job.config, job.student, job.devices
    rank, runtime, teachers = config.memory.lora_rank, config.model.runtime, config.teachers
    size = pick_dtype(runtime.dtype, torch.device(job.device)).itemsize
    trained = rank * student.lora or student.language
    checkpointing = config.checkpoints_activations(job.device)
    weights = (student.weights + rank * student.lora) * size
    state = trained * (12 if size == 4 else 16)  # the gradient, AdamW's two moments, and for bf16 the master
    state += 4 * trained * bool(teachers.teacher_average)
    if config.memory.shard_student and devices > 1:
        state = (state + weights) // devices + trained * size

    def held(teacher: Footprint) -> float:
        layers = teacher.in_layers * (teachers.teacher_bits / 8 * 1.06 if teachers.teacher_bits else size)
        share = min(1, 1 / devices + 2 / teacher.layers) if teachers.shard_teacher else 1
        return layers * share + (teacher.weights - teacher.in_layers) * size

    others = job.teachers + [(student, job.tokens)] * config.learning.needs("reference")
    # The student's keys and values are copied once for sampling, and later have a gradient as large.
    kept = job.tokens * (student.activations(size, checkpointing) + student.keys_and_values(size))
    kept += sum(tokens * model.keys_and_values(size) for model, tokens in others)
    kept += (runtime.workers + 2) * job.tokens * job.pixels * (size + (job.device == "cpu"))
    # With no gradient, a layer holds about half as much at a time.
    one_layer = max(
        [job.tokens * student.layer_activations(size), *(n * m.layer_activations(size) // 2 for m, n in others)]
    )
    head = 6 * 4 * min(job.answer_tokens * student.vocabulary, LOGITS_AT_ONCE[job.device])
    head += 0 if rank else 2 * size * student.vocabulary * student.width  # gradients on their way
    parts = {
        "student": weights,
        "optimizer and gradient": state,
        "teachers": sum(held(model) for model, _ in job.teachers)
        + student.weights * size * config.learning.needs("reference"),
        "the longest video": kept + max(one_layer, head),
    }
    gigabytes = {name: value / 1e9 for name, value in parts.items()}
    return gigabytes | {"runtime": _RUNTIME_GB[job.device] + _WASTE[job.device] * sum(gigabytes.values())}


def _advice(job: Job, available: float) -> str:
    """Remedies from the mildest on, each on top of the last, until the job fits."""

    def changed(**settings: Any) -> Job:
        return job._replace(config=job.config.model_copy(update=settings))

    served = preset(job.config.method, dict(job.config), served=True)
    servable = not served.needs("teacher's vocabulary") and "kl" not in job.config.selection.measures
    was_sharded = job.config.teachers.shard_teacher
    remedies = {
        "--activation-checkpointing": lambda: changed(activation_checkpointing=True),
        "--shard-student": lambda: changed(shard_student=True),
        "--shard-teacher": lambda: changed(shard_teacher=not job.config.teachers.teacher_bits),
        "--lora-rank 32": lambda: changed(lora_rank=min(job.config.memory.lora_rank or 32, 32), shard_student=False),
        "--teacher-bits 8": lambda: changed(teacher_bits=8, shard_teacher=False),
        "--teacher-bits 4": lambda: changed(teacher_bits=4, shard_teacher=False),
        "a served teacher": lambda: job._replace(teachers=[]) if servable else job,
        "half the --video-tokens": lambda: job._replace(
            tokens=job.tokens // 2, teachers=[(m, n // 2) for m, n in job.teachers]
        ),
    }
    taken: list[str] = []
    for name, remedy in remedies.items():
        if sum(_gigabytes(remedy()).values()) < 0.99 * sum(_gigabytes(job).values()):
            job = remedy()
            taken = [earlier for earlier in taken if not _replaces(name, earlier)] + [name]
            if (total := sum(_gigabytes(job).values())) <= available:
                taken += ["--no-shard-teacher"] * (was_sharded and not job.config.teachers.shard_teacher)
                return f"With {', '.join(taken)} it takes about {total:.1f} GB."
    return "No setting makes it fit. Choose a smaller student, or a larger device."


def _replaces(later: str, earlier: str) -> bool:
    return all("teacher" in name for name in (later, earlier)) or (later, earlier) == (
        "--lora-rank 32",
        "--shard-student",
    )
