"""`train --dry-run`: steps, tokens, memory, disk and hours, with no weights loaded and nothing written."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from video_opd.backends.routing import route
from video_opd.data.loading import measure_durations
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.devices import pick_device, total_memory_gb
from video_opd.distributed.launch import processes
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.models.footprint import Footprint
from video_opd.training.batches import plan_round, steps_of_round
from video_opd.training.config import RunConfig
from video_opd.training.continuing import as_begun
from video_opd.training.dry_run.costs import disk_gb, gpu_named, hours
from video_opd.training.dry_run.memory import Job, Load, advice, gigabytes
from video_opd.training.held_out import read_rows
from video_opd.training.preparation import prepare
from video_opd.training.pseudo_labelling import stand_in_rows
from video_opd.training.request import TrainRequest
from video_opd.training.rounds import split_pool
from video_opd.training.vetting.vet import split_labels

log = logging.getLogger(__name__)

_VIDEOS_OPENED = 100
_USUAL_GPU_GB = 85.0  # 80 GiB


def estimate_run(
    request: TrainRequest,
    gpus: int | None = None,
    gpu_gb: float | None = None,
    gpu: str | None = None,
) -> dict[str, Any]:
    """For this machine, or with any of the last three for another. A `gpu`'s name also gives the hours."""
    named = gpu_named(gpu) if gpu else None
    gpu_gb = gpu_gb or (named and named.gb)
    guessed = stand_in_rows(request.given_config)
    rows = request.rows or read_rows(request.config, guessed)
    prepared = prepare(as_begun(request.config), rows)
    if prepared.student.training_window:
        prepared = prepared.in_windows(measure_durations(prepared.samples), {})
    config, student, samples = prepared.config, prepared.student, prepared.samples
    teachers = route(config.teachers, samples, student, prepared.model_options).local.values()
    shared_vocabulary(student, *teachers if config.pairs_tokenizers else ())
    steps, videos, answers = _work(samples, config)

    device = torch.device("cuda") if gpus or gpu_gb else pick_device(config.model.runtime.device)
    available = gpu_gb or total_memory_gb(device) or _USUAL_GPU_GB
    own, *others = (_load(samples, each) for each in (student, *teachers))
    labels = split_labels(samples, prepared.held_out, config)
    tuning_steps = labels.course.steps if labels else 0
    tunes_teachers = bool(tuning_steps) and any(not teacher.spec.thinking for teacher in teachers)
    answer_tokens = answers * student.spec.max_new_tokens
    job = Job(config, own, others, answer_tokens, device.type, gpus or processes(), tunes_teachers)
    parts, plan = gigabytes(job), config.curriculum
    fits = sum(parts.values()) <= available
    scored = (
        plan.rounds * len(group_by_video(samples))
        if plan.select and config.selection.measures
        else 0
    )
    checked = len(group_by_video(samples)) if config.checks_teacher else 0
    return {
        "plan": prepared.plan.to_json(),
        "steps": steps,
        "warm_up_steps": tuning_steps,
        "teacher_tuning_steps": tuning_steps if tunes_teachers else 0,
        "video_tokens": round(videos * own.mean),
        "scored_videos": scored,
        "checked_videos": checked,
        "upper_bounds": bool(
            plan.select or checked or guessed
        ),  # which videos are chosen is not known yet
        "longest_video_tokens": own.longest,
        "disk_gb": round(disk_gb(job, steps), 2),
        "gpu": gpu,
        "hours": named
        and round(
            hours(job, named, videos, scored, checked, tuning_steps * config.batches.batch_size), 2
        ),
        "device": job.device,
        "devices": job.devices,
        "gb": {name: round(gb, 2) for name, gb in parts.items()},
        "total_gb": round(sum(parts.values()), 2),
        "available_gb": round(available, 2),
        "fits": fits,
        "advice": None if fits else advice(job, available),
    }


def _load(samples: Sequence[Sample], source: ModelFiles) -> Load:
    """Unless every video is opened, one of them is taken to fill the budget."""
    prompt_builder, groups = source.prompt_builder, group_by_video(samples)
    full = prompt_builder.geometry.longest(prompt_builder.spec)
    opened = [
        tokens
        for group in groups[:: -(-len(groups) // _VIDEOS_OPENED)]
        if (tokens := prompt_builder.video_tokens(group))
    ]
    if not opened:
        log.warning(
            "No video was found, so each is taken to fill the token budget of %s.", source.name
        )
    most = max(opened if len(opened) == len(groups) else [*opened, full])
    return Load(
        Footprint.of(source),
        prompt_builder,
        fmean(opened or [full]),
        most + prompt_builder.text_tokens,
    )


def _work(samples: Sequence[Sample], config: RunConfig) -> tuple[int, int, int]:
    """Steps, passes over a video, and the most answers for one."""
    taken = [sample for sample in samples if sample.path] or list(samples)
    plan, method = config.curriculum, config.resolved_method
    kept = []
    if plan.select:
        pool = split_pool(taken, method)
        taken, kept = pool.candidates, pool.always_kept
    if plan.select:  # the most work is when the chosen samples are all about different videos
        largest = sorted(group_by_video(taken), key=len, reverse=True)[: plan.select]
        spare = [sample for group in largest for sample in group[1:]]
        taken = [group[0] for group in largest] + spare[
            : None if plan.other_queries else plan.select - len(largest)
        ]
    rounds = [
        plan_round(
            taken + kept,
            config.batches,
            method,
            steps_of_round(config.batches.steps, number, plan.rounds),
        )
        for number in range(1, plan.rounds + 1)
    ]
    videos = sum(round_.video_passes for round_ in rounds)
    answers = max(map(len, rounds[0].videos)) * (method.rollouts if method.is_on_policy else 1)
    return sum(round_.steps for round_ in rounds), videos, answers
