"""GRPO: of a query's answers, those with more reward than the rest become likelier."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from video_opd.config.plugins import Function, is_plugin
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.prompts import is_well_formed
from video_opd.grounding.rewards import REWARDS
from video_opd.objectives.custom import custom_reward
from video_opd.objectives.imitation import EXACT_REVERSE_KL, TeacherLoss, teacher_term
from video_opd.objectives.losses import policy_gradient
from video_opd.objectives.method import Answer, LossInputs, Objective

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_ROLLOUTS = 8
# Equal rewards can differ by rounding, which dividing by their deviation would blow up.
_MIN_DEVIATION = 1e-9


def grpo(
    *,
    reward: str | Function,
    format_reward: float,
    reference_kl: float,
    teacher_weight: float | None,
    teacher_loss: TeacherLoss,
    estimator: str,
) -> list[Objective]:
    """GRPO's own loss stays near 0 whatever is learned, so look at the reward."""
    policy = Objective(
        _policy_loss,
        samples="all" if is_plugin(reward) else "labelled",  # a custom reward may need no label
        reward=partial(span_reward, reward, format_reward),
        advantages=group_advantages,
        rollouts=_DEFAULT_ROLLOUTS,
    )

    # The KL to the initial student keeps the policy from drifting to exploit the reward.
    anchor = replace(
        EXACT_REVERSE_KL, scored_by="reference", samples=policy.samples, weight=reference_kl
    )
    distillation = replace(teacher_term(teacher_loss, estimator), weight=teacher_weight or 0.0)

    # A term of weight 0 is left out, so that its model is never loaded.
    objectives = [policy]
    if anchor.weight:
        objectives.append(anchor)
    if distillation.weight:
        objectives.append(distillation)
    return objectives


def span_reward(reward: str | Function, format_reward: float, answer: Answer) -> float:
    """Return an answer's reward for its spans, plus `format_reward` if it is well formed."""
    spec = answer.spec
    spans = parse_answer(answer.text, sets=spec.sets)

    if isinstance(reward, str) and reward in REWARDS:
        # With no other measure, a set of spans is scored by the IoU of its union.
        measure = None
        if reward != "iou":
            measure = partial(REWARDS[reward], duration=answer.duration)
        total = answer.sample.score(spans, sets=spec.sets, measure=measure)
    else:
        total = custom_reward(reward, answer)

    # An answer in the right form that gives no readable span earns nothing for its form.
    if spans is None:
        return total
    if is_well_formed(answer.text, spec.answer_format, thinking=spec.thinking, sets=spec.sets):
        total += format_reward
    return total


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Return (reward − mean) / deviation for each answer, or zeros if all are equally good."""
    mean = statistics.fmean(rewards)
    deviation = statistics.stdev(rewards)
    if deviation <= _MIN_DEVIATION:
        return [0.0] * len(rewards)
    return [(reward - mean) / deviation for reward in rewards]


def _policy_loss(inputs: LossInputs) -> Tensor:
    # The step multiplies this by each answer's weight, which holds its advantage.
    return policy_gradient(inputs.student_log_probs, inputs.token_ids)
