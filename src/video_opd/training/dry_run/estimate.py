"""Preparing a run as `train` would, and putting the estimates for it together."""

import torch

from video_opd.backends.routing import route
from video_opd.data.loading import measure_durations
from video_opd.data.samples import Sample
from video_opd.distributed.devices import pick_device, total_memory_gb
from video_opd.distributed.launch import processes
from video_opd.inference.model_set import announce_models
from video_opd.models.files import ModelFiles, shared_vocabulary
from video_opd.training.continuing import as_begun
from video_opd.training.dry_run.advice import memory_advice
from video_opd.training.dry_run.costs import disk_gb, gpu_hours
from video_opd.training.dry_run.hardware import PlannedHardware
from video_opd.training.dry_run.job import Job, measure_model
from video_opd.training.dry_run.memory import memory_gb
from video_opd.training.dry_run.records import DryRunReport
from video_opd.training.dry_run.workload import Workload, count_work
from video_opd.training.held_out import read_rows
from video_opd.training.preparation import PreparedRun, prepare
from video_opd.training.pseudo_labelling import stand_in_rows
from video_opd.training.request import TrainRequest

_USUAL_GPU_GB = 85.0  # 80 GiB, for a GPU that is neither in this machine nor described


def estimate_on(hardware: PlannedHardware, request: TrainRequest) -> DryRunReport:
    """Return what the requested run would take on this hardware."""
    # Where the teacher has yet to write the labels, made-up rows take their place.
    stand_ins = stand_in_rows(request.given_config)
    run = _prepare_run(request, stand_ins)
    teachers = _open_local_teachers(run)
    work = count_work(run)

    # A user who describes GPUs is planning for them, whatever this machine has.
    if hardware.gpu_count or hardware.gpu_gb:
        device = torch.device("cuda")
    else:
        device = pick_device(run.config.model.runtime.device)
    available_gb = hardware.gpu_gb or total_memory_gb(device) or _USUAL_GPU_GB
    device_count = hardware.gpu_count or processes()
    job = _make_job(run, teachers, work, device.type, device_count)

    gb_by_part = memory_gb(job)
    needed_gb = sum(gb_by_part.values())
    fits = needed_gb <= available_gb

    hours = None
    if hardware.gpu_spec:
        hours = round(gpu_hours(job, hardware.gpu_spec, work), 2)

    # In these cases the models' answers will decide which videos are trained on.
    are_upper_bounds = bool(run.config.curriculum.select or work.checked_videos or stand_ins)

    rounded_gb = {}
    for part, gb in gb_by_part.items():
        rounded_gb[part] = round(gb, 2)

    return DryRunReport(
        plan=run.plan.to_json(),
        steps=work.steps,
        warm_up_steps=work.warm_up_steps,
        teacher_tuning_steps=work.warm_up_steps if job.tunes_teachers else 0,
        video_tokens=round(work.trained_videos * job.student.mean_video_tokens),
        scored_videos=work.scored_videos,
        checked_videos=work.checked_videos,
        upper_bounds=are_upper_bounds,
        longest_video_tokens=job.student.longest_prompt,
        disk_gb=round(disk_gb(job, work.steps), 2),
        gpu=hardware.gpu_name,
        hours=hours,
        device=job.device,
        devices=job.devices,
        gb=rounded_gb,
        total_gb=round(needed_gb, 2),
        available_gb=round(available_gb, 2),
        fits=fits,
        advice=None if fits else memory_advice(job, available_gb),
    )


def _prepare_run(request: TrainRequest, stand_ins: list[Sample] | None) -> PreparedRun:
    rows = request.rows or read_rows(request.config, stand_ins)
    run = prepare(as_begun(request.config), rows, are_stand_ins=stand_ins is not None)
    if not run.student.training_window:
        return run

    # Validation is not estimated, so the held-out videos need not be opened.
    return run.in_windows(measure_durations(run.samples), {})


def _open_local_teachers(run: PreparedRun) -> list[ModelFiles]:
    """Return the teachers that the run would load, after raising if their tokenizers do not fit."""
    profiles = run.provenance.teachers
    routes = route(run.config.teachers, run.samples, run.student, run.model_options, profiles)
    teachers = list(routes.local.values())
    paired = run.config.pairs_tokenizers
    announce_models(run.student, teachers, paired=paired)

    scoring_teachers = teachers if paired else []
    shared_vocabulary(run.student, *scoring_teachers)
    return teachers


def _make_job(
    run: PreparedRun, teachers: list[ModelFiles], work: Workload, device: str, devices: int
) -> Job:
    student = measure_model(run.student, run.samples)

    sized_teachers = []
    has_tunable_teacher = False
    for teacher in teachers:
        sized_teachers.append(measure_model(teacher, run.samples))

        # Labels hold no reasoning, so a teacher that reasons is not fine-tuned on them.
        if not teacher.spec.thinking:
            has_tunable_teacher = True

    return Job(
        config=run.config,
        student=student,
        teachers=sized_teachers,
        answer_tokens=work.max_answers * run.student.spec.max_new_tokens,
        device=device,
        devices=devices,
        tunes_teachers=bool(work.warm_up_steps) and has_tunable_teacher,
    )
