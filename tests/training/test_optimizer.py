from unittest.mock import Mock

import pytest
import torch

from video_opd.config.training import OptimizerOptions
from video_opd.training.optimizer import Optimizer, default_learning_rate, learning_rate_at
from video_opd.utils.errors import UserError


def settings(**changes):
    return OptimizerOptions(**{"learning_rate": 1.0} | changes)


def model(*weights):
    return Mock(trainable=weights, shards=None)


def test_bf16_weights_move_at_a_small_rate():
    weight = torch.nn.Parameter(torch.full((2, 2), 0.02, dtype=torch.bfloat16))
    start = weight.detach().clone()
    assert torch.equal(start - 1e-6, start)  # one update alone is lost in bf16
    optimizer = Optimizer(
        model(weight), settings(learning_rate=1e-6, warmup=0, schedule="constant")
    )
    for _ in range(200):
        weight.sum().backward()
        optimizer.step(1e-6, answers=1)
    assert weight.dtype == torch.bfloat16
    assert (weight < start).all()
    torch.testing.assert_close(optimizer.masters[0], start.float() - 2e-4, atol=1e-6, rtol=0)


def test_bf16_gradients_add_up_in_fp32():
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = Optimizer(model(weight), settings())
    for _ in range(1000):  # in bf16, 256 + 1 is 256
        weight.sum().backward()
    assert optimizer.step(1, answers=10) == 100


def test_warm_up_and_schedules():
    cosine = [learning_rate_at(step, 6, settings(warmup=1 / 3)) for step in range(1, 7)]
    assert cosine == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)
    assert [
        learning_rate_at(step, 3, settings(warmup=0, schedule="constant")) for step in (1, 2, 3)
    ] == [
        1,
        1,
        1,
    ]
    assert learning_rate_at(1, 1, settings()) == 1


def test_weight_decay_spares_vectors():
    matrix, vector = torch.nn.Parameter(torch.ones(1, 1)), torch.nn.Parameter(torch.ones(1))
    optimizer = Optimizer(model(matrix, vector), settings(weight_decay=0.25))
    (0 * (matrix + vector)).sum().backward()
    optimizer.step(1, answers=1)
    assert (matrix.item(), vector.item()) == (0.75, 1)


def test_a_gradient_that_is_not_finite_changes_nothing():
    weight = torch.nn.Parameter(torch.ones(1))
    (weight * torch.inf).sum().backward()
    with pytest.raises(UserError, match="not finite"):
        Optimizer(model(weight), settings()).step(1, answers=1)
    assert weight.item() == 1


def test_the_default_rate_follows_the_width():
    assert [default_learning_rate(width, lora=False) for width in (4096, 2048, 64)] == [
        1e-6,
        2.8e-6,
        5.1e-4,
    ]
    assert default_learning_rate(4096, lora=True) == 1e-4
