"""Losses as pure functions, with one value for each answer token.

`student` and `teacher` are log-probabilities, one row of the vocabulary for each token in `tokens`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(π ‖ π_T) over the whole vocabulary, which is the exact estimator."""
    # Σ_v π(v) × (log π(v) − log π_T(v)), from tokens × vocabulary to tokens.
    return (student.exp() * (student - teacher)).sum(-1)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(π_T ‖ π), which makes the student cover all that the teacher finds likely."""
    return reverse_kl(teacher, student)


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean of each model's KL to their even mixture. It is at most ln 2."""
    # log((π + π_T) / 2), without leaving log space.
    mixture = student.logaddexp(teacher) - math.log(2)
    return (reverse_kl(student, mixture) + reverse_kl(teacher, mixture)) / 2


def sampled_reverse_kl(student: Tensor, teacher: Tensor, tokens: Tensor) -> Tensor:
    """Return the paper's estimator of the reverse KL, from the sampled tokens alone.

    On the student's own tokens, its mean value and gradient are the exact estimator's. It needs
    only the teacher's log-probability of each token, so here `teacher` is just those.
    """
    # log π_T − log π acts as a reward for the token, so no gradient flows through it.
    advantage = teacher - gather_log_probs(student, tokens).detach()
    return policy_gradient(student, tokens) * advantage


def policy_gradient(student: Tensor, tokens: Tensor) -> Tensor:
    """Return −ρ, with ρ = π / π_old, which is to be multiplied by an advantage."""
    # An answer is used once, so π_old is π and needs no pass of its own. ρ is then 1, with the
    # gradient of log π, and GRPO's clipping of it would never act.
    chosen = gather_log_probs(student, tokens)
    return -(chosen - chosen.detach()).exp()


def cross_entropy(student: Tensor, tokens: Tensor) -> Tensor:
    """Return −log π of each token."""
    return -gather_log_probs(student, tokens)


def soft_cross_entropy(student: Tensor, targets: Tensor) -> Tensor:
    """Return −Σ_v p(v) × log π(v), where `targets` has a row of probabilities p for each token."""
    return -(targets * student).sum(-1)


def gather_log_probs(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Return each token's own entry in its row: from tokens × vocabulary to tokens."""
    return log_probs.gather(-1, tokens[:, None])[:, 0]
