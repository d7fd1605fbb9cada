"""Gradients, weights and optimizer state that lie on several ranks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from video_opd.distributed import world
from video_opd.errors import first_line

_BYTES_A_FILE = 2 << 30  # a file is put together in memory, twice over


def sum_gradient(weight: Tensor) -> None:
    """A shard's gradient has been summed already."""
    if world.size() > 1 and not isinstance(weight, DTensor):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        dist.all_reduce(weight.grad)


def total_norm(gradients: Sequence[Tensor]) -> float:
    return _whole(torch.nn.utils.get_total_norm(gradients)).item()


def whole_weights(network: nn.Module) -> dict[str, Tensor]:
    """On the CPU of the rank that writes, and tied ones once."""
    world.rendezvous()
    aliases = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    gathered = ((name, _whole(tensor)) for name, tensor in network.state_dict().items() if name not in aliases)
    return {name: tensor.cpu() for name, tensor in gathered if world.leads()}


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Every rank writes its shards. In safetensors, since the stock format keeps its index in a pickle."""
    ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    files = {name: 1 + end // _BYTES_A_FILE for name, end in zip(tensors, ends, strict=True)}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with _all_ranks():
        dcp.save(tensors, storage_writer=writer, no_dist=world.size() == 1)


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills them, on any number of ranks, sharded or not."""
    with _all_ranks():
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=world.size() == 1)


def lacking(tensors: dict[str, Tensor], folder: Path) -> str | None:
    """What the files do not hold in full. `load_tensors` would leave that part as it is, and say nothing."""
    try:
        stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    except SafetensorError as error:
        return f"a file is damaged ({first_line(error)})"
    for name, tensor in tensors.items():
        if sum(chunk.sizes.numel() for chunk in getattr(stored.get(name), "chunks", ())) < tensor.numel():
            return f"a file with a part of the tensor {name} is missing"
    return None


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def _all_ranks() -> Iterator[None]:
    world.rendezvous()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that one process saves alone
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(first_line(cause)) from cause
