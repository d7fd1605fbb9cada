"""AdamW on fp32 master weights, and the learning rate's schedule."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn import Parameter

from video_opd.config.training import OptimizerOptions
from video_opd.training.optimizer import Optimizer, default_learning_rate, learning_rate_at
from video_opd.utils.errors import UserError


def optimizer_of(*weights, **settings):
    return Optimizer(Mock(trainable=weights, shards=None), OptimizerOptions(**settings))


def learning_rates(steps, **settings):
    """Return each step's rate in a round whose peak rate is 1."""
    options = OptimizerOptions(learning_rate=1.0, **settings)
    return [learning_rate_at(step, steps, options) for step in range(1, steps + 1)]


def test_bf16_weights_move_at_a_rate_that_bf16_cannot_hold():
    weight = Parameter(torch.full((2, 2), 0.02, dtype=torch.bfloat16))
    start = weight.detach().clone()
    assert torch.equal(start - 1e-6, start)  # one update alone is lost

    optimizer = optimizer_of(weight)
    for _ in range(200):
        weight.sum().backward()
        optimizer.step(1e-6, answers=1)

    assert weight.dtype == torch.bfloat16
    assert (weight < start).all()
    torch.testing.assert_close(optimizer.masters[0], start.float() - 2e-4, atol=1e-6, rtol=0)


def test_bf16_gradients_add_up_in_fp32():
    weight = Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = optimizer_of(weight)
    for _ in range(1000):  # in bf16, 256 + 1 is 256
        weight.sum().backward()

    assert optimizer.step(1, answers=10) == 100


def test_weight_decay_spares_vectors():
    matrix = Parameter(torch.ones(1, 1))
    vector = Parameter(torch.ones(1))
    optimizer = optimizer_of(matrix, vector, weight_decay=0.25)

    (0 * (matrix + vector)).sum().backward()
    optimizer.step(1, answers=1)

    assert matrix.item() == 0.75
    assert vector.item() == 1


def test_a_gradient_that_is_not_finite_changes_nothing():
    weight = Parameter(torch.ones(1))
    (weight * torch.inf).sum().backward()

    with pytest.raises(UserError, match="not finite"):
        optimizer_of(weight).step(1, answers=1)
    assert weight.item() == 1


def test_the_rate_warms_up_and_then_follows_a_cosine():
    expected = [0.5, 1, 1, 0.85355, 0.5, 0.14645]
    assert learning_rates(6, warmup=1 / 3) == pytest.approx(expected, abs=1e-5)


def test_a_constant_rate_stays_at_its_peak_after_the_warm_up():
    assert learning_rates(4, warmup=0.5, schedule="constant") == [0.5, 1, 1, 1]


def test_without_a_warm_up_the_first_step_has_the_peak_rate():
    assert learning_rates(3, warmup=0, schedule="constant") == [1, 1, 1]


def test_a_single_step_has_the_peak_rate():
    assert learning_rates(1) == [1]


@pytest.mark.parametrize(("width", "rate"), [(4096, 1e-6), (2048, 2.8e-6), (64, 5.1e-4)])
def test_the_default_rate_follows_the_width(width, rate):
    assert default_learning_rate(width, lora=False) == rate


def test_a_lora_has_a_higher_default_rate():
    assert default_learning_rate(4096, lora=True) == 1e-4
