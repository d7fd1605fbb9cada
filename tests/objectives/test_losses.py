import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from video_opd.objectives.grpo import group_advantages
from video_opd.objectives.losses import (
    cross_entropy,
    forward_kl,
    jensen_shannon,
    reverse_kl,
    sampled_reverse_kl,
)

STUDENT = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()
TEACHER = torch.tensor([[0.25, 0.75], [0.9, 0.1]]).log()
LOGITS = st.lists(st.floats(-8, 8), min_size=5, max_size=5).map(
    lambda row: torch.tensor([row], dtype=torch.float64)
)


def test_values_worked_out_by_hand():
    assert reverse_kl(STUDENT, TEACHER).tolist() == pytest.approx(
        [0.5 * math.log(2) + 0.5 * math.log(2 / 3), 0]
    )
    sampled = sampled_reverse_kl(STUDENT, TEACHER[[0, 1], [1, 0]], torch.tensor([1, 0]))
    assert sampled.tolist() == pytest.approx([math.log(2 / 3), 0])
    assert cross_entropy(STUDENT, torch.tensor([0, 1])).tolist() == pytest.approx(
        [math.log(2), math.log(10)]
    )
    assert forward_kl(STUDENT, TEACHER).tolist() == pytest.approx(
        [0.25 * math.log(0.5) + 0.75 * math.log(1.5), 0]
    )
    assert group_advantages([0, 0, 0, 0.8]) == pytest.approx([-0.5, -0.5, -0.5, 1.5])
    assert group_advantages([0.1] * 3) == [0, 0, 0]


@given(LOGITS, LOGITS)
def test_the_sampled_estimators_mean_is_the_exact_one(student, teacher):
    logits = student.clone().requires_grad_()
    ours, theirs = logits.log_softmax(-1), teacher.log_softmax(-1)
    exact = reverse_kl(ours, theirs)
    mean = sum(
        chance * sampled_reverse_kl(ours, theirs[:, token], torch.tensor([token]))
        for token, chance in enumerate(ours[0].exp().tolist())
    )
    torch.testing.assert_close(mean, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits, retain_graph=True) for loss in (mean, exact))
    )


@given(LOGITS, LOGITS)
def test_jensen_shannon_is_the_mixtures_entropy_less_the_mean_entropy(student, teacher):
    def entropy(chances):
        return -(chances * chances.log()).sum(-1)

    p, q = student.softmax(-1), teacher.softmax(-1)
    torch.testing.assert_close(
        jensen_shannon(p.log(), q.log()), entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2
    )
