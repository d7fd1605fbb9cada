"""Fixtures for the engine's tests."""

import pytest
import torch


@pytest.fixture(scope="session")
def flat_gradient():
    """Return a function that joins the gradients of some weights into one vector."""

    def flat_gradient(weights):
        return torch.cat([weight.grad.to_dense().float().flatten() for weight in weights])

    return flat_gradient
