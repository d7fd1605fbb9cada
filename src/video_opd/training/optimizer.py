"""AdamW on fp32 master weights, with clipping and a schedule."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from video_opd.config.training import OptimizerOptions
from video_opd.distributed import world
from video_opd.distributed.tensors import local_part, sum_gradients, total_norm
from video_opd.models.model import Model
from video_opd.training.ema import EmaTeacher
from video_opd.utils.errors import UserError

_LARGEST_NORM = math.sqrt(torch.finfo(torch.float32).max)


def default_learning_rate(width: int, lora: bool) -> float:
    """A rule of thumb through two known points: the paper's 1e-6 at width 4,096, and the demo's at 64."""
    full = 1e-6 * (4096 / width) ** 1.5
    return float(f"{max(1e-4, 4 * full) if lora else full:.1e}")


def learning_rate_at(step: int, steps: int, config: OptimizerOptions) -> float:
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

    def __init__(
        self, model: Model, config: OptimizerOptions, average: EmaTeacher | None = None
    ) -> None:
        self._model, self._config, self._average, parameters = (
            model,
            config,
            average,
            model.trainable,
        )
        self.device = model.device
        self._copies = {p: p.detach().float() for p in parameters if p.dtype != torch.float32}
        self.masters: list[Tensor] = [self._copies.get(p, p) for p in parameters]
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            for parameter, master in self._copies.items()
        ]
        groups = [
            {
                "params": [m for m in self.masters if m.ndim > 1],
                "weight_decay": config.weight_decay,
            },
            {"params": [m for m in self.masters if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, fused=True)

    def end_video(self) -> None:
        if self._model.shards:
            self._model.shards.end_video()

    @torch.no_grad()
    def step(self, rate: float, answers: int) -> float:
        """Applies the gradient, summed over the job, as a mean over `answers`. Returns its norm before clipping."""
        if self._model.shards:
            self._model.shards.send_gradients()
        for master in self.masters:
            if master.grad is not None and master.grad.is_sparse:
                master.grad = master.grad.to_dense()
        sum_gradients(self.masters)
        gradients = [master.grad for master in self.masters if master.grad is not None]
        norm = total_norm(gradients) / answers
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
        if self._average:
            self._average.follow(self.masters)
        self.update_model()
        return norm

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undo, on leaving, every step that was taken inside."""
        # A new run's moments are all zeros, which need no copy.
        with torch.no_grad():
            tensors = {name: local_part(tensor) for name, tensor in self.state().items()}
            saved = {
                name: tensor.to("cpu", copy=True)
                for name, tensor in tensors.items()
                if tensor.any()
            }
        yield

        with torch.no_grad():
            for name, tensor in tensors.items():
                if name in saved:
                    tensor.copy_(saved[name])
                else:
                    tensor.zero_()
        self.update_model()

    @torch.no_grad()
    def copy_weights(self) -> list[Tensor]:
        """Return this rank's part of the weights that train, on the CPU."""
        return [local_part(master).to("cpu", copy=True) for master in self.masters]

    @torch.no_grad()
    def set_weights(self, weights: list[Tensor]) -> None:
        """Take the weights that `copy_weights` returned."""
        for master, weight in zip(self.masters, weights, strict=True):
            local_part(master).copy_(weight)
        self.update_model()

    def close(self) -> None:
        """Let go of the fp32 copies, for a model that stays in use when its training is over."""
        for hook in self._hooks:
            hook.remove()

    def check_weights(self) -> None:
        """Weights whose squares overflow are as good as infinite, since every norm layer squares them."""
        world.gather(None)  # a sharded norm needs all ranks
        if not total_norm(self.masters) < _LARGEST_NORM:
            raise UserError(
                "The weights have grown past what is finite, so no model is saved. Lower --learning-rate."
            )

    @torch.no_grad()
    def update_model(self) -> None:
        for parameter, master in self._copies.items():
            parameter.copy_(master)
        self._model.weights_changed()
        if self._average:
            self._average.update_model()

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, to be saved or to be filled. What AdamW has not made yet starts as it would."""
        state: dict[str, Tensor] = {}
        for index, master in enumerate(self.masters):
            if not (moments := self._adam.state[master]):
                moments["step"] = torch.zeros((), device=master.device)
                moments["exp_avg"], moments["exp_avg_sq"] = (
                    torch.zeros_like(master),
                    torch.zeros_like(master),
                )
            state |= {
                f"{index}.{name}": tensor
                for name, tensor in (moments | {"weight": master.detach()}).items()
            }
        averages = self._average.weights if self._average else []
        return state | {f"{index}.average": weight for index, weight in enumerate(averages)}


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    master.grad.add_(parameter.grad.float() if parameter.grad.is_sparse else parameter.grad)
    parameter.grad = None
