"""`train`: the quick checks first, then the slow loading, then the loop."""

import logging
import math
from pathlib import Path
from typing import Any

import torch

from video_opd.data.annotations import load_samples
from video_opd.data.loading import BadVideos
from video_opd.data.samples import Sample, by_video
from video_opd.errors import UserError
from video_opd.files import FORMAT_VERSION, write_json
from video_opd.models.checkpoint import open_checkpoints
from video_opd.models.engine import Model, load_models
from video_opd.models.tuning import make_trainable
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.loop import run_steps
from video_opd.training.optimizer import Optimizer, default_learning_rate
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)


def train(config: TrainConfig | None = None, /, **settings: Any) -> dict[str, Any]:
    """Trains a student, and returns what it writes to summary.json: `model` is the folder to load.

    Takes a configuration, its settings as keywords, or a configuration and changes to it.
    """
    config = TrainConfig(**(config.model_dump() if config else {}) | settings)
    groups = by_video(_usable(config.data, config))
    bad = BadVideos(groups)
    groups = [group for group in groups if group[0].path is not None]
    validation = Validation(_queries(config.val_data, config), config) if config.val_data else None
    folder = RunFolder(config.out)

    models = load_models(open_checkpoints([name for name in (config.student, config.teacher) if name], config), config)
    config = _with_defaults(config, models[0], len(groups))
    torch.manual_seed(config.seed)
    checkpointing = bool(config.activation_checkpointing)
    parameters = make_trainable(models[0], config.lora_rank, config.lora_alpha or 0, checkpointing)
    log.info(
        "Training %s weights for %d steps on %d queries of %d videos (%s, %s, %s path).",
        f"{sum(parameter.numel() for parameter in parameters):,}",
        config.steps,
        sum(map(len, groups)),
        len(groups),
        models[0].device,
        str(models[0].dtype).removeprefix("torch."),
        "fast" if models[0].family else "plain",
    )
    folder.begin(config)
    outcome = run_steps(models, Optimizer(parameters, config), groups, bad, validation, folder, config)
    summary = {
        "format_version": FORMAT_VERSION,
        "model": str(folder.model),
        **outcome,
        "bad_videos": bad.reasons,
    }
    write_json(folder.summary, summary)
    return summary


def _queries(path: Path, config: TrainConfig) -> list[Sample]:
    samples = load_samples(path, config.videos)
    if any(sample.choice for sample in samples):
        raise UserError(f"{path} holds multiple-choice questions, which only eval takes. Give queries to ground.")
    return samples


def _usable(path: Path, config: TrainConfig) -> list[Sample]:
    samples = _queries(path, config)
    if flawed := [sample for sample in samples if sample.problem]:
        example = f"{flawed[0].where}: {flawed[0].problem}"
        log.warning("Leaving out %d samples of %s (`video-opd check` lists them); %s.", len(flawed), path, example)
    usable = [sample for sample in samples if not sample.problem]
    if config.method == "sft":
        labelled = [sample for sample in usable if sample.spans]
        if usable and not labelled:
            raise UserError(f"The method sft needs labels, and {path} has none. Add start and end, or use opd.")
        if len(labelled) < len(usable):
            log.warning("Leaving out %d samples of %s that have no label.", len(usable) - len(labelled), path)
        usable = labelled
    if not usable:
        raise UserError(f"{path} has no sample that can be trained on.")
    return usable


def _with_defaults(config: TrainConfig, student: Model, videos: int) -> TrainConfig:
    """Fills in what depends on the model and the data, so that config.yaml tells what really ran."""
    steps = config.steps or config.epochs * math.ceil(videos / config.batch_size)
    defaults = {
        "steps": steps,
        "learning_rate": default_learning_rate(
            student.checkpoint.config.get_text_config().hidden_size, bool(config.lora_rank)
        ),
        "lora_alpha": 2.0 * config.lora_rank or None,
        "activation_checkpointing": student.device.type == "cuda",
        "val_every": math.ceil(steps / 5) if config.val_data else None,
    }
    return config.model_copy(update={k: value for k, value in defaults.items() if getattr(config, k) is None})
