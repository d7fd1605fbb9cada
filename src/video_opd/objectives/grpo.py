"""GRPO: of a query's answers, those with more reward than the rest become likelier."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from video_opd.grounding.answers import parse_spans
from video_opd.grounding.prompts import is_well_formed
from video_opd.grounding.rewards import REWARDS
from video_opd.grounding.spans import best_match
from video_opd.objectives.imitation import EXACT
from video_opd.objectives.losses import policy_gradient
from video_opd.objectives.method import Answer, Objective


def grpo(reward: str, format_reward: float, reference_kl: float) -> list[Objective]:
    """The loss stays near 0 whatever is learned, so look at the reward."""
    policy = Objective(
        lambda s: policy_gradient(s.student, s.tokens),
        samples="labelled",
        reward=partial(span_reward, reward, format_reward),
        advantages=group_advantages,
        rollouts=8,
    )
    anchor = replace(EXACT, scored_by="reference", samples="labelled", weight=reference_kl)
    return [policy, anchor] if reference_kl else [policy]


def span_reward(name: str, format_reward: float, answer: Answer) -> float:
    text, sample, duration, spec = answer
    if not (spans := parse_spans(text)):
        return 0.0
    fit = best_match(spans, sample.spans, sample.best_of, lambda span, label: REWARDS[name](span, label, duration))
    return fit + format_reward * is_well_formed(text, spec.answer_format, spec.thinking)


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """(r − mean) / deviation. Answers that are all equally good teach nothing."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / deviation if deviation > 1e-9 else 0.0 for reward in rewards]
