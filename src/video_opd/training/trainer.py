"""The one training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice

from video_opd.data.failures import FailureTracker
from video_opd.distributed import world
from video_opd.distributed.devices import peak_memory_gb
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.distributed.videos import shard_batches, sync_bad_videos, token_costs
from video_opd.inference.model_set import ModelSet
from video_opd.models.saving import save_model
from video_opd.training.alignment import align_features, awaits_alignment
from video_opd.training.augmentation import SeededSamples, load_for_step
from video_opd.training.batches import Round
from video_opd.training.best_model import BestModelTracker
from video_opd.training.checkpoints import save_checkpoint, save_state
from video_opd.training.model_card import model_card
from video_opd.training.optimizer import Optimizer, learning_rate_at
from video_opd.training.preparation import PreparedRun
from video_opd.training.records import CheckCost, StepMetrics, TrainSummary
from video_opd.training.rounds import Curriculum
from video_opd.training.run_folder import RunFolder
from video_opd.training.self_training import SelfTraining
from video_opd.training.state import TrainState
from video_opd.training.step import LoadedBatch, train_step
from video_opd.training.teacher_check import CheckedRun
from video_opd.utils.errors import Stopped
from video_opd.utils.progress import progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60  # unless save_every is given
_VALIDATIONS_PER_ROUND = 5  # unless val_every is given


class Trainer:
    """Takes a run from its state to its end: it steps, validates, logs and saves."""

    def __init__(
        self,
        run: PreparedRun,
        models: ModelSet,
        optimizer: Optimizer,
        state: TrainState,
        failures: FailureTracker,
        track: Callable[[StepMetrics], None] | None = None,
    ) -> None:
        self._run = run
        self._config = run.config
        self._method = run.config.resolved_method
        self._folder = RunFolder(run.config.job.out)
        self._models = models
        self._student = models.trainable_student
        self._optimizer = optimizer
        self._state = state
        self._failures = failures
        self._track = track

        self._best = None
        if run.validation:
            self._best = BestModelTracker(
                run.validation, models, optimizer, self._folder, state, self._card, run.open_start
            )

        # The clock is set back by the time that a resumed run has had already.
        self._started_at = time.perf_counter() - state.seconds
        self._saved_at = time.perf_counter()
        self._saved_step = state.step
        self._check_cost: CheckCost | None = None
        self._needs_completed_nones = False  # whether only completed labels can teach "none"
        # A saved model records the longest video that it was trained on.
        self._student.files.longest_video = state.longest_video

    def train(self, checked: CheckedRun) -> TrainSummary:
        """Train, and leave the best model in model/, or without validation the last."""
        self._check_cost = checked.cost
        curriculum = Curriculum(
            self._models,
            checked.samples,
            self._config,
            self._failures,
            self._state,
            starts_warm=bool(checked.warm_weights),
        )

        try:
            # A stop on one rank must be raised on all of them here, since saving takes them all.
            with world.propagate_errors():
                if self._best:
                    self._best.begin()
                if not self._state.step:
                    self._set_starting_weights(checked)

                for round_ in curriculum.rounds():
                    self._train_round(round_)
                    if self._should_stop_early:
                        break
        except Stopped:  # it comes between videos, so the weights are those of the last whole step
            self._save_checkpoint()
            raise

        summary = self._finish()
        if checked.report:
            summary["teacher_check"] = checked.report
        return summary

    @property
    def _should_stop_early(self) -> bool:
        patience = self._config.validation.patience or math.inf
        return self._state.validations_since_best >= patience

    def _set_starting_weights(self, checked: CheckedRun) -> None:
        """Replace the start, which has been validated, with the warm and aligned student."""
        # A run that continues from another keeps that one's alignment.
        is_to_align = awaits_alignment(self._student)

        if checked.warm_weights:
            self._optimizer.set_weights(checked.warm_weights)
            checked.warm_weights.clear()  # they are as large as the model

        # The warm-up aligned it with the labels alone, and now there are the teacher's answers too.
        if is_to_align:
            seed = self._config.sampling.seed
            if align_features(self._models, checked.samples, self._failures, seed):
                self._optimizer.restart_average()

    def _train_round(self, round_: Round) -> None:
        """Take the round's remaining steps, with its checks of the student between them."""
        state = self._state
        self._needs_completed_nones = round_.has_only_unknown_negatives()
        if state.unlogged:  # the run was stopped while it validated this step
            self._finish_step(state.unlogged, round_)
        if state.step and not state.round_step:
            # The last round ended in a checkpoint, which now learns of this one's selection.
            save_state(self._folder.checkpoint(state.step), state)

        self_training = SelfTraining(
            self._models,
            round_,
            self._method,
            self._config.check_config,
            self._config.sampling.seed,
            self._failures,
            state,
        )
        # Ranks share a batch by its videos' numbers of tokens, so that they finish together.
        cost = token_costs(round_.videos, self._student.prompt_builder.video_tokens)
        load = partial(load_for_step, self._models, self._method, self._config.batches)

        # Videos load ahead only as far as the next check, which may change their targets.
        while state.round_step < round_.steps and not self._should_stop_early:
            self_training.run_due_checks()
            supervised_batches = self._batches_until_check(round_, self_training)

            workers = self._models.workers
            loaded = shard_batches(supervised_batches, cost, load, workers, self._failures)
            with closing(loaded):
                self._take_steps(loaded, round_)

    def _batches_until_check(
        self, round_: Round, self_training: SelfTraining
    ) -> Iterator[list[SeededSamples]]:
        """Return each step's videos with their targets, from now until the round's next check."""
        state = self._state
        step_count = round_.next_check(state.round_step) - state.round_step
        remaining_batches = round_.batches(self._config.sampling.seed, state.round_step)
        batches = islice(remaining_batches, step_count)

        # The steps are numbered now, since the state moves on while the loader reads ahead.
        numbered = enumerate(batches, state.step + 1)
        return (self_training.supervise(batch, step) for step, batch in numbered)

    def _take_steps(self, batches: Iterator[LoadedBatch], round_: Round) -> None:
        state = self._state
        seed = self._config.sampling.seed

        with progress("Training", round_.steps, state.round_step) as advance:
            for batch in batches:
                # Each round has a schedule of its own, with a new warm-up.
                lr = learning_rate_at(state.round_step + 1, round_.steps, self._config.optimizer)
                step = state.step + 1
                metrics = train_step(batch, self._optimizer, self._method, seed, step, lr)
                self._count_step(metrics)
                self._finish_step(metrics, round_)

                # Each rank has seen only its own videos fail, and all must decide alike whether to
                # stop.
                sync_bad_videos(self._failures)
                advance(_progress_note(metrics))
                if self._should_stop_early:
                    break

    def _count_step(self, metrics: StepMetrics) -> None:
        """Advance the state by a step, and add to its metrics what was done before it."""
        state = self._state
        state.step += 1
        state.round_step += 1
        state.longest_video = max(state.longest_video, metrics["longest_video"])
        self._student.files.longest_video = state.longest_video

        if state.student_check:
            metrics["student_check"] = state.student_check
        if state.label_check:
            metrics["label_check"] = state.label_check
        state.student_check = None
        state.label_check = None

        if state.step == 1 and self._check_cost:
            metrics["teacher_check"] = self._check_cost
        # The first step is enough to show that the limit is wrong, so this is said only once.
        are_most_cut = 2 * metrics["cut"] > metrics["answers"]
        if state.step == 1 and are_most_cut:
            log.warning(
                "Most answers were cut before their end. "
                "If they need the room, raise --max-new-tokens."
            )

        # If validation is stopped, the checkpoint keeps these for the resumed run to log.
        state.unlogged = metrics

    def _finish_step(self, metrics: StepMetrics, round_: Round) -> None:
        """Validate, log and save the latest step, as each is due."""
        state = self._state
        if state.selection:
            metrics["round"] = state.round
            if state.round_step == 1:
                metrics["selection"] = state.selection

        ends_round = state.round_step == round_.steps
        default_interval = math.ceil(round_.steps / _VALIDATIONS_PER_ROUND)
        interval = self._config.validation.val_every or default_interval
        is_validation_due = ends_round or state.round_step % interval == 0
        if self._best and is_validation_due:
            metrics.update(self._best.validate())

        self._folder.log_step(metrics)
        if self._track:
            self._track(metrics)
        state.unlogged = None

        # The next round is selected by these very weights, so they are always saved.
        is_between_rounds = ends_round and state.round < self._config.curriculum.rounds
        if self._is_checkpoint_due() or is_between_rounds:
            self._save_checkpoint()

    @on_rank0_and_broadcast  # since the ranks' clocks differ
    def _is_checkpoint_due(self) -> bool:
        save_every = self._config.output.save_every
        if save_every:
            return self._state.step % save_every == 0
        return time.perf_counter() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def _save_checkpoint(self) -> None:
        """Save the current step, unless it is saved already."""
        state = self._state
        if state.step <= self._saved_step:
            return

        self._optimizer.check_weights()
        self._sync_stats()
        card = self._card(state.step)
        keep = self._config.output.keep_checkpoints
        save_checkpoint(self._folder, self._student, self._optimizer, state, card, keep)

        self._saved_step = state.step
        self._saved_at = time.perf_counter()

    def _card(self, step: int) -> str:
        """Return the model card of the weights after this step."""
        state = self._state
        # A card shows scores only if they were measured on these very weights.
        scores = {}
        for validated in (state.start, state.latest):
            if validated.get("step") == step:
                scores = validated

        files = self._student.files if step else self._run.open_start()
        return model_card(self._config, files, step, state.start, scores)

    def _sync_stats(self) -> None:
        """Bring the state's time and its list of bad videos up to date, from all ranks."""
        self._state.seconds = round(time.perf_counter() - self._started_at, 2)

        bad_videos = dict(self._failures.reasons)
        if self._run.validation:
            bad_videos |= self._run.validation.bad_videos
        for rank_bad_videos in world.gather(bad_videos):
            self._state.bad_videos |= rank_bad_videos

    def _finish(self) -> TrainSummary:
        """Write the model and the last checkpoint, and return the summary."""
        state = self._state
        self._optimizer.check_weights()

        # A completed label with no spans is the answer none.
        has_completed_none = not all(state.completed_labels.values())
        if self._needs_completed_nones and not has_completed_none:
            log.warning(
                "The student found too few of the labelled events to be trusted with the "
                "unlabelled footage, so it has not learned to say none. Give more --steps, or "
                "--exhaustive-labels if every occurrence is labelled."
            )

        outcome = self._best.finish() if self._best else None
        # With validation, model/ has been written already.
        if outcome is None:
            save_model(self._student, self._folder.model, self._card(state.step))
        elif self._should_stop_early:
            outcome["stopped_early"] = True

        state.validations_since_best = 0  # for a run that is made longer from this checkpoint
        self._save_checkpoint()
        # If the last step was saved already, its state still has to be brought up to date.
        save_state(self._folder.checkpoint(state.step), state)
        self._sync_stats()

        # A rank on a CPU has None.
        peaks = world.gather(peak_memory_gb(self._student.device))
        return {
            "model": str(self._folder.model),
            "steps": state.step,
            "seconds": state.seconds,
            "peak_memory_gb": max(peaks, key=lambda gigabytes: gigabytes or 0),
            "fast_paths": self._models.fast_paths,
            **(outcome or {}),
            "bad_videos": state.bad_videos,
        }


def _progress_note(metrics: StepMetrics) -> str:
    # A reward says more than the loss of grpo, whose advantages add up to zero.
    if metrics.get("reward"):
        return f"reward {metrics['reward']:.3f}"
    if metrics["loss"]:
        return f"loss {metrics['loss']:.3f}"
    return ""
