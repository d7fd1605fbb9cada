"""AdamW on fp32 master weights, with gradient clipping and a learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from video_opd.config.training import OptimizerOptions
from video_opd.distributed import world
from video_opd.distributed.tensors import local_part, sum_gradients, total_norm
from video_opd.models.model import Model
from video_opd.training.ema import EmaTeacher
from video_opd.utils.errors import UserError

# Every norm layer squares its input, so weights whose squares overflow are as good as infinite.
_LARGEST_NORM = math.sqrt(torch.finfo(torch.float32).max)

# The paper trains all the weights of a model of this width at this rate.
_PAPER_WIDTH = 4096
_PAPER_LR = 1e-6
_MIN_LORA_LR = 1e-4


def default_learning_rate(width: int, *, lora: bool) -> float:
    """Return a rule-of-thumb learning rate for a language model of this hidden size."""
    # The exponent takes the curve from the paper's point to the demo's, at a width of 64.
    lr = _PAPER_LR * (_PAPER_WIDTH / width) ** 1.5
    if lora:
        lr = max(_MIN_LORA_LR, 4 * lr)

    # Two significant digits keep config.yaml readable.
    return float(f"{lr:.1e}")


def learning_rate_at(step: int, steps: int, config: OptimizerOptions) -> float:
    """Return the learning rate of one of a round's steps, which count from 1. It is never zero."""
    peak_lr = config.learning_rate
    assert peak_lr

    warmup_steps = math.ceil(config.warmup * steps)
    if step <= warmup_steps:
        return peak_lr * step / warmup_steps
    if config.schedule == "constant":
        return peak_lr

    # The share that was done before this step stays under 1, so the last step still learns.
    share_done = (step - warmup_steps - 1) / (steps - warmup_steps)
    return peak_lr * (1 + math.cos(math.pi * share_done)) / 2


class Optimizer:
    """AdamW that keeps an fp32 master copy of each weight that trains.

    In bf16, 1e-6 added to a typical weight changes nothing, and a sum of many gradients loses its
    small terms. So weights and gradients add up in the masters, and the model gets them rounded.
    """

    def __init__(
        self, model: Model, config: OptimizerOptions, average: EmaTeacher | None = None
    ) -> None:
        """Take over the model's trainable weights. An `average` follows them after each step."""
        self._model = model
        self._config = config
        self._average = average
        self.device = model.device

        self.masters: list[Tensor] = []
        self._copies: dict[Tensor, Tensor] = {}  # the master of each weight that is not in fp32
        self._hooks = []
        for parameter in model.trainable:
            # A weight that is in fp32 already is its own master.
            if parameter.dtype == torch.float32:
                self.masters.append(parameter)
                continue

            master = parameter.detach().float()
            self.masters.append(master)
            self._copies[parameter] = master
            hook = parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            self._hooks.append(hook)

        # A weight that is fitted in closed form is saved and restored, but takes no steps.
        self._stepping = []
        for parameter, master in zip(model.trainable, self.masters, strict=True):
            if parameter.requires_grad:
                self._stepping.append(master)

        self._adam = _make_adam(self.masters, config.weight_decay)

    def end_video(self) -> None:
        """Tell a sharded model that one video's backward passes are over."""
        if self._model.shards:
            self._model.shards.end_video()

    def discard_gradients(self) -> None:
        """Forget the gradients that have been added up since the last step."""
        for weight in [*self._copies, *self.masters]:
            weight.grad = None

    @torch.no_grad()
    def step(self, lr: float, answers: int) -> float:
        """Apply the gradient's mean over all ranks' `answers`, and return its unclipped norm."""
        gradients = self._summed_gradients()
        norm = total_norm(gradients) / answers
        if not math.isfinite(norm):
            raise UserError("The gradient is not finite. Lower --learning-rate.")

        # One multiplication both clips the gradient and turns its sum into a mean.
        max_norm = self._config.max_grad_norm
        clip_factor = max_norm / norm if 0 < max_norm < norm else 1.0
        for gradient in gradients:
            gradient.mul_(clip_factor / answers)

        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()

        if self._average:
            self._average.follow(self.masters)
        self.update_model()
        return norm

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undo, on leaving, every step that was taken inside."""
        tensors = {}
        saved = {}
        with torch.no_grad():
            for name, tensor in self.state().items():
                part = local_part(tensor)
                tensors[name] = part
                # A new run's moments are all zeros, which need no copy.
                if part.any():
                    saved[name] = part.to("cpu", copy=True)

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
        weights = []
        for master in self.masters:
            part = local_part(master)
            weights.append(part.to("cpu", copy=True))
        return weights

    @torch.no_grad()
    def set_weights(self, weights: list[Tensor]) -> None:
        """Take the weights that `copy_weights` returned."""
        for master, weight in zip(self.masters, weights, strict=True):
            local_part(master).copy_(weight)
        self.update_model()

    def restart_average(self) -> None:
        """Move a teacher that averages the student to the student's present weights."""
        if self._average:
            self._average.follow(self.masters, rate=1.0)
            self._average.update_model()

    def close(self) -> None:
        """Let go of the fp32 copies, for a model that stays in use when its training is over."""
        for hook in self._hooks:
            hook.remove()

    def check_weights(self) -> None:
        """Raise if training has diverged, so that no broken model is saved."""
        # A sharded norm needs all ranks, so they meet first.
        world.gather(None)

        # A norm that is NaN fails this comparison too.
        if not total_norm(self.masters) < _LARGEST_NORM:
            raise UserError(
                "The weights have grown past what is finite, so no model is saved. "
                "Lower --learning-rate."
            )

    @torch.no_grad()
    def update_model(self) -> None:
        """Round the masters into the model, and their moving average into its teacher."""
        for parameter, master in self._copies.items():
            parameter.copy_(master)
        self._model.weights_changed()

        if self._average:
            self._average.update_model()

    def state(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors by name. They are no copies, so a loader can fill them."""
        state = {}
        for index, master in enumerate(self.masters):
            # AdamW makes its moments in its first step, but a loader needs them before that.
            moments = self._adam.state[master]
            if not moments:
                moments["step"] = torch.zeros((), device=master.device)
                moments["exp_avg"] = torch.zeros_like(master)
                moments["exp_avg_sq"] = torch.zeros_like(master)

            for name, moment in moments.items():
                state[f"{index}.{name}"] = moment
            state[f"{index}.weight"] = master.detach()

        if self._average:
            for index, weight in enumerate(self._average.weights):
                state[f"{index}.average"] = weight
        return state

    def _summed_gradients(self) -> list[Tensor]:
        """Add up the masters' gradients over all ranks, and return them."""
        if self._model.shards:
            self._model.shards.send_gradients()

        # An embedding's gradient can be sparse, which the fused AdamW does not take.
        for master in self.masters:
            if master.grad is not None and master.grad.is_sparse:
                master.grad = master.grad.to_dense()

        sum_gradients(self._stepping)

        gradients = []
        for master in self.masters:
            if master.grad is not None:
                gradients.append(master.grad)
        return gradients


def _make_adam(masters: list[Tensor], weight_decay: float) -> torch.optim.AdamW:
    """Return an AdamW that decays the matrices, and not the biases or the norms' gains."""
    # One fused call cannot take both shards and whole tensors, so each kind has its own group.
    masters_by_kind = defaultdict(list)
    for master in masters:
        is_matrix = master.ndim > 1
        masters_by_kind[is_matrix, isinstance(master, DTensor)].append(master)

    groups = []
    for (is_matrix, _), group in masters_by_kind.items():
        groups.append({"params": group, "weight_decay": weight_decay if is_matrix else 0.0})
    return torch.optim.AdamW(groups, fused=True)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Add a weight's new gradient to its master's, and free it."""
    gradient = parameter.grad
    assert gradient is not None
    if master.grad is None:
        master.grad = torch.zeros_like(master)

    # `add_` converts a dense gradient as it goes, which saves an fp32 copy of it.
    if gradient.is_sparse:
        gradient = gradient.float()
    master.grad.add_(gradient)
    parameter.grad = None
