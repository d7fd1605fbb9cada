"""The one training loop."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from video_opd import ranks
from video_opd.data.loading import BadVideos, Group, load_ahead
from video_opd.errors import Stopped, UserError, VideoError
from video_opd.files import FORMAT_VERSION, append_jsonl, read_json, write_json
from video_opd.models.cast import Cast, Scene
from video_opd.models.devices import memory_advice, peak_memory_gb
from video_opd.models.saving import save_model
from video_opd.models.spread import costs, judge_together
from video_opd.progress import progress as progress_bar
from video_opd.training.card import model_card
from video_opd.training.checkpoints import Progress, save_checkpoint, save_progress
from video_opd.training.config import TrainConfig
from video_opd.training.folder import RunFolder
from video_opd.training.notes import Notes
from video_opd.training.optimizer import Optimizer, rate_at
from video_opd.training.rounds import Round
from video_opd.training.step import learn
from video_opd.training.trackers import Track
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # unless save_every is given


def train_step(
    batch: Iterable[tuple[Group, Scene | VideoError]], optimizer: Optimizer, config: TrainConfig, step: int, rate: float
) -> dict[str, Any]:
    """Adds up the gradient over this rank's videos, and applies its mean over all answers, the skipped ones too."""
    started, notes = time.perf_counter(), Notes()
    mine: Counter[Any] = Counter()
    for samples, scene in batch:
        if isinstance(scene, VideoError):
            continue
        with memory_advice(samples[0].video, "Lower --video-tokens, or train a LoRA with --lora-rank"):
            mine.update(learn(scene, samples, config, step, notes))
        mine.update(scene.close(), videos=1)
        if not math.isfinite(mine["loss"]):
            raise UserError(f"The loss on {samples[0].video} in step {step} is not finite. Lower --learning-rate.")
        optimizer.end_video()
    sums: Counter[Any] = Counter()
    for theirs in ranks.gather(mine):
        sums.update(theirs)
    means = ("loss", "reward") if config.method == "grpo" else ("loss",)
    counts = ("videos", "answers", "trained", "cut", "answer_tokens", "student_passes", "teacher_passes")
    noted = notes.of_all_ranks()  # now, since a stop must not come between the weights' change and its record
    return {
        "step": step,
        **{name: sums[name] / sums["answers"] if sums["answers"] else None for name in means},
        "grad_norm": optimizer.step(rate, sums["answers"]) if sums["trained"] else None,
        "learning_rate": rate,
        **{name: sums[name] for name in counts},
        "seconds": round(time.perf_counter() - started, 4),
        **noted,
    }


@dataclass
class Loop:
    cast: Cast
    optimizer: Optimizer
    bad: BadVideos
    validation: Validation | None
    folder: RunFolder
    progress: Progress
    track: Track
    config: TrainConfig

    def run(self, rounds: Iterator[Round]) -> dict[str, Any]:
        """Trains the student, and leaves the best model, or without validation the last, in the folder."""
        self._started, self._saved_at = time.perf_counter() - self.progress.seconds, time.perf_counter()
        self._saved_step = self.progress.step
        try:
            with ranks.together():
                if self.validation:
                    self._begin_validating(self.validation)
                for round_ in rounds:
                    self._train(round_)
        except Stopped:  # it comes between videos, so the weights are those of the last whole step
            self._save()
            raise
        return self._finish()

    def _begin_validating(self, validation: Validation) -> None:
        at, best = self.progress, self.folder.best
        if not at.start:
            at.start = at.best = self._measure(validation)
            validation.write(self.folder, "before")
        elif ranks.from_lead(best.exists):
            # model/ may be from after the checkpoint, and a GPU will not repeat those steps exactly.
            at.best = ranks.from_lead(lambda: read_json(best))

    def _train(self, round_: Round) -> None:
        config, at = self.config, self.progress
        if at.unlogged:
            self._close_step(at.unlogged, round_)
        if at.step and not at.done:  # a round ends in a checkpoint, which now learns of the next one's selection
            save_progress(self.folder.checkpoint(at.step), at)
        cost = costs(round_.groups, self.cast.student.prompter)
        ahead, shares = ((ranks.share(batch, cost) for batch in round_.batches(config, at.done)) for _ in range(2))
        load = partial(self.cast.load, teachers=config.distils)
        scenes = load_ahead(chain.from_iterable(ahead), load, config.workers, self.bad)
        with closing(scenes), progress_bar("Training", round_.steps, at.done) as advance:
            for share in shares:
                rate = rate_at(at.done + 1, round_.steps, config)
                record = train_step(islice(scenes, len(share)), self.optimizer, config, at.step + 1, rate)
                at.step, at.done, at.unlogged = at.step + 1, at.done + 1, record
                self._close_step(record, round_)
                judge_together(self.bad)
                advance(next((f"{name} {record[name]:.3f}" for name in ("reward", "loss") if record.get(name)), ""))

    def _close_step(self, record: dict[str, Any], round_: Round) -> None:
        """Validates, logs and saves, as each is due."""
        config, at = self.config, self.progress
        ends_round = at.done == round_.steps
        if at.step == 1 and 2 * record["cut"] > record["answers"]:
            log.warning("Most answers were cut before their end. If they need the room, raise --max-new-tokens.")
        if at.selection:
            record |= {"round": at.round} | ({"selection": at.selection} if at.done == 1 else {})
        if self.validation and (ends_round or at.done % (config.val_every or math.ceil(round_.steps / 5)) == 0):
            scores = at.latest = self._measure(self.validation)
            record |= {f"val_{name}": value for name, value in scores.items() if name != "step"}
            if not at.best["step"] or self.validation.merit(scores) > self.validation.merit(at.best):
                at.best = scores
                save_model(self.cast.student, self.folder.model, self._card())
                self.validation.write(self.folder, "after")
                ranks.from_lead(lambda: write_json(self.folder.best, {"format_version": FORMAT_VERSION, **scores}))
        if ranks.leads():
            append_jsonl(self.folder.metrics, [record])
            self.track(record)
        at.unlogged = None
        overdue = ranks.from_lead(lambda: time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS)
        if (at.step % config.save_every == 0 if config.save_every else overdue) or (
            ends_round and at.round < config.rounds
        ):
            self._save()

    def _measure(self, validation: Validation) -> dict[str, float]:
        started, step = time.perf_counter(), self.progress.step
        scores = validation.measure(self.cast, not step)
        self.progress.val_seconds += time.perf_counter() - started
        log.info("Validation at step %d: %s.", step, ", ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        return {"step": step, **scores}

    def _save(self) -> None:
        if self.progress.step > self._saved_step:
            self._take_stock()
            save_checkpoint(
                self.folder,
                self.cast.student,
                self.optimizer,
                self.progress,
                self._card(),
                self.config.keep_checkpoints,
            )
            self._saved_step, self._saved_at = self.progress.step, time.perf_counter()

    def _card(self) -> str:
        at = self.progress
        scores = at.latest if at.latest.get("step") == at.step else {}
        return model_card(self.config, self.cast.student.prompter.view, at.step, at.start, scores)

    def _take_stock(self) -> None:
        self.progress.seconds = round(time.perf_counter() - self._started, 2)
        for reasons in ranks.gather(self.bad.reasons):
            self.progress.bad_videos |= reasons

    def _finish(self) -> dict[str, Any]:
        at, student = self.progress, self.cast.student
        scores: dict[str, Any] = {}
        if self.validation:
            scores = {"start": at.start, "best": at.best, "val_seconds": round(at.val_seconds, 2)}
            if at.step not in (at.best["step"], self._saved_step):
                save_model(student, self.folder.checkpoint(at.step), self._card())
            if self.validation.merit(at.best) <= self.validation.merit(at.start):
                log.warning("No validation was better than the start's. Check the teacher, and the learning rate.")
        else:
            save_model(student, self.folder.model, self._card())
        self._take_stock()
        peak = max(ranks.gather(peak_memory_gb(student.device)), key=lambda gb: gb or 0)
        return {"steps": at.step, "seconds": at.seconds, "peak_memory_gb": peak, **scores, "bad_videos": at.bad_videos}
