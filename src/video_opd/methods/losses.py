"""Each loss is a sum over answer tokens. `student` and `teacher` are log-probabilities, one row of
the vocabulary for each token in `tokens`."""

from torch import Tensor


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The exact estimator: Σ_t KL(π ‖ π_T), over the whole vocabulary."""
    return (student.exp() * (student - teacher)).sum()


def sampled_reverse_kl(student: Tensor, teacher: Tensor, tokens: Tensor) -> Tensor:
    """The paper's estimator: −Σ_t ρ_t·A_t. Its expected value and gradient are the exact one's.

    A rollout is used once, so π_old is π and needs no pass of its own: ρ is 1, with π's gradient.
    """
    chosen = _at(student, tokens)
    old = chosen.detach()
    advantage = _at(teacher, tokens) - old
    ratio = (chosen - old).exp()
    return -(ratio * advantage).sum()


def cross_entropy(student: Tensor, tokens: Tensor) -> Tensor:
    return -_at(student, tokens).sum()


def _at(log_probs: Tensor, tokens: Tensor) -> Tensor:
    return log_probs.gather(-1, tokens[:, None])[:, 0]
