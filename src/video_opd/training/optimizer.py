"""AdamW on fp32 master weights, with clipping and a schedule."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from video_opd.errors import UserError
from video_opd.training.config import TrainConfig


def default_learning_rate(width: int, lora: bool) -> float:
    """A rule of thumb through two known points: the paper's 1e-6 at width 4,096, and the demo's at 64."""
    full = 1e-6 * (4096 / width) ** 1.5
    return float(f"{max(1e-4, 4 * full) if lora else full:.1e}")


def rate_at(step: int, steps: int, config: TrainConfig) -> float:
    """The learning rate of one of a round's steps, counted from 1. No step has a rate of zero."""
    assert config.learning_rate
    warmup = math.ceil(config.warmup * steps)
    if step <= warmup:
        return config.learning_rate * step / warmup
    done = (step - warmup - 1) / (steps - warmup) if config.schedule == "cosine" else 0.0
    return config.learning_rate * (1 + math.cos(math.pi * done)) / 2


class Optimizer:
    """In bf16, 1e-6 added to a typical weight changes nothing, and a sum of many gradients loses its
    small terms. So weights and gradients add up in fp32 copies, and the model gets the rounded result."""

    def __init__(self, parameters: Sequence[nn.Parameter], config: TrainConfig) -> None:
        self._config = config
        self._copies = {p: p.detach().float() for p in parameters if p.dtype != torch.float32}
        self.masters: list[Tensor] = [self._copies.get(p, p) for p in parameters]
        for parameter, master in self._copies.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        groups = [
            {"params": [m for m in self.masters if m.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [m for m in self.masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, fused=True)

    @torch.no_grad()
    def step(self, rate: float, answers: int) -> float:
        """Applies the summed gradient as a mean over `answers`. Returns its norm before clipping."""
        gradients = [master.grad for master in self.masters if master.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item() / answers
        if not math.isfinite(norm):
            raise UserError("The gradient is not finite. Lower --learning-rate.")
        limit = self._config.max_grad_norm
        scale = (limit / norm if 0 < limit < norm else 1.0) / answers
        for gradient in gradients:
            gradient.mul_(scale)
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        for parameter, master in self._copies.items():
            parameter.copy_(master)
        return norm


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
