"""What a method does with one video: where its answers come from, and its loss on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from video_opd.data.samples import Sample
from video_opd.grounding.prompts import write_answer
from video_opd.methods.losses import cross_entropy, reverse_kl, sampled_reverse_kl
from video_opd.models.engine import Model
from video_opd.models.prompter import Prefix
from video_opd.models.viewing import Branch, Viewing
from video_opd.training.config import TrainConfig


def watch(models: Sequence[Model], prefixes: Sequence[Prefix]) -> list[Viewing]:
    """The student's viewing, then the teacher's if there is one. The teacher is frozen, so it builds no graph."""
    return [model.watch(prefix) for model, prefix in zip(models, prefixes, strict=True)]


def distil(
    viewings: Sequence[Viewing], samples: Sequence[Sample], config: TrainConfig, step: int
) -> tuple[float, list[Branch]]:
    """On-policy distillation: the student answers, and the teacher scores every token."""
    student, teacher = viewings
    rollouts = [(sample, rollout) for sample in samples for rollout in range(config.rollouts)]
    # Randomness belongs to the sample and the step, so it is the same however the work is divided.
    seeds = [f"{config.seed} {step} {s.video} {s.line} {s.query} {rollout}" for s, rollout in rollouts]
    answers = student.answer([sample.query for sample, _ in rollouts], config.temperature, seeds)

    def loss(branches: Sequence[Branch]) -> Tensor:
        theirs = teacher.log_probs(branches, config.temperature)
        ours = student.log_probs(branches, config.temperature)
        if config.estimator == "exact":
            return reverse_kl(ours, theirs)
        return sampled_reverse_kl(ours, theirs, _tokens(branches, ours.device))

    return student.total(loss, answers), answers


def imitate(
    viewings: Sequence[Viewing], samples: Sequence[Sample], config: TrainConfig, step: int
) -> tuple[float, list[Branch]]:
    """Supervised fine-tuning: the answer is the label's first window."""
    (student,) = viewings
    prompter, end = student.prompter, student.vocabulary.ends[0]
    answers = [
        Branch(sample.query, (*prompter.answer(write_answer(prompter.view.answer_format, sample.spans[0])), end))
        for sample in samples
    ]

    def loss(branches: Sequence[Branch]) -> Tensor:
        ours = student.log_probs(branches)
        return cross_entropy(ours, _tokens(branches, ours.device))

    return student.total(loss, answers), answers


# Each returns the loss summed over its answers, and those answers. With gradient on, it has backpropagated.
METHODS = {"opd": distil, "sft": imitate}


def _tokens(branches: Sequence[Branch], device: torch.device) -> Tensor:
    return torch.tensor([token for branch in branches for token in branch.answer], device=device)
