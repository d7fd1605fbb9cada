"""The one training loop."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, count, islice
from random import Random
from typing import Any

from video_opd.data.loading import BadVideos, Group, load_ahead
from video_opd.errors import UserError, VideoError
from video_opd.files import append_jsonl
from video_opd.models.devices import memory_advice, peak_memory_gb
from video_opd.models.engine import Model, load_video
from video_opd.models.prompter import Prefix
from video_opd.models.tuning import save_model
from video_opd.progress import progress
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.optimizer import Optimizer, rate_at
from video_opd.training.step import METHODS, watch
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)


def run_steps(
    models: Sequence[Model],
    optimizer: Optimizer,
    groups: list[Group],
    bad: BadVideos,
    validation: Validation | None,
    folder: RunFolder,
    config: TrainConfig,
) -> dict[str, Any]:
    """Trains `models[0]`, and leaves the best model, or without validation the last, in the folder."""
    assert config.steps
    started = time.perf_counter()
    start = best = _validate(validation, models, 0) if validation else {}
    videos = load_ahead(chain.from_iterable(batches(groups, config)), partial(load_video, models), config.workers, bad)
    with closing(videos), progress("Training", config.steps) as advance:
        for step, batch in enumerate(batches(groups, config), 1):
            record = train_step(models, optimizer, islice(videos, len(batch)), config, step)
            last = step == config.steps
            if validation and config.val_every and (last or step % config.val_every == 0):
                scores = _validate(validation, models, step)
                record |= {f"val_{name}": value for name, value in scores.items() if name != "step"}
                if best is start or validation.merit(scores) > validation.merit(best):
                    best = scores
                    save_model(models[0], folder.model)
            elif last:
                save_model(models[0], folder.model)
            last_is_not_best = last and best.get("step", step) != step
            if last_is_not_best or (config.save_every and step % config.save_every == 0):
                save_model(models[0], folder.checkpoint(step))
            append_jsonl(folder.metrics, [record])
            advance(f"loss {record['loss']:.3f}" if record["answers"] else "")
    if validation and validation.merit(best) <= validation.merit(start):
        log.warning("No validation was better than the start's. Check the teacher with eval, and the learning rate.")
    return {
        "steps": config.steps,
        "seconds": round(time.perf_counter() - started, 2),
        "peak_memory_gb": peak_memory_gb(models[0].device),
        **({"start": start, "best": best} if validation else {}),
    }


def train_step(
    models: Sequence[Model],
    optimizer: Optimizer,
    batch: Iterable[tuple[Group, list[Prefix] | VideoError]],
    config: TrainConfig,
    step: int,
) -> dict[str, Any]:
    """Adds up the gradient video by video, and applies its mean over the answers."""
    started = time.perf_counter()
    total, videos, answers, tokens = 0.0, 0, 0, 0
    for samples, prefixes in batch:
        if isinstance(prefixes, VideoError):
            continue
        with memory_advice(samples[0].video, "--video-tokens, or train a LoRA with --lora-rank"):
            loss, branches = METHODS[config.method](watch(models, prefixes), samples, config, step)
        if not math.isfinite(loss):
            raise UserError(f"The loss on {samples[0].video} in step {step} is not finite. Lower --learning-rate.")
        total, videos, answers = total + loss, videos + 1, answers + len(branches)
        tokens += sum(len(branch.answer) for branch in branches)
    return {
        "step": step,
        "loss": total / answers if answers else None,
        "grad_norm": optimizer.step(step, answers) if answers else None,
        "learning_rate": rate_at(step, config),
        "videos": videos,
        "answers": answers,
        "answer_tokens": tokens,
        "seconds": round(time.perf_counter() - started, 4),
    }


def batches(groups: list[Group], config: TrainConfig) -> Iterator[list[Group]]:
    """The videos of each step. Every epoch has its own order, and its last batch may be short."""
    epochs = (Random(f"{config.seed} {epoch}").sample(groups, len(groups)) for epoch in count())
    size = config.batch_size
    return islice((order[at : at + size] for order in epochs for at in range(0, len(order), size)), config.steps)


def _validate(validation: Validation, models: Sequence[Model], step: int) -> dict[str, float]:
    scores = validation.measure(models)
    log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.2f}" for name, value in scores.items()))
    return {"step": step, **scores}
