"""An objective says what it needs, and gives a loss for each token. A method is a short list of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from video_opd.config.model import InputSpec
from video_opd.data.samples import Sample

if TYPE_CHECKING:
    from torch import Tensor

Need = Literal[
    "student answers",
    "label answers",
    "teacher answers",
    "own answers",
    "labels",
    "reward",
    "teacher",
    "teacher's scores",
    "teacher's vocabulary",
    "reference",
]


class Scored(NamedTuple):
    """Some answers, with a row for each of their tokens. Log-probabilities are finite, and in fp32."""

    tokens: Tensor
    student: Tensor  # tokens × vocabulary
    target: (
        Tensor  # the same from the model that the objective is `scored_by`; empty if there is none
    )


class Answer(NamedTuple):
    """What a reward may look at."""

    text: str
    sample: Sample
    duration: float
    spec: InputSpec


@dataclass(frozen=True, eq=False)
class Objective:
    loss: Callable[[Scored], Tensor]  # one value for each token
    # Sampled, or a span written in the student's words. Its `own` is one that it gave where the teacher failed.
    answers: Literal["student", "label", "teacher", "own"] = "student"
    scored_by: Literal["teacher", "reference"] | None = (
        None  # the reference is the student as it started
    )
    whole_vocabulary: bool = True  # if not, `target` holds only each token's own log-probability
    samples: Literal["all", "labelled", "unlabelled"] = "all"
    weight: float = 1.0
    checked: bool = False  # whether its teacher is checked unless the user says otherwise
    skips: Callable[[Answer], bool] | None = (
        None  # answers that it leaves alone; they still count in the mean
    )
    reward: Callable[[Answer], float] | None = None
    # From the rewards of a query's answers, a factor for each one's loss. At 0, it is not even scored.
    advantages: Callable[[Sequence[float]], Sequence[float]] = tuple
    rollouts: int = 1  # by default; more than 1 means that it compares a query's answers

    @cached_property
    def needs(self) -> set[str]:
        found = {f"{self.answers} answers", self.scored_by, "reward" if self.reward else None}
        found |= {
            "teacher's scores" if self.scored_by == "teacher" else None,
            "teacher" * (self.answers == "teacher"),
        }
        found.add("labels" if self.samples == "labelled" or self.answers == "label" else None)
        found.add(
            "teacher's vocabulary"
            if self.scored_by == "teacher" and self.whole_vocabulary
            else None
        )
        return set(filter(None, found))

    def factors(self, answers: Sequence[Answer]) -> tuple[list[float], list[float]]:
        """For the answers to one query: what each one's loss is multiplied by, and their rewards."""
        if not self.teaches(answers[0].sample):
            return [0.0] * len(answers), []
        rewards = list(map(self.reward, answers)) if self.reward else []
        pairs = zip(
            answers, self.advantages(rewards) if rewards else [1.0] * len(answers), strict=True
        )
        return [
            0.0 if self.skips and self.skips(answer) else self.weight * each
            for answer, each in pairs
        ], rewards

    def teaches(self, sample: Sample) -> bool:
        if self.answers == "own":
            return sample.own is not None
        if (
            self.reward and sample.partial and not sample.labelled
        ):  # a reward would take its empty label for none
            return False
        if ("teacher" in self.needs and not sample.trusted) or (
            self.answers == "teacher" and sample.guess is None
        ):
            return False
        return self.samples != "unlabelled" if sample.labelled else "labels" not in self.needs


@dataclass(frozen=True)
class Method:
    objectives: Sequence[Objective]
    rollouts: int  # sampled for each query
    temperature: float  # for sampled answers, and for all scores of them; labels are scored at 1

    def needs(self, what: Need) -> bool:
        return any(what in objective.needs for objective in self.objectives)

    def teaches(self, sample: Sample) -> bool:
        return any(objective.teaches(sample) for objective in self.objectives)

    @property
    def uses_labels(self) -> bool:
        """Return whether a label can supervise the student, as its answer or through a reward."""
        return self.needs("labels") or self.needs("reward")

    @property
    def mixes(self) -> bool:
        """Whether labelled and unlabelled samples are taught in different ways."""
        return self.needs("labels") and not all(
            "labels" in objective.needs for objective in self.objectives
        )
