"""A training run from start to end: the quick checks, then the slow loading, then the loop."""

import logging
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from video_opd.config.profiles import restrictions_of
from video_opd.config.values import is_url
from video_opd.data.failures import FailureTracker
from video_opd.data.plan import describe_plan
from video_opd.data.readers import data_paths
from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed import world
from video_opd.distributed.devices import explain_out_of_memory, pick_device
from video_opd.distributed.nodes import require_same_settings
from video_opd.distributed.rank0 import rank0_context
from video_opd.distributed.videos import attach_fingerprints, shared_durations
from video_opd.inference.model_set import ModelSet, load_model_set
from video_opd.models.model import Model
from video_opd.models.tuning import add_feature_adapter, make_trainable
from video_opd.objectives.presets import settings_of
from video_opd.storage.model_folder import weights_hash
from video_opd.training.checkpoints import resume_from_latest, start_from_run
from video_opd.training.config import RunConfig
from video_opd.training.continuing import as_begun, check_can_continue, has_new_length
from video_opd.training.ema import EmaTeacher
from video_opd.training.held_out import read_rows, warn_of_leaks
from video_opd.training.inputs import RunInputs
from video_opd.training.optimizer import Optimizer, default_learning_rate
from video_opd.training.preparation import PreparedRun, prepare
from video_opd.training.provenance import inherited_restrictions, provenance_record
from video_opd.training.pseudo_labelling import label_videos
from video_opd.training.records import TrainSummary
from video_opd.training.request import TrainRequest
from video_opd.training.resume import (
    check_can_resume,
    check_served_teachers,
    dtype_of_run,
    plugin_hashes,
)
from video_opd.training.run_folder import RunFolder
from video_opd.training.state import TrainState
from video_opd.training.teacher_check import check_run
from video_opd.training.trackers import OnStep, trackers
from video_opd.training.trainer import Trainer
from video_opd.training.user_edits import keeping_edits
from video_opd.training.vetting.tuning import add_lora
from video_opd.training.vetting.vet import split_labels
from video_opd.utils import signals
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


def run_training(request: TrainRequest, on_step: OnStep | None = None) -> TrainSummary:
    """Train, resume or extend the run in the request's folder, and return its summary."""
    config = request.config
    folder = RunFolder(config.job.out)
    device = pick_device(config.model.runtime.device)

    with world.process_group(device), _own_random_state(device), ExitStack() as lock:
        require_same_settings(request.given_config)
        shards = config.memory.shard_student or config.teachers.shard_teacher
        world.warn_of_waste(config.batches.batch_size, shards=shards)

        # The labels are written into the folder, which another job may be training in.
        labels = config.job.generated_labels
        if labels:
            lock.enter_context(folder.locked())
            # Labelling takes settings that training drops, such as the teacher of an sft run.
            label_videos(request.given_config, labels)

        begun_config = as_begun(config)
        rows = request.rows or read_rows(config)
        run = prepare(begun_config, rows)
        labeller = request.given_config.teachers.teacher
        if labels and labeller:
            # Training may never load the teacher that wrote the labels, whose licence still counts.
            run.student.restrictions += restrictions_of(labeller)
        # This opens a few videos, so a wrong folder shows before any model loads.
        failures = FailureTracker(group_by_video(run.samples))

        # Any other run makes its folder only now, so that a mistake above leaves none behind.
        if not labels:
            lock.enter_context(folder.locked())
        _train_unless_finished(run, failures, on_step)
        return folder.read_summary()


def validate_run(config: RunConfig) -> None:
    """Raise what `train` would before it loads any weights, and write nothing."""
    run = prepare(as_begun(config), read_rows(config))
    for name in (config.job.student, *config.teachers.names):
        if not is_url(name):
            weights_hash(name)
    if config.job.out.exists():
        _check_inputs(run)


def _own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that puts torch's generators back as the program around us had them."""
    # Asking a GPU for its state would start CUDA in a program that has no use for it.
    uses_gpus = device.type == "cuda" or torch.cuda.is_initialized()
    gpu_count = torch.cuda.device_count() if uses_gpus else 0
    return torch.random.fork_rng(devices=range(gpu_count))


def _train_unless_finished(
    run: PreparedRun, failures: FailureTracker, on_step: OnStep | None
) -> None:
    folder = RunFolder(run.config.job.out)
    inputs = _check_inputs(run)

    # Each of these calls waits for the first rank, and so gives the same answer on all.
    is_extended = folder.has_steps() and has_new_length(folder, run.config)
    if folder.is_finished() and not is_extended:
        log.info("The run in %s has already finished. With more --steps, it resumes.", folder.path)
        return

    remedy = "Train a LoRA with --lora-rank, or shard"
    with (
        rank0_context(keeping_edits(folder)),
        explain_out_of_memory("the weights and their optimizer", remedy),
    ):
        _train(run, inputs, failures, on_step)


def _check_inputs(run: PreparedRun) -> RunInputs:
    """Fingerprint the videos, and refuse a folder that holds another run."""
    attach_fingerprints(run.samples)
    attach_fingerprints(run.held_out)
    warn_of_leaks(run.samples, run.held_out)
    return check_can_resume(run.config, run.samples, run.held_out)


def _train(
    run: PreparedRun, inputs: RunInputs, failures: FailureTracker, on_step: OnStep | None
) -> None:
    """Load the models and the latest checkpoint, check the teacher, and train to the end."""
    folder = RunFolder(run.config.job.out)
    for line in describe_plan(run.plan.to_json()).splitlines():
        log.info("%s", line)
    data_hash = inputs.restore(run.samples, run.held_out, _videos_folder(run.config))

    # Once a run has a checkpoint of its own, the earlier run no longer matters.
    earlier_run = run.config.output.continue_from
    if earlier_run and not folder.checkpoints():
        check_can_continue(RunFolder(earlier_run), run.config)

    if run.student.training_window:
        # A resumed run has the durations that it began with, and so the same windows.
        if not inputs.durations:
            durations = (shared_durations(run.samples), shared_durations(run.held_out))
            inputs = replace(inputs, durations=durations)
        assert inputs.durations
        run = run.in_windows(*inputs.durations)

    models = _load_models(run)
    # Every checkpoint and model that the student is saved as carries these.
    sources = [run.student, *models.teacher_files.values()]
    run.student.restrictions = inherited_restrictions(run.provenance, sources, run.samples)

    defaults = _model_dependent_defaults(run.config, models.trainable_student)
    _warn_of_sets(models, run)
    # The defaults go in only afterwards, so that config.yaml leaves open what the user left open.
    _begin_folder(run, models, defaults, inputs, data_hash)
    run = replace(run, config=run.config.with_changes(**defaults))

    optimizer = _make_optimizer(models, run.config)
    state = _load_state(run, optimizer)
    checked = check_run(run, models, optimizer, state.step, failures)
    if run.config.curriculum.select and checked.rules_out_every_teacher:
        log.info("With no teacher there is nothing to select by, so the run trains on all samples.")
        run = replace(run, config=run.config.with_changes(select=None, rounds=1))

    # A step that was stopped in its validation is in the checkpoint, but not yet in the log.
    logged_steps = state.step - 1 if state.unlogged else state.step
    folder.rewind(state.step, logged_steps)

    # A signal is put off until the next video, where the trainer can save a whole step.
    tracking = rank0_context(trackers(run.config, logged_steps + 1, on_step))
    with tracking as track, signals.defer_signals():
        trainer = Trainer(run, models, optimizer, state, failures, track)
        folder.write_summary(trainer.train(checked))


def _videos_folder(config: RunConfig) -> Path:
    """Return where a video that was not found would be."""
    if config.job.videos:
        return config.job.videos
    data_files = data_paths(config.job.data)
    return data_files[0].parent if data_files else Path()


def _load_models(run: PreparedRun) -> ModelSet:
    config = run.config
    # Vetting may fine-tune a teacher, whose LoRA has to be added while it is loaded.
    vets_teacher = split_labels(run.samples, run.held_out, config) is not None
    return load_model_set(
        run.student,
        config.teachers,
        run.model_options.with_changes(dtype=dtype_of_run(config)),
        _samples_for_teachers(run),
        with_reference=config.resolved_method.needs_reference,
        shard_student=config.memory.shard_student,
        paired=config.pairs_tokenizers,
        prepare_teacher=partial(add_lora, config=config) if vets_teacher else None,
        profiles=run.provenance.teachers,
    )


def _samples_for_teachers(run: PreparedRun) -> list[Sample]:
    """Return the samples that a teacher will be asked about, since the others need no expert."""
    samples = run.samples
    if not run.config.resolved_method.teacher_supervises_labelled:
        samples = [sample for sample in samples if not sample.labelled]
    # The KL needs the teacher's scores on the held-out samples too.
    if run.validation and run.validation.measures_kl:
        samples = samples + run.validation.samples
    return samples or run.samples


def _model_dependent_defaults(config: RunConfig, student: Model) -> dict[str, object]:
    """Return values for the settings that were left open and depend on the models."""
    memory = config.memory
    defaults: dict[str, object] = {}
    if config.optimizer.learning_rate is None:
        lr = default_learning_rate(student.files.width, lora=bool(memory.lora_rank))
        defaults["learning_rate"] = lr
    # Without a LoRA the rank is 0, and alpha stays None.
    if memory.lora_alpha is None:
        defaults["lora_alpha"] = 2.0 * memory.lora_rank or None
    if memory.activation_checkpointing is None:
        defaults["activation_checkpointing"] = memory.checkpoints_activations(student.device.type)

    method_name = config.job.method
    is_scored_by_server = config.teachers.served and config.resolved_method.needs_teacher_scores
    if is_scored_by_server and "estimator" in settings_of(method_name):
        log.info(
            "A served teacher scores only the tokens written, so %s uses the sampled estimator.",
            method_name,
        )
        defaults["estimator"] = "sampled"
        if config.sampling.temperature != 1:
            log.warning(
                "vLLM scores at temperature 1, and the student is at %g. "
                "For the same loss as with a local teacher, give --temperature 1.",
                config.sampling.temperature,
            )
    return defaults


def _warn_of_sets(models: ModelSet, run: PreparedRun) -> None:
    """Warn if the student's way of answering does not suit its teacher or its labels."""
    config = run.config
    if not models.sets:
        teacher_has_sets = any(teacher.prompt_builder.spec.sets for teacher in models.teachers)
        if teacher_has_sets:
            log.warning(
                "The teacher answers with sets of spans, and the student is asked for one. "
                "Give --sets."
            )
        return

    has_only_events = all(sample.spans for sample in run.samples)
    # With no teacher, only a label can teach the answer none.
    if config.model.inputs.sets and has_only_events and not config.resolved_method.needs_teacher:
        log.warning(
            "No query is labelled absent, so the student will not learn to say none. "
            "See --negatives."
        )


def _begin_folder(
    run: PreparedRun,
    models: ModelSet,
    defaults: dict[str, object],
    inputs: RunInputs,
    data_hash: str,
) -> None:
    """Record in the run's folder what its defaults, its models and its plan came to."""
    folder = RunFolder(run.config.job.out)
    teachers = {}
    for teacher in models.teachers:
        teachers[teacher.name] = teacher.cache_settings()
    check_served_teachers(folder, teachers)

    settings = run.config.to_flat()
    planned = {}
    for name in run.planned_settings:
        planned[name] = settings[name]

    resolved = defaults | {
        "student": models.student.cache_settings(),
        "teachers": teachers,
        "plugins": plugin_hashes(run.config),
        "data_hash": data_hash,
        "plan": run.plan.to_json(),
        "planned": planned,
        "provenance": provenance_record(run.student, models.teacher_files, run.config.teachers),
    }
    folder.begin(run.config, resolved, asdict(inputs))


def _make_optimizer(models: ModelSet, config: RunConfig) -> Optimizer:
    """Make the student trainable, and a teacher that is its moving average too."""
    student = models.trainable_student
    rank = config.memory.lora_rank
    alpha = config.memory.lora_alpha or 0

    # Every rank must draw the same initial LoRA.
    torch.manual_seed(config.sampling.seed)
    checkpointing = bool(config.memory.activation_checkpointing)
    make_trainable(student, rank, alpha, checkpointing=checkpointing)

    weight_count = sum(weight.numel() for weight in student.trainable)
    log.info(
        "Training %s %s with %s (%s, %s, %s path).",
        f"{weight_count:,}",
        "LoRA weights" if rank else "weights",
        config.job.method,
        world.describe(student.device),
        str(student.dtype).removeprefix("torch."),
        "fast" if student.family else "plain",
    )

    if config.optimizer.align_features:
        if not student.family:
            raise UserError(
                f"--align-features needs the fast path, which {student.name} does not take here. "
                "Leave it out, or see `video-opd doctor --model`."
            )
        add_feature_adapter(student)

    teacher = models.teacher.local_model if models.teacher else None
    if not (teacher and config.teachers.teacher_average):
        return Optimizer(student, config.optimizer)

    # The teacher needs the student's layout, so that their weights pair up.
    make_trainable(teacher, rank, alpha, checkpointing=False)
    if student.feature_adapter:
        add_feature_adapter(teacher)

    # The teacher will get an earlier run's average, so its cached answers no longer hold.
    earlier_run = config.output.continue_from
    if earlier_run:
        teacher.tuned_on = RunFolder(earlier_run).model_hash()

    ema = EmaTeacher(teacher, student, config.teachers.teacher_average)
    return Optimizer(student, config.optimizer, ema)


def _load_state(run: PreparedRun, optimizer: Optimizer) -> TrainState:
    """Load the run's latest checkpoint, or else that of the run that it continues from."""
    state = resume_from_latest(RunFolder(run.config.job.out), optimizer, run.samples)
    earlier_run = run.config.output.continue_from
    if state.step or not earlier_run:
        return state

    # The earlier run is read only until this one has a checkpoint of its own.
    state = start_from_run(RunFolder(earlier_run), optimizer)
    if not run.validation:
        log.info("This run has no validation. For one, give --val-data or --val-share.")
    return state
