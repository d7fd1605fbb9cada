"""`train`: the quick checks first, then the slow loading, then the loop."""

import json
import logging
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from video_opd import ranks, stopping
from video_opd.curriculum.choice import eligible
from video_opd.data.annotations import load_queries
from video_opd.data.loading import BadVideos
from video_opd.data.samples import Sample, by_video, digest
from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, claimed, write_json
from video_opd.models.cast import load_cast
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.devices import memory_advice, pick_device
from video_opd.models.engine import Model
from video_opd.models.tuning import make_trainable
from video_opd.training.checkpoints import Progress, load_checkpoint
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.loop import Loop
from video_opd.training.optimizer import Optimizer, default_learning_rate
from video_opd.training.rounds import rounds
from video_opd.training.trackers import check_trackers, trackers
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)


def train(config: TrainConfig | None = None, /, **settings: Any) -> dict[str, Any]:
    """Trains a student, and returns what it writes to summary.json: `model` is the folder to load.

    Takes a configuration, its settings as keywords, or a configuration and changes to it. After a stop, the
    same call goes on. Under torchrun, every rank makes it.
    """
    config = TrainConfig(**(config.model_dump() if config else {}) | settings)
    if idle := config.idle_settings():
        log.warning("These settings do nothing in this %s run: %s.", config.method, ", ".join(idle))
        config = config.without_idle_settings()
    check_trackers(config)
    with ranks.joined(pick_device(config.device)):
        if ranks.size() == 1 and (config.shard_student or config.shard_teacher):
            log.warning("There is one process, so nothing is sharded. Start several with torchrun.")
        if ranks.size() > config.batch_size:
            log.warning("A step has fewer videos than there are ranks, so some idle. Raise --batch-size.")
        samples, validation = checked_data(config)
        bad = BadVideos(by_video(samples))
        folder, data_hash = RunFolder(config.out), _data_hash(samples, validation)
        with claimed(config.out) if ranks.leads() else nullcontext():
            ranks.from_lead(lambda: folder.admit(config, data_hash))
            if ranks.from_lead(folder.summary.exists):
                log.info("The run in %s has already finished.", config.out)
            else:
                with memory_advice("the weights and their optimizer", "Train a LoRA with --lora-rank, or shard"):
                    _run(config, samples, bad, validation, folder, data_hash)
            return ranks.from_lead(lambda: json.loads(folder.summary.read_bytes()))


def _run(
    config: TrainConfig,
    samples: list[Sample],
    bad: BadVideos,
    validation: Validation | None,
    folder: RunFolder,
    data_hash: str,
) -> None:
    taught = samples + (validation.samples if validation and validation.measures_kl else [])
    cast = load_cast(config, taught, bool(config.reference_kl), config.shard_student)
    student = cast.student
    defaults = _defaults(config, student)
    teachers = {model.name: model.protocol() for model in (cast.teacher, *cast.experts.values()) if model}
    record = defaults | {"student": student.protocol(), "teachers": teachers, "data_hash": data_hash}
    checkpoint = ranks.from_lead(partial(folder.begin, config, record))
    config = config.model_copy(update=defaults)
    torch.manual_seed(config.seed)
    parameters = make_trainable(
        student, config.lora_rank, config.lora_alpha or 0, bool(config.activation_checkpointing)
    )
    log.info(
        "Training %s %s with %s (%s, %s, %s path).",
        f"{sum(parameter.numel() for parameter in parameters):,}",
        "LoRA weights" if config.lora_rank else "weights",
        config.method,
        student.device if ranks.size() == 1 else f"{ranks.size()} ranks on {student.device.type}",
        str(student.dtype).removeprefix("torch."),
        "fast" if student.family else "plain",
    )
    optimizer = Optimizer(parameters, config, student.shards)
    progress = load_checkpoint(checkpoint, optimizer) if checkpoint else Progress()
    if checkpoint:
        log.info("Going on after step %d.", progress.step)
    logged = progress.step - bool(progress.unlogged)
    ranks.from_lead(lambda: folder.rewind(progress.step, logged))
    with trackers(config, logged + 1) as track, stopping.on_signals():
        loop = Loop(cast, optimizer, bad, validation, folder, progress, track, config)
        outcome = loop.run(rounds(cast, samples, config, bad, folder, progress))
        if ranks.leads():
            write_json(folder.summary, {"format_version": FORMAT_VERSION, "model": str(folder.model), **outcome})


def _data_hash(samples: list[Sample], validation: Validation | None) -> str:
    """Videos that come or go would change the order of the rest."""
    return digest([sample for sample in samples if sample.path] + (validation.samples if validation else []))


def checked_data(config: TrainConfig) -> tuple[list[Sample], Validation | None]:
    samples = _usable(config)
    if config.select and any(sample.path for sample in samples):  # else a wrong --videos is the likelier fault
        eligible(samples, config.select, config)
    if not config.on_policy and Checkpoint(config.student, config).view.thinking:
        raise UserError(f"{config.method} learns the labels, which hold no reasoning. Give --no-thinking, or use opd.")
    held_out = load_queries(config.val_data, config.videos, config.route_by) if config.val_data else None
    return samples, None if held_out is None else Validation(held_out, config)


def _usable(config: TrainConfig) -> list[Sample]:
    path = config.data
    samples = load_queries(path, config.videos, config.route_by)
    if flawed := [sample for sample in samples if sample.problem]:
        example = f"{flawed[0].where}: {flawed[0].problem}"
        log.warning("Leaving out %d samples of %s (`video-opd check` lists them); %s.", len(flawed), path, example)
    usable = [sample for sample in samples if not sample.problem]
    if config.method != "opd" or config.coupling:
        labelled = [sample for sample in usable if sample.spans]
        if usable and not labelled:
            what = "Coupling" if config.method == "opd" else f"The method {config.method}"
            raise UserError(f"{what} needs labels, and {path} has none. Add start and end, or use plain opd.")
        if len(labelled) < len(usable):
            log.warning("Leaving out %d samples of %s that have no label.", len(usable) - len(labelled), path)
        usable = labelled
    if not usable:
        raise UserError(f"{path} has no sample that can be trained on.")
    return usable


def _defaults(config: TrainConfig, student: Model) -> dict[str, Any]:
    """The settings that were left open and depend on the model."""
    width = student.checkpoint.config.get_text_config().hidden_size
    defaults: dict[str, Any] = {
        "learning_rate": default_learning_rate(width, bool(config.lora_rank)),
        "lora_alpha": 2.0 * config.lora_rank or None,
        "activation_checkpointing": config.checkpoints_activations(student.device.type),
    }
    defaults = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if config.served and config.method == "opd":
        log.info("A served teacher scores only the tokens that were written, so opd uses the sampled estimator.")
        defaults["estimator"] = "sampled"
        if config.temperature != 1:
            log.warning(
                "vLLM scores at temperature 1, and the student is at %g. For the same loss as with a local teacher, "
                "give --temperature 1.",
                config.temperature,
            )
    return defaults
