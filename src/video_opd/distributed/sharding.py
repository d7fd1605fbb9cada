"""Models divided among the ranks, with FSDP2.

A sharded model arrives as a map of its files, which takes no memory. It is then read a layer at a time, and
each rank keeps some rows of each matrix. A pass over a video gathers a layer, and drops it again; a backward pass
also sends each layer's gradient to its owners at once. A pass over a few tokens sends those to the rows instead.
Every pass needs all ranks, so one that has nothing of the kind to do joins in with nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear, pad
from transformers.modeling_layers import GradientCheckpointingLayer

from video_opd.distributed import world


class _Turn(IntEnum):
    """Of different needs, the cheapest goes first, and then that of the rank that is behind. So all fall into step."""

    FEW_TOKENS = 0
    STUDENT = auto()
    TEACHER = auto()
    BRANCHES_BACK = auto()
    PREFIX_BACK = auto()
    NEXT_VIDEO = auto()


def can_shard() -> bool:
    return world.size() > 1


def layers_of(network: Any) -> list[Any]:
    return [
        module
        for module in network.get_decoder().modules()
        if isinstance(module, GradientCheckpointingLayer)
    ]


class Shards:
    """Vectors and the vision tower stay whole. So do the model's two ends, its embedding and its head, but if they
    train, what the optimizer sees of them are shards too. Shards that train are in fp32, and are summed in it."""

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._layers, self._device, self._dtype = (
            network,
            layers_of(network),
            device,
            dtype,
        )
        inside = [module for layer in self._layers for module in layer.modules()]
        matrices = {
            weight for module in inside for weight in module.parameters(False) if weight.ndim > 1
        }
        self._linears = [module for module in inside if isinstance(module, nn.Linear)]
        self.takes_tokens = matrices == {
            module.weight for module in self._linears
        }  # experts are no linear layers
        whole = {
            weight for weight in network.parameters() if weight.ndim < 2 or not weight.requires_grad
        } - matrices
        self._trains_ends = bool({*network.parameters()} - matrices - whole)
        del matrices  # or each would stay on the device, whole, beside its shard
        self._divide(whole)
        self.trainable = [weight for weight in network.parameters() if weight.requires_grad]
        self._most_tokens = 0  # of any rank, while the shards are taking tokens
        for module in self._linears:
            module.forward = partial(self._product, module)  # type: ignore[method-assign]

        register = world.register_collective
        self.begin_forward = register(
            self._lend, _Turn.STUDENT if self.trainable else _Turn.TEACHER
        )
        self._begin_taking = register(self._take_none, _Turn.FEW_TOKENS)
        turns = (_Turn.BRANCHES_BACK, _Turn.PREFIX_BACK)
        self._begin_backward = [
            register(partial(self._meet_for_backward, idle=True), turn) for turn in turns
        ]
        self.end_video = register(lambda: None, _Turn.NEXT_VIDEO)
        with torch.no_grad():
            self._idle_pass()  # the first pass tells FSDP2 which unit is the root
        network.get_decoder().register_forward_pre_hook(
            lambda *_: self.begin_forward(), prepend=True
        )  # the plain path

    def gather_ends(self) -> None:
        """After their shards have changed."""
        self._network.reshard()
        self._network.unshard()

    def begin_backward(self, of_prefix: bool = False) -> None:
        """Before one that goes through every layer once."""
        self._begin_backward[of_prefix]()
        self._meet_for_backward(idle=False)

    @torch.enable_grad()
    def send_gradients(self) -> None:
        """Those of the ends, which add up where they are until the step. FSDP2 sends only in a backward pass."""
        if self._trains_ends:
            self._network.set_requires_gradient_sync(True, recurse=False)
            (0 * self._idle_pass().sum()).backward()
            self._network.set_requires_gradient_sync(False, recurse=False)

    @contextmanager
    def taking(self, tokens: int) -> Iterator[None]:
        """Inside, call each linear layer once, in their order."""
        if tokens:
            self._begin_taking()
        self._most_tokens = _most(tokens)
        try:
            yield
        finally:
            self._most_tokens = 0

    def _divide(self, whole: set[nn.Parameter]) -> None:
        """Buffers keep their precision: rotary frequencies in bf16 would move every position."""
        for buffer in self._network.buffers():
            buffer.data = buffer.data.to(self._device)
        mesh = init_device_mesh(self._device.type, (world.size(),))
        policy = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        for unit in [*self._layers, self._network]:
            for weight in (
                weight for weight in unit.parameters() if not isinstance(weight, DTensor)
            ):
                weight.data = weight.data.to(self._device, self._dtype)
                weight.data = (
                    weight.data.float()
                    if weight.requires_grad and weight not in whole
                    else weight.data
                )
            drops = unit is not self._network
            fully_shard(
                unit, mesh=mesh, mp_policy=policy, reshard_after_forward=drops, ignored_params=whole
            )
            unit.set_force_sum_reduction_for_comms(True)  # a sum, and not a mean over ranks
            unit.set_gradient_divide_factor(1.0)
        # Left to itself, FSDP2 would fetch ahead by the order of this rank's earlier passes.
        self._layers[0].set_modules_to_backward_prefetch(self._layers[:1])
        for layer, following in pairwise(self._layers):
            layer.set_modules_to_forward_prefetch([following])
            following.set_modules_to_backward_prefetch([layer])
        self._network.set_reshard_after_backward(False, recurse=False)
        self._network.set_requires_gradient_sync(False, recurse=False)

    def _lend(self) -> None:
        for layer in self._layers:
            layer.unshard()
            layer.reshard()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _meet_for_backward(self, idle: bool) -> None:
        """An idle rank needs a forward pass to go back through."""
        if idle:
            _most(1)
            decoder = self._network.get_decoder()
            blank = torch.ones(
                1, 1, decoder.config.hidden_size, device=self._device, dtype=self._dtype
            )
            (
                0 * decoder.forward(inputs_embeds=blank, use_cache=False).last_hidden_state.sum()
            ).backward()
        elif _most(0):
            self._lend()

    def _idle_pass(self) -> Tensor:
        return self._network(
            input_ids=torch.zeros(1, 1, dtype=torch.long, device=self._device), use_cache=False
        ).logits

    @torch.no_grad()
    def _take_none(self) -> None:
        with self.taking(0):
            for module in self._linears:
                module(torch.empty(0, module.in_features, device=self._device, dtype=self._dtype))

    def _product(self, module: Any, inputs: Tensor) -> Tensor:
        """Each rank multiplies everyone's tokens by its rows, and sends the results home."""
        if not self._most_tokens:
            return linear(inputs, module.weight, module.bias)
        ranks, most, mine = world.size(), self._most_tokens, inputs.flatten(0, -2)
        everyones = mine.new_empty(ranks * most, module.in_features)
        dist.all_gather(
            list(everyones.chunk(ranks)), pad(mine, (0, 0, 0, most - len(mine))).contiguous()
        )
        sent = linear(everyones, module.weight.to_local().to(self._dtype))
        sent = pad(
            sent, (0, -(-module.out_features // ranks) - sent.shape[1])
        )  # the last ranks may have fewer rows
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        outputs = received.unflatten(0, (ranks, most))[:, : len(mine)].transpose(0, 1).flatten(1)
        outputs = outputs[:, : module.out_features].unflatten(0, inputs.shape[:-1])
        return outputs if module.bias is None else outputs + module.bias


def _most(count: int) -> int:
    dist.all_reduce(most := torch.tensor(count), dist.ReduceOp.MAX)
    return int(most)
