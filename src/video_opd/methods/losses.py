"""Each loss is a sum over answer tokens. `student` and `teacher` are log-probabilities, one row of
the vocabulary for each token in `tokens`."""

import statistics
from collections.abc import Sequence

from torch import Tensor


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The exact estimator: Σ_t KL(π ‖ π_T), over the whole vocabulary."""
    return (student.exp() * (student - teacher)).sum()


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """Σ_t KL(π_T ‖ π)."""
    return reverse_kl(teacher, student)


def sampled_reverse_kl(student: Tensor, teacher: Tensor, tokens: Tensor) -> Tensor:
    """The paper's estimator. On the student's own tokens, its mean value and gradient are the exact one's.

    It needs only the teacher's log-probability of each token, so here `teacher` is just those.
    """
    return policy_gradient(student, tokens, advantage=teacher - at(student, tokens).detach())


def policy_gradient(student: Tensor, tokens: Tensor, advantage: Tensor) -> Tensor:
    """−Σ_t ρ_t·A_t, with ρ = π/π_old.

    An answer is used once, so π_old is π and needs no pass of its own. ρ is then 1, with π's gradient,
    and GRPO's clipping of it would never act.
    """
    chosen = at(student, tokens)
    ratio = (chosen - chosen.detach()).exp()
    return -(ratio * advantage).sum()


def cross_entropy(student: Tensor, tokens: Tensor) -> Tensor:
    return -at(student, tokens).sum()


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """GRPO's (r − mean) / deviation. Answers that are all equally good teach nothing."""
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / deviation if deviation > 1e-9 else 0.0 for reward in rewards]


def at(log_probs: Tensor, tokens: Tensor) -> Tensor:
    return log_probs.gather(-1, tokens[:, None])[:, 0]
