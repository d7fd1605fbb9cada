"""Models divided among the ranks, with FSDP2.

A model that is to be sharded arrives as a memory map of its files, which takes no memory. It is
read a layer at a time, and each rank keeps some rows of each matrix.

A pass over a video gathers a layer, and drops it again. A backward pass also sends each layer's
gradient to its owners at once. A pass over a few tokens sends those to the rows instead.

Every pass needs all ranks. So each kind is registered with `world` together with an idle form, in
which a rank that has nothing of that kind to do joins in.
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
from torch.nn.functional import linear
from transformers.modeling_layers import GradientCheckpointingLayer

from video_opd.distributed import world
from video_opd.distributed.sharded_linear import sharded_linear


class _Priority(IntEnum):
    """Which pass runs first when ranks need different ones.

    The cheapest goes first, and then that of the rank that is furthest behind in its video. So all
    ranks fall into step.
    """

    FEW_TOKENS = 0
    STUDENT_FORWARD = auto()
    TEACHER_FORWARD = auto()
    COMPLETIONS_BACKWARD = auto()
    PREFIX_BACKWARD = auto()
    NEXT_VIDEO = auto()


def can_shard() -> bool:
    """Return whether there are other ranks to share a model with."""
    return world.size() > 1


def layers_of(network: Any) -> list[Any]:
    """Return the language model's layers, in their order."""
    modules = network.get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


class Shards:
    """Shards a network in place, and coordinates the ranks' passes through it.

    Vectors and the vision tower stay whole. So do the model's two ends, its embedding and its head,
    but if they train, what the optimizer sees of them are shards too. Shards that train are in
    fp32, and their gradients are summed in it.
    """

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._network = network
        self._device = device
        self._dtype = dtype
        self._layers = layers_of(network)
        self._linears = _linears_of(self._layers)

        matrices = _matrices_of(self._layers)
        other_weights = set(network.parameters()) - matrices
        replicated = {weight for weight in other_weights if _stays_whole(weight)}
        self._trains_ends = replicated != other_weights
        # Tokens can be sent only to linear layers, which a mixture's experts are not.
        self.takes_tokens = matrices == {module.weight for module in self._linears}

        # A reference would keep each of these on the device, whole, beside its shard.
        del matrices, other_weights
        self._shard(replicated)
        self.trainable = [weight for weight in network.parameters() if weight.requires_grad]

        self._max_tokens = 0  # of any rank inside `taking`, and 0 outside it
        for module in self._linears:
            module.forward = partial(self._linear_forward, module)  # type: ignore[method-assign]
        self._register_passes()

        # The first pass tells FSDP2 which unit is the root.
        with torch.no_grad():
            self._dummy_logits()

        # The plain path runs the model's own `forward`, and so cannot announce its passes itself.
        decoder = network.get_decoder()
        decoder.register_forward_pre_hook(lambda *_: self.begin_forward(), prepend=True)

    def begin_forward(self) -> None:
        """Wait until all ranks are ready for a forward pass that gathers every layer once."""
        self._wait_for_forward()

    def begin_backward(self, *, of_prefix: bool = False) -> None:
        """Wait until all ranks are ready for a backward pass that goes through every layer once."""
        if of_prefix:
            self._wait_for_prefix_backward()
        else:
            self._wait_for_completions_backward()

        # An idle rank first needs a forward pass to go back through, which this rank must serve.
        is_any_rank_idle = _max_over_ranks(0)
        if is_any_rank_idle:
            with torch.inference_mode(mode=False), torch.enable_grad():
                self._idle_forward()

    def end_video(self) -> None:
        """Serve the passes of the ranks that are still at work on their video."""
        self._wait_for_next_video()

    @contextmanager
    def taking(self, tokens: int) -> Iterator[None]:
        """Make the linear layers send this many tokens to the shards, rather than gather weights.

        Inside, each linear layer must be called once, in their order.
        """
        # A rank with no tokens is here because it has already been called to join in.
        if tokens:
            self._wait_for_few_tokens()

        self._max_tokens = _max_over_ranks(tokens)
        try:
            yield
        finally:
            self._max_tokens = 0

    def gather_ends(self) -> None:
        """Gather the embedding and the head anew, after their shards have changed."""
        self._network.reshard()
        self._network.unshard()

    @torch.enable_grad()
    def send_gradients(self) -> None:
        """Send the gradients of the embedding and the head, which add up locally until a step."""
        if not self._trains_ends:
            return

        # FSDP2 sends only in a backward pass, so this runs one that adds nothing.
        self._network.set_requires_gradient_sync(requires_gradient_sync=True, recurse=False)
        zero_loss = 0 * self._dummy_logits().sum()
        zero_loss.backward()
        self._network.set_requires_gradient_sync(requires_gradient_sync=False, recurse=False)

    # Setting up

    def _shard(self, replicated: set[nn.Parameter]) -> None:
        """Move the network to the device, and divide all its weights but the `replicated` ones."""
        # Buffers keep their precision, since rotary frequencies in bf16 would move every position.
        for buffer in self._network.buffers():
            buffer.data = buffer.data.to(self._device)

        mesh = init_device_mesh(self._device.type, (world.size(),))
        policy = MixedPrecisionPolicy(
            param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )

        # Only one layer is whole at a time. The root comes last, and takes what is left.
        for unit in [*self._layers, self._network]:
            self._read_weights(unit, replicated)
            fully_shard(
                unit,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=unit is not self._network,
                ignored_params=replicated,
            )
            # Gradients are summed over the ranks, and not averaged.
            unit.set_force_sum_reduction_for_comms(enable=True)
            unit.set_gradient_divide_factor(1.0)
        self._fix_prefetch_order()

        # The ends stay gathered, and keep their gradients until `send_gradients`.
        self._network.set_reshard_after_backward(reshard_after_backward=False, recurse=False)
        self._network.set_requires_gradient_sync(requires_gradient_sync=False, recurse=False)

    def _read_weights(self, unit: nn.Module, replicated: set[nn.Parameter]) -> None:
        """Bring those of a unit's weights that are not yet shards from the files to the device."""
        for weight in unit.parameters():
            if isinstance(weight, DTensor):
                continue
            weight.data = weight.data.to(self._device, self._dtype)
            if weight.requires_grad and weight not in replicated:
                weight.data = weight.data.float()

    def _fix_prefetch_order(self) -> None:
        """Make every rank fetch layers ahead in the same order.

        Left to itself, FSDP2 would follow the order of this rank's own earlier passes.
        """
        # An empty list would mean that default, so the first layer names itself.
        first_layer = self._layers[0]
        first_layer.set_modules_to_backward_prefetch([first_layer])

        for layer, next_layer in pairwise(self._layers):
            layer.set_modules_to_forward_prefetch([next_layer])
            next_layer.set_modules_to_backward_prefetch([layer])

    def _register_passes(self) -> None:
        """Tell `world` how an idle rank joins in each kind of pass."""
        register = world.register_collective
        forward = _Priority.STUDENT_FORWARD if self.trainable else _Priority.TEACHER_FORWARD

        self._wait_for_forward = register(self._idle_forward, forward)
        self._wait_for_few_tokens = register(self._idle_few_tokens, _Priority.FEW_TOKENS)
        self._wait_for_completions_backward = register(
            self._idle_backward, _Priority.COMPLETIONS_BACKWARD
        )
        self._wait_for_prefix_backward = register(self._idle_backward, _Priority.PREFIX_BACKWARD)
        self._wait_for_next_video = register(lambda: None, _Priority.NEXT_VIDEO)

    # Passes

    def _linear_forward(self, module: nn.Linear, inputs: Tensor) -> Tensor:
        if self._max_tokens:
            return sharded_linear(module, inputs, self._max_tokens, self._dtype)
        # Outside `taking`, FSDP2 has gathered the layer.
        return linear(inputs, module.weight, module.bias)

    def _dummy_logits(self) -> Tensor:
        """Return the logits of a pass with one token through the whole network."""
        input_ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        return self._network(input_ids=input_ids, use_cache=False).logits

    def _idle_forward(self) -> None:
        """Give this rank's rows of each layer to the other ranks' forward pass."""
        for layer in self._layers:
            layer.unshard()
            layer.reshard()

    @torch.no_grad()
    def _idle_few_tokens(self) -> None:
        """Multiply the other ranks' tokens by this rank's rows."""
        with self.taking(0):
            for module in self._linears:
                module(torch.empty(0, module.in_features, device=self._device, dtype=self._dtype))

    @torch.inference_mode(mode=False)
    @torch.enable_grad()
    def _idle_backward(self) -> None:
        """Join in the other ranks' backward pass, with a gradient of zero."""
        # This tells `begin_backward` on the busy ranks that a forward pass comes first.
        _max_over_ranks(1)

        # Calling `forward` skips the decoder's hook, which would announce a pass of its own.
        decoder = self._network.get_decoder()
        width = decoder.config.hidden_size
        one_token = torch.ones(1, 1, width, device=self._device, dtype=self._dtype)
        output = decoder.forward(inputs_embeds=one_token, use_cache=False)

        zero_loss = 0 * output.last_hidden_state.sum()
        zero_loss.backward()


def _linears_of(layers: list[nn.Module]) -> list[nn.Linear]:
    """Return the layers' linear modules, in the order in which a pass calls them."""
    linears = []
    for layer in layers:
        for block in layer.children():
            # Linear attention declares its output projection first, and calls it last.
            modules = sorted(block.named_modules(), key=lambda named: "out_proj" in named[0])
            linears += [module for _, module in modules if isinstance(module, nn.Linear)]
    return linears


def _matrices_of(layers: list[nn.Module]) -> set[nn.Parameter]:
    matrices = set()
    for layer in layers:
        for weight in layer.parameters():
            if not _is_small(weight):
                matrices.add(weight)
    return matrices


def _stays_whole(weight: nn.Parameter) -> bool:
    """Return whether every rank keeps all of a weight that is not one of the layers' matrices."""
    return _is_small(weight) or not weight.requires_grad


def _is_small(weight: nn.Parameter) -> bool:
    """Return whether a weight is a vector, or a convolution's few numbers for each channel."""
    return weight.ndim < 2 or (weight.ndim == 3 and weight.shape[1] == 1)


def _max_over_ranks(count: int) -> int:
    # The tensor is on the CPU, so reading it does not wait for the device.
    maximum = torch.tensor(count)
    dist.all_reduce(maximum, dist.ReduceOp.MAX)
    return int(maximum)
