"""GRPO: of a query's answers, those with more reward than the rest become likelier."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from video_opd.grounding.answers import parse_answer
from video_opd.grounding.prompts import is_well_formed
from video_opd.grounding.rewards import REWARDS
from video_opd.objectives.imitation import EXACT, teacher_term
from video_opd.objectives.losses import policy_gradient
from video_opd.objectives.method import Answer, Objective
from video_opd.objectives.own_reward import own_reward


def grpo(
    reward: str,
    format_reward: float,
    reference_kl: float,
    teacher_weight: float | None,
    teacher_loss: str | None,
    estimator: str,
) -> list[Objective]:
    """GRPO's own loss stays near 0 whatever is learned, so look at the reward."""
    policy = Objective(
        lambda s: policy_gradient(s.student, s.tokens),
        samples="labelled" if reward in REWARDS else "all",
        reward=partial(span_reward, reward, format_reward),
        advantages=group_advantages,
        rollouts=8,
    )
    anchor = replace(EXACT, scored_by="reference", samples=policy.samples, weight=reference_kl)
    teacher = replace(teacher_term(teacher_loss, estimator), weight=teacher_weight or 0.0)
    return [objective for objective in (policy, anchor, teacher) if objective.weight]


def span_reward(name: str, format_reward: float, answer: Answer) -> float:
    text, sample, duration, spec = answer
    spans = parse_answer(text, spec.sets)
    well_formed = spans is not None and is_well_formed(
        text, spec.answer_format, spec.thinking, spec.sets
    )
    if name not in REWARDS:
        return own_reward(name)(answer) + format_reward * well_formed
    measure = None if name == "iou" else partial(REWARDS[name], duration=duration)
    return sample.score(spans, spec.sets, measure) + format_reward * well_formed


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """(r − mean) / deviation. Answers that are all equally good teach nothing."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / deviation if deviation > 1e-9 else 0.0 for reward in rewards]
