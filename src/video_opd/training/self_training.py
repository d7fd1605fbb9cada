"""What the student's own answers add to a round: pseudo-labels, and completed partial labels."""

import logging
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random

from video_opd.curriculum.teacher_check import check_student
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.data.failures import FailureTracker
from video_opd.data.samples import Sample, VideoSamples
from video_opd.inference.model_set import ModelSet
from video_opd.objectives.method import Method
from video_opd.training.augmentation import SeededSamples, with_seed
from video_opd.training.batches import Batch, Round, is_self_taught
from video_opd.training.completion import complete_labels, with_completion, with_evidence
from video_opd.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass
class SelfTraining:
    """Runs a round's checks of the student, and gives each batch what they have found."""

    models: ModelSet
    round: Round
    method: Method
    check_config: CheckConfig
    seed: int
    failures: FailureTracker
    state: TrainState

    def __post_init__(self) -> None:
        # Only a round with checks keeps videos that nothing supervises yet, and so needs
        # substitutes.
        has_checks = self.round.student_checks or self.round.label_checks
        self._spare_videos = self.round.labelled_videos if has_checks else []

    def run_due_checks(self) -> None:
        """Check the student, if the round has reached a step where that is due."""
        if self.state.round_step in self.round.student_checks:
            self._update_pseudo_labels()
        if self.state.round_step in self.round.label_checks:
            self._complete_labels()

    def supervise(self, batch: Batch, step: int) -> list[SeededSamples]:
        """Return a step's videos. One that nothing supervises yet gives way to a labelled one."""
        seed = f"{self.seed} {step}"

        videos = []
        supervised = []
        for video in batch:
            with_targets = self._with_targets(video)
            videos.append(with_targets)
            if self.method.supervises_any(with_targets):
                supervised.append(with_targets)

        vacancies = len(videos) - len(supervised)
        if vacancies and self._spare_videos:
            videos = supervised
            for video in self._substitutes(batch, seed)[:vacancies]:
                videos.append(self._with_targets(video))
        return with_seed(videos, seed)

    def _substitutes(self, batch: Batch, seed: str) -> Batch:
        """Return some labelled videos at random, none of which is in the batch."""
        count = min(len(self._spare_videos), len(batch))
        # A video is known by its first sample's key.
        keys_in_batch = {video[0].key for video in batch}

        substitutes = []
        for video in Random(seed).sample(self._spare_videos, count):
            if video[0].key not in keys_in_batch:
                substitutes.append(video)
        return substitutes

    def _with_targets(self, video: VideoSamples) -> VideoSamples:
        return [self._with_target(sample) for sample in video]

    def _with_target(self, sample: Sample) -> Sample:
        """Return the sample with its pseudo-label or its completed label, if it has one by now."""
        if sample.rejected and sample.key in self.state.pseudo_labels:
            return replace(sample, pseudo_label=self.state.pseudo_labels[sample.key])
        return with_completion(sample, self.state.completed_labels)

    def _update_pseudo_labels(self) -> None:
        """Have the student answer the queries that the teacher failed, and keep what passes."""
        state = self.state
        samples = [sample for sample in self.round.samples if is_self_taught(sample)]

        # Answers from before the first step are not checked. They only keep the student from
        # drifting, and are dropped at the first real check.
        is_before_training = state.round_step == 0
        config = self.check_config
        if is_before_training:
            config = replace(config, kind="none")
        result = check_student(self.models, samples, config, self.failures)

        # The first real check comes after one interval, so only later ones follow checked labels.
        check_interval = self.round.student_checks.step
        has_checked_labels = state.round_step > check_interval
        earlier_labels = state.pseudo_labels if has_checked_labels else {}
        # A query that passed an earlier check keeps that answer until a new one passes.
        state.pseudo_labels = earlier_labels | result.spans
        state.student_check = result.report

        log.info(
            "The student %s %d of the %d queries that the teacher failed.",
            "is held to its first answer on" if is_before_training else "passed its own check on",
            len(result.spans),
            len(samples),
        )

    def _complete_labels(self) -> None:
        """Have the student complete the partial labels of the videos up to its next check."""
        state = self.state
        remaining_batches = self.round.batches(self.seed, state.round_step)
        check_interval = self.round.label_checks.step

        # A video may come up several times before the next check, and is asked about once.
        distinct_videos = {}
        for batch in islice(remaining_batches, check_interval):
            for video in batch:
                distinct_videos[video[0].key] = video
        samples = list(chain.from_iterable(distinct_videos.values()))

        # The student's none counts only for a query whose labelled events it is seen to find.
        samples = with_evidence(samples, self.round.samples)
        completion = complete_labels(self.models, samples, self.failures)
        state.completed_labels = completion.after(state.completed_labels)
        state.label_check = completion.report

        unknown_count = completion.report["unknown"]
        if unknown_count:
            log.info(
                "The student is sure that %d of %d unlabelled windows do not hold their query.",
                completion.report["empty"],
                unknown_count,
            )
