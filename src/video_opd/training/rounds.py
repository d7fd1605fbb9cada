"""What each round trains on: all the samples, or those that TVDF selects for it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from video_opd.curriculum.candidates import explain_drops
from video_opd.curriculum.score_cache import scores_folder
from video_opd.curriculum.scoring import ScoreCache
from video_opd.curriculum.selection_file import write_selection
from video_opd.curriculum.tvdf import choose
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.method import Method
from video_opd.training.batches import Round, plan_round, steps_of_round
from video_opd.training.completion import has_partial_labels
from video_opd.training.config import RunConfig
from video_opd.training.run_folder import RunFolder
from video_opd.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitPool:
    """A run's samples, divided by whether they take part in the selection."""

    candidates: list[Sample]
    always_kept: list[Sample]  # their labels supervise by themselves


def split_pool(samples: Sequence[Sample], method: Method) -> SplitPool:
    """Return the samples to select from. A method that mixes keeps all the labelled ones."""
    labelled = []
    unlabelled = []
    for sample in samples:
        if sample.labelled:
            labelled.append(sample)
        else:
            unlabelled.append(sample)

    # If every sample has a label, keeping them all would leave nothing to select from.
    if method.mixes and unlabelled:
        return SplitPool(candidates=unlabelled, always_kept=labelled)
    return SplitPool(candidates=list(samples), always_kept=[])


@dataclass(frozen=True)
class Curriculum:
    """Makes a run's rounds, and records each selection in its state and its folder."""

    models: ModelSet
    samples: Sequence[Sample]
    config: RunConfig
    failures: FailureTracker
    state: TrainState
    starts_warm: bool = False  # whether vetting trained the student before the first round

    def rounds(self) -> Iterator[Round]:
        """Yield the remaining rounds. Each is selected by the student as the last one left it."""
        options = self.config.curriculum
        for number in range(self.state.round, options.rounds + 1):
            # A resumed round keeps its selection, since the student has changed since it was made.
            is_selected = self.state.selected_keys is not None and number == self.state.round
            if options.select and not is_selected:
                self._select(number, options.select)

            round_ = self._plan(number)
            _log_round(round_, number, options.rounds)
            yield round_

    def _select(self, number: int, count: int) -> None:
        """Select a round's samples, write them down, and move the state to that round's start."""
        config = self.config
        pool = split_pool(self.samples, config.resolved_method)

        # Scores are cached under the student's files, which a trained student no longer matches.
        starts_changed = self.starts_warm or config.optimizer.align_features
        is_trained = number > 1 or starts_changed or bool(config.output.continue_from)
        cache = ScoreCache(
            self.models,
            config.selection,
            config.sampling.temperature,
            scores_folder(config.selection.score_cache, config.job.out),
            student_is_trained=is_trained,
        )
        seed = f"{config.sampling.seed} {number}"
        selection = choose(pool.candidates, count, cache, self.failures, seed)

        # A chosen video is read anyway, so its other queries cost little.
        others = selection.others if config.curriculum.other_queries else []
        taken = selection.chosen + others
        folder = RunFolder(config.job.out)
        write_selection(folder.selection(number), taken, config.teachers.route_by)
        if selection.histogram:
            folder.write_pool(number, selection.histogram)

        reasons = explain_drops(selection.report["dropped"]) or "all"
        log.info(
            "Chose %d of %d samples: %s.", len(selection.chosen), len(pool.candidates), reasons
        )

        keys = [candidate.sample.key for candidate in taken]
        for sample in pool.always_kept:
            if sample.path:
                keys.append(sample.key)

        state = self.state
        state.round = number
        state.round_step = 0
        state.selected_keys = keys
        state.selection = selection.report
        state.selection["other_queries"] = len(others)

    def _plan(self, number: int) -> Round:
        """Return a round over the selected samples, or over all whose videos were found."""
        method = self.config.resolved_method
        options = self.config.batches
        steps = self._steps(number)

        samples = [sample for sample in self.samples if sample.path]
        if self.state.selected_keys:
            # The samples take the selection's order, which the shuffle of each epoch starts from.
            by_key = {sample.key: sample for sample in samples}
            samples = [by_key[key] for key in self.state.selected_keys]

        # Only a student that can say none has any use for unlabelled footage.
        completes_labels = self.models.sets and method.uses_labels and has_partial_labels(samples)

        # Unless a check of the student may yet give it a target, an unsupervised sample is dropped.
        round_ = plan_round(samples, options, method, steps)
        if not round_.student_checks:
            supervised = []
            for sample in samples:
                if method.supervises(sample) or (completes_labels and sample.partial):
                    supervised.append(sample)
            round_ = plan_round(supervised, options, method, steps)
        return round_.with_label_checks() if completes_labels else round_

    def _steps(self, number: int) -> int | None:
        """Return a round's share of --steps, or None if the epochs decide its length."""
        total_steps = self.config.batches.steps
        round_count = self.config.curriculum.rounds
        # The last round takes all that are left, which is more than its share if a run was made
        # longer.
        if total_steps and number == round_count:
            steps_of_earlier_rounds = self.state.step - self.state.round_step
            return total_steps - steps_of_earlier_rounds
        return steps_of_round(total_steps, number, round_count)


def _log_round(round_: Round, number: int, round_count: int) -> None:
    """Say how long a round is, and how much it trains on."""
    heading = ""
    if round_count > 1:
        heading = f"Round {number} of {round_count}: "

    samples = round_.samples
    paths = {sample.path for sample in samples}
    log.info(
        "%s%d steps on %d queries of %d videos.", heading, round_.steps, len(samples), len(paths)
    )
