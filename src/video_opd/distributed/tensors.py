"""Gradients, weights and optimizer state that lie on several ranks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from video_opd.distributed import world
from video_opd.utils.errors import first_line

_BYTES_A_BUCKET = 1 << 28
_BYTES_A_FILE = 2 << 30  # a file is put together in memory, twice over


def sum_gradients(weights: Sequence[Tensor]) -> None:
    """Over the ranks, with small ones sent together. A shard's gradient has been summed already."""
    if world.size() == 1:
        return
    whole = [weight for weight in weights if not isinstance(weight, DTensor)]
    for weight in whole:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    gradients = [weight.grad for weight in whole if weight.grad is not None]
    ends = accumulate(gradient.nbytes for gradient in gradients)
    for _, pairs in groupby(
        zip(gradients, ends, strict=True), lambda pair: pair[1] // _BYTES_A_BUCKET
    ):
        some = [gradient for gradient, _ in pairs]
        bucket = torch.cat([gradient.flatten() for gradient in some]) if len(some) > 1 else some[0]
        dist.all_reduce(bucket)
        for gradient, summed in zip(
            some, bucket.flatten().split([each.numel() for each in some]), strict=True
        ):
            gradient.copy_(summed.view_as(gradient))


def total_norm(gradients: Sequence[Tensor]) -> float:
    kinds = (
        [each for each in gradients if isinstance(each, DTensor) == sharded]
        for sharded in (True, False)
    )
    norms = [_whole(torch.nn.utils.get_total_norm(kind)) for kind in kinds if kind]
    return torch.stack(norms).norm().item() if norms else 0.0


def whole_weights(network: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """On the CPU of the rank that writes, and tied ones once. Shards that train are kept finer than `dtype`."""
    world.rendezvous()
    aliases = (
        dict(network.named_parameters(remove_duplicate=False)).keys()
        - dict(network.named_parameters()).keys()
    )
    own = ((name, tensor) for name, tensor in network.state_dict().items() if name not in aliases)
    gathered = ((name, _whole(t.to(dtype)) if isinstance(t, DTensor) else t) for name, t in own)
    return {name: tensor.cpu() for name, tensor in gathered if world.is_main_process()}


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
        dcp.load(
            tensors,
            storage_reader=dcp.HuggingFaceStorageReader(str(folder)),
            no_dist=world.size() == 1,
        )


def missing_tensors(tensors: dict[str, Tensor], folder: Path) -> str | None:
    """What the files do not hold in full. `load_tensors` would leave that part as it is, and say nothing."""
    try:
        stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    except SafetensorError as error:
        return f"a file is damaged ({first_line(error)})"
    for name, tensor in tensors.items():
        if (
            sum(chunk.sizes.numel() for chunk in getattr(stored.get(name), "chunks", ()))
            < tensor.numel()
        ):
            return f"a file with a part of the tensor {name} is missing"
    return None


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@contextmanager
def _all_ranks() -> Iterator[None]:
    world.rendezvous()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "torch.distributed is"
            )  # that one process saves alone
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OSError(first_line(cause)) from cause
