"""Models divided among the ranks, with FSDP2.

A sharded model arrives as a map of its files, which takes no memory. It is then read a layer at a time, and
each rank keeps its part.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from video_opd.distributed import world


def can_shard() -> bool:
    return world.size() > 1


def layers_of(network: Any) -> list[Any]:
    return [module for module in network.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def shard_teacher(network: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Each pass gathers a layer, and drops it again. What lies outside the layers is small, and stays whole."""
    layers, decoder = layers_of(network), network.get_decoder()
    inside = {parameter for layer in layers for parameter in layer.parameters()}
    whole = {parameter for parameter in network.parameters() if parameter not in inside}
    _place(whole, network, device, dtype)
    _shard(layers, device, dtype, reshard_after_forward=True)
    _shard([decoder], device, dtype, ignored_params=whole)  # a root, so that gathering overlaps computing

    def lend_shards() -> None:
        for layer in layers:
            layer.unshard()
            layer.reshard()

    wait_for_lenders = world.register_collective(lend_shards)
    decoder.register_forward_pre_hook(lambda *_: wait_for_lenders(), prepend=True)


class StudentShards:
    """The weights that the optimizer sees are shards, and so are its state and the summed gradient.

    A whole copy stays gathered for the step, so ranks sample and backpropagate as often as their own video
    needs, with no exchange. The gradients go to their owners after each video.
    """

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._device = network, device
        _place([], network, device, dtype)
        _shard([*layers_of(network), network], device, dtype, reshard_after_forward=False)
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._units: list[Any] = [module for module in network.modules() if isinstance(module, FSDPModule)]
        for unit in self._units:  # a sum, and not a mean over ranks
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1.0)
        network.set_reshard_after_backward(False)
        network.set_requires_gradient_sync(False)
        self._wait_for_all = world.register_collective(self._exchange)
        self.gather()

    @torch.no_grad()
    def gather(self) -> None:
        """After the shards have changed."""
        for unit in self._units:
            unit.reshard()
        self._idle_pass()

    def send_gradients(self) -> None:
        self._wait_for_all()
        self._exchange()

    @torch.enable_grad()
    def _exchange(self) -> None:
        """FSDP2 sends gradients only in a backward pass, so this is one that adds nothing."""
        self._network.set_requires_gradient_sync(True)
        (0 * self._idle_pass().sum()).backward()
        self._network.set_requires_gradient_sync(False)

    def _idle_pass(self) -> torch.Tensor:
        return self._network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self._device), use_cache=False).logits


def _shard(units: Iterable[nn.Module], device: torch.device, dtype: torch.dtype, **settings: Any) -> None:
    mesh = init_device_mesh(device.type, (world.size(),))
    for unit in units:
        for parameter in unit.parameters():
            if type(parameter) is nn.Parameter:  # not yet a shard
                parameter.data = parameter.data.to(device, dtype)
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False), **settings)


def _place(parameters: Iterable[nn.Parameter], network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers keep their precision: rotary frequencies in bf16 would move every position."""
    for parameter in parameters:
        parameter.data = parameter.data.to(device, dtype)
    for buffer in network.buffers():
        buffer.data = buffer.data.to(device)
