"""An objective says what it needs, and gives a loss for each token. A method is a list of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from video_opd.config.inputs import InputSpec
from video_opd.data.samples import Sample
from video_opd.grounding.answers import parse_answer

if TYPE_CHECKING:
    from torch import Tensor

# Where an objective's answers come from. The student's are sampled. The others are spans, which
# are written in the student's answer format.
AnswerSource = Literal["student", "label", "teacher", "pseudo_label"]


@dataclass(frozen=True)
class Answer:
    """One answer to one sample, as rewards and losses see it."""

    text: str
    sample: Sample
    duration: float  # of the video, in seconds
    spec: InputSpec  # the student's

    @property
    def iou(self) -> float | None:
        """Its IoU with the label, or else with a checked answer. None if there is neither."""
        sample = self.sample

        # An empty checked answer says "none", which is something to compare with.
        has_checked_answer = sample.verdict.spans is not None or sample.pseudo_label is not None
        if not (sample.labelled or has_checked_answer):
            return None

        sets = self.spec.sets
        spans = parse_answer(self.text, sets=sets)
        return sample.score(spans, sets=sets)


@dataclass(frozen=True)
class LossInputs:
    """What a loss is computed from: the tokens of some answers, one after another.

    Log-probabilities are finite, in float32, and have had the temperature applied.
    """

    token_ids: Tensor  # tokens
    student_log_probs: Tensor  # tokens × vocabulary, with a gradient
    # tokens × vocabulary, from the model that the objective is `scored_by`. Without
    # `whole_vocabulary` it has only each token's own, and without `scored_by` it is empty.
    teacher_log_probs: Tensor
    answer_indices: Tensor  # tokens; for each, the index of its answer in `answers`
    answers: Sequence[Answer]
    smoothed_targets: Tensor | None = None  # tokens × vocabulary, if the spans are smoothed


@dataclass(frozen=True)
class AnswerWeights:
    """For the answers to one query: what each one's loss is multiplied by, and their rewards."""

    weights: list[float]
    rewards: list[float]  # empty if the objective has no reward


@dataclass(frozen=True, eq=False)
class Objective:
    """One term of a method's loss."""

    loss: Callable[[LossInputs], Tensor]  # returns one value for each token
    answers: AnswerSource = "student"
    scored_by: Literal["teacher", "reference"] | None = None  # the reference is the initial student
    whole_vocabulary: bool = True  # a served teacher can send only each token's own score
    samples: Literal["all", "labelled", "unlabelled"] = "all"
    weight: float = 1.0
    time_smoothing: float = 0.0  # the standard deviation of written boundaries, in seconds
    checked: bool = False  # whether its teacher is vetted, and checked by default
    skips: Callable[[Answer], bool] | None = None  # skipped answers still count in the mean
    reward: Callable[[Answer], float] | None = None
    # Turns the rewards of a query's answers into weights. An answer with weight 0 is not scored.
    advantages: Callable[[Sequence[float]], Sequence[float]] = tuple
    rollouts: int = 1  # by default; more than 1 means that it compares a query's answers

    @property
    def needs_teacher(self) -> bool:
        """Whether it takes a teacher's scores or its spans."""
        return self.scored_by == "teacher" or self.answers == "teacher"

    @property
    def needs_labels(self) -> bool:
        """Whether it can train only on labelled samples."""
        return self.samples == "labelled" or self.answers == "label"

    def supervises(self, sample: Sample) -> bool:
        """Return whether this objective trains on the sample."""
        # Only a sample that nothing else supervises is ever given a pseudo-label.
        if self.answers == "pseudo_label":
            return sample.pseudo_label is not None

        # A reward would take a window that nobody labelled for an empty one.
        if self.reward and sample.partial and not sample.labelled:
            return False

        # The teacher supervises only where it passed its check, and with a span only if it has one.
        if self.needs_teacher and not sample.verdict.passed:
            return False
        if self.answers == "teacher" and sample.verdict.spans is None:
            return False

        if sample.labelled:
            return self.samples != "unlabelled"
        return not self.needs_labels

    def supervises_any(self, samples: Sequence[Sample]) -> bool:
        """Return whether this objective trains on any of the samples."""
        return any(self.supervises(sample) for sample in samples)

    def weigh(self, answers: Sequence[Answer]) -> AnswerWeights:
        """Return the weight of each answer to one query."""
        if not self.supervises(answers[0].sample):
            return AnswerWeights([0.0] * len(answers), [])

        # Without a reward, every answer counts the same.
        rewards = []
        advantages: Sequence[float] = [1.0] * len(answers)
        if self.reward:
            rewards = [self.reward(answer) for answer in answers]
            advantages = self.advantages(rewards)

        weights = []
        for answer, advantage in zip(answers, advantages, strict=True):
            is_skipped = self.skips is not None and self.skips(answer)
            weights.append(0.0 if is_skipped else self.weight * advantage)
        return AnswerWeights(weights, rewards)


@dataclass(frozen=True)
class Method:
    """The objectives of a run. Loading, the dry run and the step all ask it what it needs."""

    objectives: Sequence[Objective]
    rollouts: int  # the answers that are sampled for each query
    temperature: float  # for sampled answers and all scores of them; written spans are scored at 1

    def supervises(self, sample: Sample) -> bool:
        """Return whether any objective trains on the sample."""
        return any(objective.supervises(sample) for objective in self.objectives)

    def supervises_any(self, samples: Sequence[Sample]) -> bool:
        """Return whether any objective trains on any of the samples."""
        return any(self.supervises(sample) for sample in samples)

    @property
    def is_on_policy(self) -> bool:
        """Whether the student samples answers."""
        return self._takes_answers_from("student")

    @property
    def needs_teacher(self) -> bool:
        """Whether it takes a teacher's scores or its spans."""
        return any(objective.needs_teacher for objective in self.objectives)

    @property
    def needs_teacher_spans(self) -> bool:
        """Whether it takes the teacher's answers as labels."""
        return self._takes_answers_from("teacher")

    @property
    def needs_teacher_scores(self) -> bool:
        """Whether a teacher scores the student's tokens, and so must have the same tokenizer."""
        return self._is_scored_by("teacher")

    @property
    def needs_teacher_vocabulary(self) -> bool:
        """Whether it needs the teacher's whole distribution, which a server does not send."""
        for objective in self.objectives:
            if objective.scored_by == "teacher" and objective.whole_vocabulary:
                return True
        return False

    @property
    def needs_reference(self) -> bool:
        """Whether it needs a frozen copy of the initial student."""
        return self._is_scored_by("reference")

    @property
    def needs_pseudo_labels(self) -> bool:
        """Whether the student's own checked answers supervise where the teacher fails."""
        return self._takes_answers_from("pseudo_label")

    @property
    def needs_labels(self) -> bool:
        """Whether any objective can train only on labelled samples."""
        return any(objective.needs_labels for objective in self.objectives)

    @property
    def has_reward(self) -> bool:
        """Whether answers are rewarded."""
        return any(objective.reward for objective in self.objectives)

    @property
    def has_checked_teacher(self) -> bool:
        """Whether its teacher is vetted against the labels, and checked by default."""
        return any(objective.checked for objective in self.objectives)

    @property
    def uses_labels(self) -> bool:
        """Whether a label can supervise the student, as its answer or through a reward."""
        return self.needs_labels or self.has_reward

    @property
    def mixes(self) -> bool:
        """Whether labelled and unlabelled samples are supervised in different ways."""
        # Some objectives train only on labels, and another can do without.
        all_need_labels = all(objective.needs_labels for objective in self.objectives)
        return self.needs_labels and not all_need_labels

    @property
    def teacher_supervises_labelled(self) -> bool:
        """Whether the teacher is asked about the samples that have a label, too."""
        if not self.mixes:
            return True

        for objective in self.objectives:
            if objective.needs_teacher and objective.samples != "unlabelled":
                return True
        return False

    def _is_scored_by(self, model: Literal["teacher", "reference"]) -> bool:
        return any(objective.scored_by == model for objective in self.objectives)

    def _takes_answers_from(self, source: AnswerSource) -> bool:
        return any(objective.answers == source for objective in self.objectives)
