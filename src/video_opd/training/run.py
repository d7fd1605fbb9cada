"""`train`: the quick checks first, then the slow loading, then the loop."""

import logging
import os
from typing import Any

import torch

from video_opd.curriculum.choice import eligible
from video_opd.data.annotations import load_queries
from video_opd.data.loading import BadVideos
from video_opd.data.samples import Sample, by_video
from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, claimed, write_json
from video_opd.models.cast import load_cast
from video_opd.models.devices import memory_advice
from video_opd.models.engine import Model
from video_opd.models.tuning import make_trainable
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.loop import run_rounds
from video_opd.training.optimizer import Optimizer, default_learning_rate
from video_opd.training.rounds import rounds
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)


def train(config: TrainConfig | None = None, /, **settings: Any) -> dict[str, Any]:
    """Trains a student, and returns what it writes to summary.json: `model` is the folder to load.

    Takes a configuration, its settings as keywords, or a configuration and changes to it.
    """
    config = TrainConfig(**(config.model_dump() if config else {}) | settings)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("Training runs in one process, on one device. Start it without torchrun.")
    if idle := config.idle_settings():
        log.warning("These settings do nothing in this %s run: %s.", config.method, ", ".join(idle))
        config = config.without_idle_settings()
    samples = _usable(config)
    bad = BadVideos(by_video(samples))
    if config.select:
        eligible(samples, config.select, config)
    validation = None
    if config.val_data:
        validation = Validation(load_queries(config.val_data, config.videos, config.route_by), config)
    with claimed(config.out), memory_advice("the weights and their optimizer", "Train a LoRA with --lora-rank"):
        return _run(config, samples, bad, validation, RunFolder(config.out))


def _run(
    config: TrainConfig, samples: list[Sample], bad: BadVideos, validation: Validation | None, folder: RunFolder
) -> dict[str, Any]:
    taught = samples + (validation.samples if validation and validation.measures_kl else [])
    cast = load_cast(config, taught, reference=bool(config.reference_kl))
    student = cast.student
    if student.prompter.view.thinking and not config.on_policy:
        raise UserError(f"{config.method} learns the labels, which hold no reasoning. Give --no-thinking, or use opd.")
    defaults = _defaults(config, student)
    teachers = {model.checkpoint.name: model.protocol() for model in (cast.teacher, *cast.experts.values()) if model}
    folder.begin(config, defaults | {"student": student.protocol(), "teachers": teachers})
    config = config.model_copy(update=defaults)
    torch.manual_seed(config.seed)
    parameters = make_trainable(
        student, config.lora_rank, config.lora_alpha or 0, bool(config.activation_checkpointing)
    )
    log.info(
        "Training %s weights with %s (%s, %s, %s path).",
        f"{sum(parameter.numel() for parameter in parameters):,}",
        config.method,
        student.device,
        str(student.dtype).removeprefix("torch."),
        "fast" if student.family else "plain",
    )
    lessons = rounds(cast, samples, config, bad, folder)
    outcome = run_rounds(cast, Optimizer(parameters, config), lessons, bad, validation, folder, config)
    summary = {"format_version": FORMAT_VERSION, "model": str(folder.model), **outcome, "bad_videos": bad.reasons}
    write_json(folder.summary, summary)
    return summary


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
    defaults = {
        "learning_rate": default_learning_rate(width, bool(config.lora_rank)),
        "lora_alpha": 2.0 * config.lora_rank or None,
        "activation_checkpointing": student.device.type == "cuda",
    }
    return {name: value for name, value in defaults.items() if getattr(config, name) is None}
