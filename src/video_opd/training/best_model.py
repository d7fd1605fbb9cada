"""Keeping a run's best model, and the scores by which it is the best.

A best whose `step` is 0 is the start: no step has beaten it, and model/ is not written until the
end.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from video_opd.backends.local import LocalBackend
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.inference.model_set import ModelSet
from video_opd.models.files import ModelFiles
from video_opd.models.saving import save_model, save_untrained
from video_opd.storage import migrations
from video_opd.training.optimizer import Optimizer
from video_opd.training.records import StepMetrics, ValidationOutcome, ValidationScores, VideoSums
from video_opd.training.run_folder import RunFolder
from video_opd.training.state import TrainState
from video_opd.training.validation import Validation
from video_opd.utils.errors import quote_names

log = logging.getLogger(__name__)


@dataclass
class BestModelTracker:
    """Validates the student, and writes it to model/ whenever it is the best so far."""

    validation: Validation
    models: ModelSet
    optimizer: Optimizer
    folder: RunFolder
    state: TrainState
    card_for_step: Callable[[int], str]
    open_start: Callable[[], ModelFiles]

    def begin(self) -> None:
        """Validate the start, or in a resumed run find out what the best model so far is."""
        state = self.state
        if not state.start:
            state.start, state.start_sums = self._measure()
            self.validation.write_predictions(self.folder, "before")
            self._make_start_the_best()
            return

        # model/ may be from after the checkpoint, and a GPU will not repeat those steps exactly.
        stored_best = self.folder.read_best()
        if stored_best:
            state.best, state.best_sums = stored_best

        if state.best["step"] and not self.folder.has_model():
            log.warning(
                "The best model so far is gone from %s. The next validation takes its place.",
                self.folder.path,
            )
            self._make_start_the_best()
        # A stored best that is worse than the start must not stay the one to beat.
        if self.validation.is_better(state.start, state.best):
            self._make_start_the_best()

    def validate(self) -> StepMetrics:
        """Validate the current step, keep it if it is the best, and return its metrics."""
        state = self.state
        self.optimizer.check_weights()
        state.latest, sums = self._measure()

        is_repeated_step = state.step <= state.best["step"]  # the best is from before a resume
        if is_repeated_step:
            state.validations_since_best = 0
        else:
            state.validations_since_best += 1

        if self.validation.beats(state.latest, state.best):
            self._keep_latest(sums)
        elif not state.best["step"]:
            # The report then shows what training did, although model/ will be the start.
            self.validation.write_predictions(self.folder, "after")
            # A model that is still rising towards the start, or a blind guess, deserves patience.
            if not state.runner_up or self.validation.is_better(state.latest, state.runner_up):
                state.runner_up = dict(state.latest)
                state.validations_since_best = 0

        metrics = {}
        for name, score in state.latest.items():
            if name != "step":
                metrics[f"val_{name}"] = score
        return cast(StepMetrics, metrics)

    def finish(self) -> ValidationOutcome:
        """Return the scores for the summary. If no step beat the start, that becomes model/."""
        state = self.state
        if not state.best["step"] and self.validation.beats(state.latest, state.best):
            self.validate()  # model/ was taken away after the last validation
        if not state.best["step"]:
            self._keep_start()

        return ValidationOutcome(
            start=state.start,
            best=state.best,
            baselines=self.validation.baselines,
            val_seconds=round(state.val_seconds, 2),
        )

    def _make_start_the_best(self) -> None:
        self.state.best = dict(self.state.start)
        self.state.best_sums = self.state.start_sums

    def _keep_latest(self, sums: VideoSums) -> None:
        state = self.state
        state.best = dict(state.latest)
        state.best_sums = sums
        state.validations_since_best = 0

        card = self.card_for_step(state.step)
        save_model(self.models.trainable_student, self.folder.model, card)
        self.validation.write_predictions(self.folder, "after")
        # The scores come last, so that they never describe a model that a kill kept from being
        # saved.
        self.folder.write_best(state.best, sums)

    def _keep_start(self) -> None:
        log.warning(
            "No step was better than the start and than a blind guess, so model/ holds the "
            "starting weights. The last step is in %s, and the report shows where it fails.",
            self.folder.checkpoint(self.state.step),
        )
        student = self.models.trainable_student
        start = self.open_start()
        card = self.card_for_step(0)
        save_untrained(student, start, self.folder.model, card)
        self.folder.write_best(self.state.best, self.state.best_sums)

    def _measure(self) -> tuple[ValidationScores, VideoSums]:
        """Return the student's scores as it is now, and the sums by video that they come from."""
        started = time.perf_counter()
        state = self.state
        sums = self.validation.measure(self._models_to_measure(), is_first=not state.step)
        lost_videos = self._rescore_without_lost_videos(sums)
        scores = self.validation.scores(sums, lost_videos)
        state.val_seconds += time.perf_counter() - started

        listing = []
        for name, score in scores.items():
            listing.append(f"{name} {score:.2f}")
        log.info("Validation at step %d: %s.", state.step, ", ".join(listing))
        return {"step": state.step, **scores}, sums

    def _models_to_measure(self) -> ModelSet:
        """Return the models to validate. The untrained student keeps its own input settings."""
        if self.state.step:
            return self.models
        # At the plan's new frame rate the start would do badly, and any step would beat it.
        start = self.models.trainable_student.shown_as(self.open_start())
        return replace(self.models, student=LocalBackend(start))

    def _rescore_without_lost_videos(self, sums: VideoSums) -> set[str]:
        """Score the start and the best without the videos that have been lost, and return those."""
        state = self.state
        if not state.start_sums:
            # A resumed run with no sums cannot score its earlier validations anew.
            if state.step:
                require_videos = on_rank0_and_broadcast(migrations.require_validated_videos)
                require_videos(self.folder.validation("before"), self.validation.bad_videos)
            return set()

        # Scores can be compared only on the videos that the start, the best and this step all read.
        read_by_best_and_latest = state.best_sums.keys() & sums.keys()
        lost = state.start_sums.keys() - read_by_best_and_latest
        state.start |= self.validation.scores(state.start_sums, lost)
        state.best |= self.validation.scores(state.best_sums, lost)
        if lost:
            log.warning(
                "Validations are compared without the videos that one of them lost: %s.",
                quote_names(lost),
            )
        return lost
