"""Fixtures for the engine's tests."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def autograd_without_device_threads():
    """Keep this process fit to be forked, for the tests that start real processes later."""
    # Autograd starts a thread for each device at its first backward pass, and after that no fork
    # can backpropagate. Tests here make torch pretend to have a GPU, so this pass must come first.
    torch.ones((), requires_grad=True).backward()


@pytest.fixture(scope="session")
def flat_gradient():
    """Return a function that joins the gradients of some weights into one vector."""

    def flat_gradient(weights):
        return torch.cat([weight.grad.to_dense().float().flatten() for weight in weights])

    return flat_gradient
