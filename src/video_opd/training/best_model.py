"""Keeping a run's best model, and the scores by which it is the best."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from video_opd.distributed import world
from video_opd.inference.model_set import ModelSet
from video_opd.models.files import ModelFiles
from video_opd.models.saving import save_model, save_untrained
from video_opd.storage.schemas import BEST_VALIDATION
from video_opd.training.checkpoints import TrainState
from video_opd.training.optimizer import Optimizer
from video_opd.training.run_folder import RunFolder
from video_opd.training.validation import Sums, Validation
from video_opd.utils.errors import quote_names

log = logging.getLogger(__name__)


@dataclass
class Best:
    validation: Validation
    models: ModelSet
    optimizer: Optimizer
    folder: RunFolder
    state: TrainState
    card: Callable[[int], str]  # from the step
    start: Callable[[], ModelFiles]

    def begin(self) -> None:
        at, best = self.state, self.folder.best
        if not at.start:
            at.best, sums = self._measure()
            at.start, at.start_sums, at.best_sums = dict(at.best), sums, sums
            self.validation.write(self.folder, "before")
        elif world.run_on_rank0_and_broadcast(best.exists):
            # model/ may be from after the checkpoint, and a GPU will not repeat those steps exactly.
            stored = world.run_on_rank0_and_broadcast(BEST_VALIDATION.read, best)
            at.best_sums, at.best = stored.pop("videos", {}), stored
        if at.best["step"] and not world.run_on_rank0_and_broadcast(self.folder.model.exists):
            log.warning(
                "The best model so far is gone from %s. The next validation takes its place.",
                self.folder.path,
            )
            at.best, at.best_sums = dict(at.start), at.start_sums
        if self.validation.is_better(
            at.start, at.best
        ):  # earlier releases kept the best trained step regardless
            at.best, at.best_sums = dict(at.start), at.start_sums

    def validate(self) -> dict[str, float]:
        """Keeps the model if it is the best so far."""
        at = self.state
        self.optimizer.check_weights()
        at.latest, sums = self._measure()
        at.waited = (
            0 if at.step <= at.best["step"] else at.waited + 1
        )  # the best may be from after the checkpoint
        if self.validation.beats(at.latest, at.best):
            at.best, at.best_sums, at.waited = dict(at.latest), sums, 0
            save_model(self.models.trainable_student, self.folder.model, self.card(at.step))
            self.validation.write(self.folder, "after")
            world.run_on_rank0_and_broadcast(
                BEST_VALIDATION.write, self.folder.best, at.best | {"videos": sums}
            )
        elif not at.best["step"]:
            self.validation.write(
                self.folder, "after"
            )  # so that the report can show what training did
            # A model that is still rising towards the start, or towards a blind guess, deserves patience.
            if not at.runner_up or self.validation.is_better(at.latest, at.runner_up):
                at.runner_up, at.waited = dict(at.latest), 0
        return {f"val_{name}": value for name, value in at.latest.items() if name != "step"}

    def outcome(self) -> dict[str, Any]:
        """Return the scores for the summary. If no step was better than the start, that becomes model/."""
        state = self.state
        if not state.best["step"] and self.validation.beats(state.latest, state.best):
            self.validate()  # model/ was taken away after the last validation
        if not state.best["step"]:
            self._keep_start()

        scores = {"start": state.start, "best": state.best, "baselines": self.validation.baselines}
        return scores | {"val_seconds": round(state.val_seconds, 2)}

    def _keep_start(self) -> None:
        state, student = self.state, self.models.trainable_student
        log.warning(
            "No step was better than the start and than a blind guess, so model/ holds the starting weights. "
            "The last step is in %s, and the report shows where it fails.",
            self.folder.checkpoint(state.step),
        )
        save_untrained(student, self.start(), self.folder.model, self.card(0))
        world.run_on_rank0_and_broadcast(
            BEST_VALIDATION.write, self.folder.best, state.best | {"videos": state.best_sums}
        )

    def _models_to_measure(self) -> ModelSet:
        """Return the models. The start is shown videos as it was trained to be, or any step would beat it."""
        if self.state.step:
            return self.models
        return replace(self.models, student=self.models.trainable_student.shown_as(self.start()))

    def _measure(self) -> tuple[dict[str, float], Sums]:
        """If videos have been lost, the start and the best are scored without them too."""
        started, at = time.perf_counter(), self.state
        sums, lost = self.validation.measure(self._models_to_measure(), not at.step), set()
        if at.start_sums:
            lost = at.start_sums.keys() - (at.best_sums.keys() & sums.keys())
            at.start |= self.validation.scores(at.start_sums, lost)
            at.best |= self.validation.scores(at.best_sums, lost)
        elif at.step:  # an earlier release began the run, and kept no sums
            world.run_on_rank0_and_broadcast(self.validation.refuse_losses, self.folder)
        if lost:
            log.warning(
                "Validations are compared without the videos that one of them lost: %s.",
                quote_names(lost),
            )
        scores = self.validation.scores(sums, lost)
        at.val_seconds += time.perf_counter() - started
        log.info(
            "Validation at step %d: %s.",
            at.step,
            ", ".join(f"{name} {its:.2f}" for name, its in scores.items()),
        )
        return {"step": at.step, **scores}, sums
