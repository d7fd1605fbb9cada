"""Losses as pure functions, with one value for each answer token.

`student` and `teacher` are log-probabilities, one row of the vocabulary for each token in `tokens`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The exact estimator: KL(π ‖ π_T), over the whole vocabulary."""
    return (student.exp() * (student - teacher)).sum(-1)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(π_T ‖ π)."""
    return reverse_kl(teacher, student)


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean of each one's KL to their even mixture. It is at most ln 2."""
    mixture = student.logaddexp(teacher) - math.log(2)
    return (reverse_kl(student, mixture) + reverse_kl(teacher, mixture)) / 2


def sampled_reverse_kl(student: Tensor, teacher: Tensor, tokens: Tensor) -> Tensor:
    """The paper's estimator. On the student's own tokens, its mean value and gradient are the exact one's.

    It needs only the teacher's log-probability of each token, so here `teacher` is just those.
    """
    advantage = teacher - gather_log_probs(student, tokens).detach()
    return policy_gradient(student, tokens) * advantage


def policy_gradient(student: Tensor, tokens: Tensor) -> Tensor:
    """−ρ, with ρ = π/π_old, to be multiplied by an advantage.

    An answer is used once, so π_old is π and needs no pass of its own. ρ is then 1, with π's gradient,
    and GRPO's clipping of it would never act.
    """
    chosen = gather_log_probs(student, tokens)
    return -(chosen - chosen.detach()).exp()


def cross_entropy(student: Tensor, tokens: Tensor) -> Tensor:
    return -gather_log_probs(student, tokens)


def gather_log_probs(log_probs: Tensor, tokens: Tensor) -> Tensor:
    return log_probs.gather(-1, tokens[:, None])[:, 0]
