"""`train`: the quick checks first, then the slow loading, then the loop."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from video_opd.config.groups import is_url
from video_opd.data.loading import FailureTracker, measure_durations
from video_opd.data.plan import describe_plan
from video_opd.data.readers import data_paths
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, pick_device
from video_opd.distributed.videos import attach_fingerprints
from video_opd.inference.model_set import ModelSet, load_model_set
from video_opd.models.files import weights_hash
from video_opd.models.model import Model
from video_opd.models.tuning import make_trainable
from video_opd.objectives.presets import settings_of
from video_opd.storage.schemas import RUN_SUMMARY
from video_opd.training.checkpoints import load_latest, load_start
from video_opd.training.config import TrainConfig
from video_opd.training.continuing import as_begun, check_start, has_new_length
from video_opd.training.ema import EmaTeacher
from video_opd.training.held_out import warn_of_leaks
from video_opd.training.optimizer import Optimizer, default_learning_rate
from video_opd.training.preparation import Prepared, configured, in_use, is_paired, prepare
from video_opd.training.pseudo_labelling import label_videos
from video_opd.training.resume import Inputs, admit, admit_servers
from video_opd.training.rounds import rounds
from video_opd.training.run_folder import RunFolder
from video_opd.training.teacher_check import check_run, teaches_labelled
from video_opd.training.trackers import check_trackers, trackers
from video_opd.training.trainer import Loop
from video_opd.training.vetting.tuning import add_lora
from video_opd.training.vetting.vet import split_labels
from video_opd.utils import signals
from video_opd.utils.files import lock_dir

log = logging.getLogger(__name__)


OnStep = Callable[[dict[str, Any]], object]


def train(config: Any = None, *, on_step: OnStep | None = None, **settings: Any) -> dict[str, Any]:
    """Trains a student, and returns what it writes to summary.json: `model` is the folder to load.

    `config` is a `TrainConfig`, a mapping, a YAML file or a recipe's name, and keywords change it. `on_step` gets
    each step's metrics. After a stop, the same call goes on. Under torchrun, every process makes it.
    """
    config = configured(config, settings)
    given, config = config, in_use(config)
    check_trackers(config)
    with world.process_group(pick_device(config.model.runtime.device)):
        world.warn_of_waste(
            config.batches.batch_size, config.memory.shard_student or config.teachers.shard_teacher
        )
        if config.labels_itself:
            label_videos(given, prepare)
        job = prepare(as_begun(config))
        config, bad, folder = (
            job.config,
            FailureTracker(group_by_video(job.samples)),
            RunFolder(config.out),
        )
        with world.rank0_context(lock_dir(config.out)):
            inputs = _admit(job)
            longer = world.run_on_rank0_and_broadcast(
                lambda: folder.has_steps() and has_new_length(folder, config)
            )
            if world.run_on_rank0_and_broadcast(folder.summary.exists) and not longer:
                log.info(
                    "The run in %s has already finished. With more --steps, it goes on.", config.out
                )
            else:
                with explain_out_of_memory(
                    "the weights and their optimizer", "Train a LoRA with --lora-rank, or shard"
                ):
                    _run(job, inputs, bad, on_step)
            return RUN_SUMMARY.with_version(
                world.run_on_rank0_and_broadcast(RUN_SUMMARY.read, folder.summary)
                | {"model": str(folder.model)}
            )


def vet(config: TrainConfig) -> None:
    """Raises what `train` would before it loads any weights, and writes nothing."""
    job = prepare(as_begun(config))
    for name in (name for name in (config.student, *config.teachers.names) if not is_url(name)):
        weights_hash(name)
    if config.out.exists():
        _admit(job)


def _admit(job: Prepared) -> Inputs:
    attach_fingerprints(job.samples)
    attach_fingerprints(job.held_out)
    warn_of_leaks(job.samples, job.held_out)
    return world.run_on_rank0_and_broadcast(
        admit, RunFolder(job.config.out), job.config, job.samples, job.held_out
    )


def _run(job: Prepared, inputs: Inputs, bad: FailureTracker, on_step: OnStep | None) -> None:
    config, folder = job.config, RunFolder(job.config.out)
    log.info("%s", describe_plan(job.plan.to_json()))
    beside = next((file.parent for file in data_paths(config.data)), Path())
    data_hash = inputs.restore(job.samples, job.held_out, config.videos or beside)
    if config.continue_from and not world.run_on_rank0_and_broadcast(folder.checkpoints):
        world.run_on_rank0_and_broadcast(check_start, config)
    if job.student.training_window:
        known = inputs.durations or (
            world.run_on_rank0_and_broadcast(measure_durations, job.samples),
            world.run_on_rank0_and_broadcast(measure_durations, job.held_out),
        )
        job, inputs = job.in_windows(*known), inputs._replace(measure_durations=known)
    samples, validation = job.samples, job.validation
    taught = samples + (validation.samples if validation and validation.measures_kl else [])
    if not teaches_labelled(config):  # so they need no expert
        taught = [s for s in samples if not s.labelled] + taught[len(samples) :] or samples
    how = {"reference": config.learning.needs("reference"), "shard_student": config.shard_student}
    prepare_teacher = (
        partial(add_lora, config=config) if split_labels(samples, job.held_out, config) else None
    )
    models = load_model_set(
        job.student,
        config.teachers,
        job.teacher_options,
        taught,
        **how,
        paired=is_paired(config),
        prepare_teacher=prepare_teacher,
    )
    student = models.trainable_student
    defaults = _defaults(config, student)
    _warn_of_sets(models, samples, config)
    teachers = {model.name: model.cache_settings() for model in models.teachers}
    record = defaults | {
        "student": student.cache_settings(),
        "teachers": teachers,
        "data_hash": data_hash,
    }
    record["plan"] = job.plan.to_json()
    record["planned"] = {name: getattr(config, name) for name in job.planned}
    world.run_on_rank0_and_broadcast(admit_servers, folder, teachers)
    world.run_on_rank0_and_broadcast(folder.begin, config, record, inputs._asdict())
    config = config.model_copy(update=defaults)

    optimizer = _make_optimizer(models, config)
    state = load_latest(folder, optimizer)
    if state.step:
        log.info("Going on after step %d.", state.step)
    elif config.continue_from:
        state = load_start(RunFolder(config.continue_from), optimizer)
        if not validation:
            log.info("This run has no validation. For one, give --val-data or --val-share.")

    checked = check_run(models, optimizer, job._replace(config=config), state.step, bad)

    if config.select and checked.rules_out_every_teacher:
        log.info("With no teacher there is nothing to select by, so the run trains on all samples.")
        config = config.model_copy(update={"select": None, "rounds": 1})

    logged = state.step - bool(state.unlogged)
    world.run_on_rank0_and_broadcast(folder.rewind, state.step, logged)
    with (
        world.rank0_context(trackers(config, logged + 1, on_step)) as track,
        signals.defer_signals(),
    ):
        loop = Loop(
            models,
            optimizer,
            bad,
            validation,
            folder,
            state,
            track,
            config,
            job.start,
            checked.report,
        )
        outcome = loop.run(
            rounds(models, checked.samples, config, bad, folder, state), checked.warm_weights
        )
        saved = world.run_on_rank0_and_broadcast(folder.model_hash)
        world.run_on_rank0(
            RUN_SUMMARY.write,
            folder.summary,
            {"model": str(folder.model), **outcome, "model_hash": saved},
        )


def _make_optimizer(models: ModelSet, config: TrainConfig) -> Optimizer:
    """Make the student trainable, and a teacher that is its moving average too."""
    student, memory = models.trainable_student, config.memory
    torch.manual_seed(config.sampling.seed)
    make_trainable(
        student, memory.lora_rank, memory.lora_alpha or 0, bool(memory.activation_checkpointing)
    )

    weights = f"{sum(p.numel() for p in student.trainable):,} {'LoRA weights' if memory.lora_rank else 'weights'}"
    precision, path = (
        str(student.dtype).removeprefix("torch."),
        "fast" if student.family else "plain",
    )
    where = world.describe(student.device)
    log.info(
        "Training %s with %s (%s, %s, %s path).", weights, config.method, where, precision, path
    )

    average = None
    if config.teacher_average and isinstance(models.teacher, Model):
        make_trainable(models.teacher, memory.lora_rank, memory.lora_alpha or 0, False)
        average = EmaTeacher(models.teacher, student, config.teacher_average)
        if (
            config.continue_from
        ):  # it is about to get that run's average, so its cached answers do not hold
            models.teacher.tuned_on = world.run_on_rank0_and_broadcast(
                RunFolder(config.continue_from).model_hash
            )
    return Optimizer(student, config.optimizer, average)


def _warn_of_sets(models: ModelSet, samples: list[Sample], config: TrainConfig) -> None:
    teachers = [model.prompt_builder.spec.sets for model in models.teachers]
    if any(teachers) and not models.sets:
        log.warning(
            "The teacher answers with sets of spans, and the student is asked for one. Give --sets."
        )
    elif (
        models.sets
        and config.sets
        and all(sample.spans for sample in samples)
        and not config.distils
    ):
        log.warning(
            "No query is labelled absent, so the student will not learn to say none. See --negatives."
        )


def _defaults(config: TrainConfig, student: Model) -> dict[str, Any]:
    """The settings that were left open and depend on the model."""
    defaults: dict[str, Any] = {
        "learning_rate": default_learning_rate(student.files.width, bool(config.memory.lora_rank)),
        "lora_alpha": 2.0 * config.memory.lora_rank or None,
        "activation_checkpointing": config.checkpoints_activations(student.device.type),
    }
    defaults = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if (
        config.teachers.served
        and config.learning.needs("teacher's scores")
        and "estimator" in settings_of(config.method)
    ):
        log.info(
            "A served teacher scores only the tokens written, so %s uses the sampled estimator.",
            config.method,
        )
        defaults["estimator"] = "sampled"
        if (heat := config.sampling.temperature) != 1:
            remedy = "For the same loss as with a local teacher, give --temperature 1."
            log.warning("vLLM scores at temperature 1, and the student is at %g. %s", heat, remedy)
    return defaults
