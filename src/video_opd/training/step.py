"""What a method does with one video: where its answers come from, and its loss on them."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from video_opd.curriculum.samplers import SOLVED
from video_opd.data.samples import Sample
from video_opd.grounding.answers import parse_spans
from video_opd.grounding.prompts import is_well_formed, write_answer
from video_opd.grounding.rewards import REWARDS
from video_opd.grounding.spans import best_match
from video_opd.methods import losses
from video_opd.models.cast import Scene
from video_opd.models.devices import send
from video_opd.models.viewing import Branch
from video_opd.training.config import TrainConfig
from video_opd.training.notes import Notes


class Rollout(NamedTuple):
    sample: Sample
    branch: Branch
    advantage: float = 0.0  # GRPO's


def learn(
    scene: Scene, samples: Sequence[Sample], config: TrainConfig, step: int, notes: Notes | None = None
) -> Counter[Any]:
    """Returns sums over the video's answers, the loss among them. With gradient on, it has backpropagated."""
    notes, device = notes or Notes(), scene.cast.student.device
    notes.lap("videos", device)
    rollouts = _sampled(scene, samples, config, step) if config.on_policy else _labels(scene, samples)
    notes.lap("student", device)
    sums: Counter[Any] = Counter(answers=len(rollouts), answer_tokens=sum(len(r.branch.answer) for r in rollouts))
    sums["cut"] = sum(rollout.branch.answer[-1] not in scene.cast.student.vocabulary.ends for rollout in rollouts)
    if config.method == "grpo":
        rewards = [_reward(scene, rollout, config) for rollout in rollouts]
        sums.update({"reward": sum(rewards)})
        rollouts = _with_advantages(rollouts, rewards, config)
    elif config.method == "opd" and config.coupling:
        rollouts = [r for r in rollouts if r.sample.iou(parse_spans(scene.student.text(r.branch))) < SOLVED]
    if config.distils:
        for rollout in rollouts:
            scene.teacher(rollout.sample).expect(rollout.branch)
        notes.lap("teacher", device)
    loss = scene.student.total(lambda some: _loss(scene, config, rollouts[some], notes), [r.branch for r in rollouts])
    notes.lap("learning", device)
    sums.update({"trained": len(rollouts), "loss": loss})
    return sums


def _loss(scene: Scene, config: TrainConfig, rollouts: Sequence[Rollout], notes: Notes) -> Tensor:
    temperature = config.temperature if config.on_policy else 1.0
    branches = [rollout.branch for rollout in rollouts]
    student = scene.student.log_probs(branches, temperature)
    device = student.device
    tokens = send([token for branch in branches for token in branch.answer], device)
    if config.method == "sft":
        return losses.cross_entropy(student, tokens)
    if config.method == "grpo":
        advantages = send([rollout.advantage for rollout in rollouts for _ in rollout.branch.answer], device)
        loss = losses.policy_gradient(student, tokens, advantages)
        if scene.cast.reference:
            start = scene.viewing(scene.cast.reference).log_probs(branches, temperature)
            loss = loss + config.reference_kl * losses.reverse_kl(student, start)
        return loss
    whole = config.method == "op-fkd" or (config.method == "opd" and config.estimator == "exact")
    parts = [
        send((viewing.log_probs if whole else viewing.token_log_probs)([r.branch for r in its], temperature), device)
        for viewing, its in groupby(rollouts, key=lambda rollout: scene.teacher(rollout.sample))
    ]
    teacher = torch.cat(parts) if len(parts) > 1 else parts[0]
    rewards = (losses.at(teacher, tokens) if whole else teacher) - losses.at(student.detach(), tokens)
    notes.rewards([(rollout.sample, rollout.branch) for rollout in rollouts], rewards, scene.student.prompter)
    if not whole:  # op-rkd is this on the label's tokens
        return losses.sampled_reverse_kl(student, teacher, tokens)
    return (losses.forward_kl if config.method == "op-fkd" else losses.reverse_kl)(student, teacher)


def _sampled(scene: Scene, samples: Sequence[Sample], config: TrainConfig, step: int) -> list[Rollout]:
    asked = [(sample, index) for sample in samples for index in range(config.answers_per_query)]
    # Randomness belongs to the sample and the step, so it is the same however the work is divided.
    seeds = [f"{config.seed} {step} {s.video} {s.line} {s.query} {index}" for s, index in asked]
    branches = scene.student.answer([sample.query for sample, _ in asked], config.temperature, seeds)
    return [Rollout(sample, branch) for (sample, _), branch in zip(asked, branches, strict=True)]


def _labels(scene: Scene, samples: Sequence[Sample]) -> list[Rollout]:
    """Each sample's first window, as the student would write it."""
    prompter, end = scene.student.prompter, scene.student.vocabulary.ends[0]
    texts = (write_answer(prompter.view.answer_format, sample.spans[0]) for sample in samples)
    return [Rollout(s, Branch(s.query, (*prompter.answer(text), end))) for s, text in zip(samples, texts, strict=True)]


def _with_advantages(rollouts: list[Rollout], rewards: list[float], config: TrainConfig) -> list[Rollout]:
    """An answer with no advantage has no gradient, so unless there is a KL to pay it is not scored."""
    size = config.answers_per_query
    groups = (losses.group_advantages(rewards[at : at + size]) for at in range(0, len(rewards), size))
    pairs = zip(rollouts, chain.from_iterable(groups), strict=True)
    return [rollout._replace(advantage=a) for rollout, a in pairs if a or config.reference_kl]


def _reward(scene: Scene, rollout: Rollout, config: TrainConfig) -> float:
    text, sample = scene.student.text(rollout.branch), rollout.sample
    if not (spans := parse_spans(text)):
        return 0.0
    fit = best_match(
        spans, sample.spans, sample.best_of, lambda span, label: REWARDS[config.reward](span, label, scene.duration)
    )
    view = scene.student.prompter.view
    return fit + config.format_reward * is_well_formed(text, view.answer_format, view.thinking)
