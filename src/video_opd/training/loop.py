"""The one training loop."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

from video_opd.data.loading import BadVideos, Group, load_ahead
from video_opd.errors import UserError, VideoError
from video_opd.files import append_jsonl
from video_opd.models.cast import Cast, Scene
from video_opd.models.devices import memory_advice, peak_memory_gb
from video_opd.models.tuning import save_model
from video_opd.progress import progress
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.optimizer import Optimizer, rate_at
from video_opd.training.rounds import Round
from video_opd.training.step import learn
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)


def run_rounds(
    cast: Cast,
    optimizer: Optimizer,
    rounds: Iterable[Round],
    bad: BadVideos,
    validation: Validation | None,
    folder: RunFolder,
    config: TrainConfig,
) -> dict[str, Any]:
    """Trains the student, and leaves the best model, or without validation the last, in the folder."""
    started, step = time.perf_counter(), 0
    keeper = _Keeper(cast, validation, folder)
    for round_ in rounds:
        val_every = config.val_every or math.ceil(round_.steps / 5)
        load = partial(cast.load, teachers=config.distils)
        scenes = load_ahead(chain.from_iterable(round_.batches(config)), load, config.workers, bad)
        with closing(scenes), progress("Training", round_.steps) as advance:
            for done, batch in enumerate(round_.batches(config), 1):
                step += 1
                record = train_step(
                    islice(scenes, len(batch)), optimizer, config, step, rate_at(done, round_.steps, config)
                )
                if step == 1 and 2 * record["cut"] > record["answers"]:
                    log.warning(
                        "Most answers were cut before their end. If they need the room, raise --max-new-tokens."
                    )
                if round_.selection:
                    record |= {"round": round_.number} | ({"selection": round_.selection} if done == 1 else {})
                if done % val_every == 0 or done == round_.steps:
                    record |= keeper.validate(step)
                if config.save_every and step % config.save_every == 0:
                    save_model(cast.student, folder.checkpoint(step))
                append_jsonl(folder.metrics, [record])
                advance(next((f"{name} {record[name]:.3f}" for name in ("reward", "loss") if record.get(name)), ""))
    scores = keeper.finish(step)
    seconds = round(time.perf_counter() - started, 2)
    return {"steps": step, "seconds": seconds, "peak_memory_gb": peak_memory_gb(cast.student.device), **scores}


def train_step(
    batch: Iterable[tuple[Group, Scene | VideoError]], optimizer: Optimizer, config: TrainConfig, step: int, rate: float
) -> dict[str, Any]:
    """Adds up the gradient video by video, and applies its mean over all answers, the skipped ones too."""
    started = time.perf_counter()
    sums: Counter[Any] = Counter()
    for samples, scene in batch:
        if isinstance(scene, VideoError):
            continue
        with memory_advice(samples[0].video, "Lower --video-tokens, or train a LoRA with --lora-rank"):
            sums.update(learn(scene, samples, config, step))
        sums.update(scene.close(), videos=1)
        if not math.isfinite(sums["loss"]):
            raise UserError(f"The loss on {samples[0].video} in step {step} is not finite. Lower --learning-rate.")
    means = ("loss", "reward") if config.method == "grpo" else ("loss",)
    counts = ("videos", "answers", "trained", "cut", "answer_tokens", "student_passes", "teacher_passes")
    return {
        "step": step,
        **{name: sums[name] / sums["answers"] if sums["answers"] else None for name in means},
        "grad_norm": optimizer.step(rate, sums["answers"]) if sums["trained"] else None,
        "learning_rate": rate,
        **{name: sums[name] for name in counts},
        "seconds": round(time.perf_counter() - started, 4),
    }


class _Keeper:
    """Decides which step's weights are the run's model."""

    def __init__(self, cast: Cast, validation: Validation | None, folder: RunFolder) -> None:
        self._cast, self._validation, self._folder = cast, validation, folder
        self._start = self._best = self._measure(validation, 0) if validation else {}

    def validate(self, step: int) -> dict[str, float]:
        if not self._validation:
            return {}
        scores = self._measure(self._validation, step)
        if self._best is self._start or self._validation.merit(scores) > self._validation.merit(self._best):
            self._best = scores
            save_model(self._cast.student, self._folder.model)
        return {f"val_{name}": value for name, value in scores.items() if name != "step"}

    def finish(self, step: int) -> dict[str, Any]:
        if not self._validation:
            save_model(self._cast.student, self._folder.model)
            return {}
        if self._best["step"] != step and not self._folder.checkpoint(step).exists():
            save_model(self._cast.student, self._folder.checkpoint(step))
        if self._validation.merit(self._best) <= self._validation.merit(self._start):
            log.warning("No validation was better than the start's. Check the teacher, and the learning rate.")
        return {"start": self._start, "best": self._best}

    def _measure(self, validation: Validation, step: int) -> dict[str, float]:
        scores = validation.measure(self._cast)
        log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        return {"step": step, **scores}
