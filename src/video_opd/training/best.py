"""Keeping a run's best model, and the scores by which it is the best."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from video_opd.distributed import world
from video_opd.formats import BEST_VALIDATION
from video_opd.identity import some_of
from video_opd.inference.model_set import ModelSet
from video_opd.models.saving import save_model
from video_opd.training.optimizer import Optimizer
from video_opd.training.output.checkpoints import TrainState
from video_opd.training.output.folder import RunFolder
from video_opd.training.validation import Sums, Validation

log = logging.getLogger(__name__)


@dataclass
class Best:
    validation: Validation
    models: ModelSet
    optimizer: Optimizer
    folder: RunFolder
    state: TrainState
    card: Callable[[], str]

    def begin(self) -> None:
        at, best = self.state, self.folder.best
        if not at.start:
            at.best, sums = self._measure()
            at.start, at.start_sums, at.best_sums = dict(at.best), sums, sums
            self.validation.write(self.folder, "before")
        elif world.once(best.exists):
            # model/ may be from after the checkpoint, and a GPU will not repeat those steps exactly.
            stored = world.once(BEST_VALIDATION.read, best)
            at.best_sums, at.best = stored.pop("videos", {}), stored
        if at.best["step"] and not world.once(self.folder.model.exists):
            log.warning("The best model so far is gone from %s. The next validation takes its place.", self.folder.path)
            at.best, at.best_sums = dict(at.start), at.start_sums

    def validate(self) -> dict[str, float]:
        """Keeps the model if it is the best so far."""
        at = self.state
        self.optimizer.check_weights()
        at.latest, sums = self._measure()
        at.waited = 0 if at.step <= at.best["step"] else at.waited + 1  # the best may be from after the checkpoint
        if not at.best["step"] or self.validation.merit(at.latest) > self.validation.merit(at.best):
            at.best, at.best_sums, at.waited = dict(at.latest), sums, 0
            save_model(self.models.learner, self.folder.model, self.card())
            self.validation.write(self.folder, "after")
            world.once(BEST_VALIDATION.write, self.folder.best, at.best | {"videos": sums})
        return {f"val_{name}": value for name, value in at.latest.items() if name != "step"}

    def outcome(self) -> dict[str, Any]:
        at = self.state
        if not at.best["step"]:  # model/ was taken away after the last validation
            self.validate()
        if self.validation.merit(at.best) <= self.validation.merit(at.start):
            log.warning("No validation was better than the start's. The report shows where it fails.")
        return {"start": at.start, "best": at.best, "val_seconds": round(at.val_seconds, 2)}

    def _measure(self) -> tuple[dict[str, float], Sums]:
        """If videos have been lost, the start and the best are scored without them too."""
        started, at = time.perf_counter(), self.state
        sums, lost = self.validation.measure(self.models, not at.step), set()
        if at.start_sums:
            lost = at.start_sums.keys() - (at.best_sums.keys() & sums.keys())
            at.start |= self.validation.scores(at.start_sums, lost)
            at.best |= self.validation.scores(at.best_sums, lost)
        elif at.step:  # an earlier release began the run, and kept no sums
            world.once(self.validation.refuse_losses, self.folder)
        if lost:
            log.warning("Validations are compared without the videos that one of them lost: %s.", some_of(lost))
        scores = self.validation.scores(sums, lost)
        at.val_seconds += time.perf_counter() - started
        log.info("Validation at step %d: %s.", at.step, ", ".join(f"{name} {its:.2f}" for name, its in scores.items()))
        return {"step": at.step, **scores}, sums
