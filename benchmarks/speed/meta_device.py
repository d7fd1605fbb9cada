"""This module runs the engine on torch's meta device, which computes nothing, and counts its work.

An operation that is not a view counts as a launch. So does each call that is one kernel on a GPU:
attention, a norm, and a compiled function. A decoding pass is counted as it is captured, although
its replay is one launch.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.speed.shapes import loading_random_weights
from video_opd.engine.decoding import Decoder
from video_opd.engine.session import MAX_LOGITS
from video_opd.models.families import qwen_vl
from video_opd.models.kernels import Pointwise

META = torch.device("meta")

# These only allocate or relabel memory, and launch nothing.
_FREE_OPERATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")
# These are bound by memory traffic as pointwise operations are, but torch does not tag them so.
_COPIES = ("cat", "_to_copy")
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup"


class WorkCounter(TorchDispatchMode):
    """Inside its `with` block, it counts launches, bytes, and each operation by its name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.key_shapes: set[torch.Size] = set()  # of attention in the decoding passes

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        inputs = _meta_tensors((arguments, keywords))
        if operation.namespace == "c10d" and inputs:
            # A collective's largest argument is the whole tensor, of which the other is a shard.
            self.counts["collective bytes"] += max(_bytes(argument) for argument in arguments)

        result = operation(*arguments, **(keywords or {}))

        # A name includes its overload, as in "add.Tensor".
        name = operation.__name__.partition(".")[0]
        outputs = _meta_tensors(result)
        is_free = operation.is_view or name in _FREE_OPERATIONS
        if operation.namespace == "aten" and outputs and not is_free:
            is_pointwise = torch.Tag.pointwise in operation.tags or name in _COPIES
            self.add_launch(name, inputs + outputs, is_pointwise=is_pointwise)
        return result

    def add_launch(self, name: str, tensors: list[Tensor], *, is_pointwise: bool) -> None:
        """Count one kernel, which reads or writes each of these tensors."""
        self.counts["launches"] += 1
        self.counts[name] += 1
        if is_pointwise:
            self.counts["pointwise bytes"] += _bytes(tensors)

    @contextmanager
    def measuring(self) -> Iterator[Counter[str]]:
        """Yield counts that hold the work of the `with` block, once it has ended."""
        self.counts.clear()
        self.key_shapes.clear()

        # The caller gets counts of its own, since the next block clears the counter's.
        block_counts: Counter[str] = Counter()
        with self:
            yield block_counts
        block_counts.update(self.counts)
        block_counts["shapes of keys"] = len(self.key_shapes)


class _FusedKernel(torch.autograd.Function):
    """Stands in for a kernel whose result is shaped like its first input, in both passes."""

    @staticmethod
    def forward(context: Any, counter: WorkCounter, name: str, *inputs: Tensor) -> Tensor:
        context.call = (counter, name, inputs)
        first_input = inputs[0]
        counter.add_launch(name, [*inputs, first_input], is_pointwise=name != "attention")
        if name != "attention":
            return first_input.new_empty(first_input.shape)

        # Fused attention writes tokens × heads, so that the layer needs no copy afterwards.
        batch, heads, tokens, head_width = first_input.shape
        return first_input.new_empty(batch, tokens, heads, head_width).transpose(1, 2)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> Any:
        counter, name, inputs = context.call
        # The backward kernel reads the inputs and the output's gradient, and writes these.
        gradients = []
        for tensor in inputs:
            gradients.append(torch.empty_like(tensor) if tensor.requires_grad else None)

        tensors = [output_gradient, *inputs, *_meta_tensors(gradients)]
        counter.add_launch(name, tensors, is_pointwise=name != "attention")
        # The counter and the name have no gradient.
        return None, None, *gradients


@contextmanager
def engine_on_meta() -> Iterator[WorkCounter]:
    """Make models load on the meta device and take a GPU's paths, and yield their counter."""
    counter = WorkCounter()
    attention = _fused(counter, "attention", input_count=3)
    norm = _fused(counter, "norm", input_count=2)
    pointwise = Pointwise(
        _fused(counter, "rope", input_count=3), _fused(counter, "swiglu", input_count=2)
    )
    patches_at_once = qwen_vl._PATCHES_AT_ONCE

    patches = [
        mock.patch("video_opd.models.model.pick_device", return_value=META),
        loading_random_weights(),
        # What is one kernel on a GPU would fall apart into many operations here.
        mock.patch("video_opd.models.model.compiled", return_value=pointwise),
        mock.patch.object(functional, "scaled_dot_product_attention", attention),
        mock.patch.object(functional, "rms_norm", norm),
        # Large tensors are worked on in chunks, whose size depends on the device.
        mock.patch.dict(MAX_LOGITS, meta=MAX_LOGITS["cuda"]),
        mock.patch.dict(patches_at_once, meta=patches_at_once["cuda"]),
        _counting_decoder_passes(counter, attention),
        _counting_syncs(counter),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield counter


@contextmanager
def as_first_of_ranks(rank_count: int) -> Iterator[None]:
    """Let FSDP2 run as it is on the meta device, with collectives that send nothing."""
    distributed.init_process_group("fake", rank=0, world_size=rank_count, store=FakeStore())

    # FSDP2 looks for streams in `torch.<device>`, and those of `torch.cpu` do nothing.
    device_module = SimpleNamespace(**vars(torch.cpu))
    device_module.current_device = lambda: None

    try:
        with (
            mock.patch.object(torch, "meta", device_module, create=True),
            mock.patch(f"{_FSDP_GROUP}._validate_no_meta_params"),
            # This reads the values of a tensor, and a meta tensor has none.
            mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None),
        ):
            yield
    finally:
        distributed.destroy_process_group()


def _fused(counter: WorkCounter, name: str, input_count: int) -> Callable[..., Tensor]:
    """Return a function that counts as one kernel on its first `input_count` tensors."""

    def kernel(*arguments: Any, **_: Any) -> Tensor:
        return _FusedKernel.apply(counter, name, *_meta_tensors(arguments)[:input_count])

    return kernel


def _counting_decoder_passes(counter: WorkCounter, attention: Callable[..., Tensor]) -> Any:
    """Return a patch that counts decoding passes, and notes the shapes of their keys."""
    original_step = Decoder.step

    def watched_attention(query: Tensor, key: Tensor, *arguments: Any, **_: Any) -> Tensor:
        # Each new shape would need a CUDA graph of its own.
        counter.key_shapes.add(key.shape)
        return attention(query, key, *arguments)

    def step(decoder: Decoder, tokens: Tensor) -> Tensor:
        counter.counts["decoder passes"] += 1
        with mock.patch.object(functional, "scaled_dot_product_attention", watched_attention):
            return original_step(decoder, tokens)

    return mock.patch.object(Decoder, "step", step)


def _counting_syncs(counter: WorkCounter) -> Any:
    """Return a patch under which `tolist` counts as a wait for the device, and returns zeros."""
    original_tolist = Tensor.tolist

    # Any other way to wait for the device is an error on meta, so none goes uncounted.
    def tolist(tensor: Tensor) -> Any:
        if not tensor.is_meta:
            return original_tolist(tensor)
        counter.counts["syncs"] += 1
        return original_tolist(torch.zeros(tensor.shape, dtype=tensor.dtype))

    return mock.patch.object(Tensor, "tolist", tolist)


def _meta_tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and leaf.is_meta]


def _bytes(nested: Any) -> int:
    return sum(tensor.nbytes for tensor in _meta_tensors(nested))
