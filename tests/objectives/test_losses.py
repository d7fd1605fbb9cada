"""The losses, against values worked out by hand and against their definitions."""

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

# Two tokens of a vocabulary of two. The models differ on the first, and agree on the second.
STUDENT = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()
TEACHER = torch.tensor([[0.25, 0.75], [0.9, 0.1]]).log()

# One token of a vocabulary of five.
LOGITS = st.lists(st.floats(-8, 8), min_size=5, max_size=5).map(
    lambda row: torch.tensor([row], dtype=torch.float64)
)


def entropy(probabilities):
    return -(probabilities * probabilities.log()).sum(-1)


def test_the_reverse_kl_weighs_by_the_students_probabilities():
    expected = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)

    assert reverse_kl(STUDENT, TEACHER).tolist() == pytest.approx([expected, 0])


def test_the_forward_kl_weighs_by_the_teachers_probabilities():
    expected = 0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5)

    assert forward_kl(STUDENT, TEACHER).tolist() == pytest.approx([expected, 0])


def test_the_sampled_estimator_is_the_log_ratio_at_the_sampled_token():
    tokens = torch.tensor([1, 0])
    teacher_token_log_probs = TEACHER[[0, 1], tokens]

    losses = sampled_reverse_kl(STUDENT, teacher_token_log_probs, tokens)

    assert losses.tolist() == pytest.approx([math.log(0.5 / 0.75), 0])


def test_the_cross_entropy_is_the_tokens_negative_log_probability():
    losses = cross_entropy(STUDENT, torch.tensor([0, 1]))

    assert losses.tolist() == pytest.approx([-math.log(0.5), -math.log(0.1)])


def test_advantages_are_standardised_rewards():
    assert group_advantages([0, 0, 0, 0.8]) == pytest.approx([-0.5, -0.5, -0.5, 1.5])


def test_equally_good_answers_have_no_advantage():
    assert group_advantages([0.1] * 3) == [0, 0, 0]


@given(LOGITS, LOGITS)
def test_the_sampled_estimators_mean_value_and_gradient_are_the_exact_ones(
    student_logits, teacher_logits
):
    student_logits = student_logits.clone().requires_grad_()
    student = student_logits.log_softmax(-1)
    teacher = teacher_logits.log_softmax(-1)

    exact = reverse_kl(student, teacher)
    mean = 0
    for token, probability in enumerate(student[0].exp().tolist()):
        mean += probability * sampled_reverse_kl(student, teacher[:, token], torch.tensor([token]))

    exact_gradient = torch.autograd.grad(exact, student_logits, retain_graph=True)
    mean_gradient = torch.autograd.grad(mean, student_logits)
    torch.testing.assert_close(mean, exact)
    torch.testing.assert_close(mean_gradient, exact_gradient)


@given(LOGITS, LOGITS)
def test_jensen_shannon_is_the_mixtures_entropy_less_the_mean_entropy(
    student_logits, teacher_logits
):
    student = student_logits.softmax(-1)
    teacher = teacher_logits.softmax(-1)

    expected = entropy((student + teacher) / 2) - (entropy(student) + entropy(teacher)) / 2

    torch.testing.assert_close(jensen_shannon(student.log(), teacher.log()), expected)
