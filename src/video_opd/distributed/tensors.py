"""Gradients, weights and optimizer state that lie on several ranks."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from video_opd.distributed import world
from video_opd.utils.errors import first_line

_BYTES_A_BUCKET = 1 << 28  # of gradients that are sent together
_BYTES_A_FILE = 2 << 30  # a file is put together in memory, twice over


def sum_gradients(weights: Sequence[Tensor]) -> None:
    """Sum the weights' gradients over the ranks, in place."""
    if world.size() == 1:
        return

    gradients = []
    for weight in weights:
        # FSDP2 has summed a shard's gradient already.
        if isinstance(weight, DTensor):
            continue
        # A rank that had nothing to train on must still send as much as the others.
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradients.append(weight.grad)

    for bucket in _buckets(gradients):
        _sum_bucket(bucket)


def _buckets(gradients: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the gradients in runs of about one bucket's size, so that small ones go together."""
    buckets = defaultdict(list)
    total_bytes = 0
    for gradient in gradients:
        total_bytes += gradient.nbytes
        buckets[total_bytes // _BYTES_A_BUCKET].append(gradient)
    return list(buckets.values())


def _sum_bucket(gradients: Sequence[Tensor]) -> None:
    # A gradient that is alone may be large, and so is not copied.
    if len(gradients) == 1:
        dist.all_reduce(gradients[0])
        return

    joined = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(joined)

    sizes = [gradient.numel() for gradient in gradients]
    for gradient, summed in zip(gradients, joined.split(sizes), strict=True):
        gradient.copy_(summed.view_as(gradient))


def total_norm(gradients: Sequence[Tensor]) -> float:
    """Return the 2-norm of all the gradients together, whether they are sharded or whole."""
    # torch cannot take both kinds in one call.
    sharded: list[Tensor] = []
    whole: list[Tensor] = []
    for gradient in gradients:
        if isinstance(gradient, DTensor):
            sharded.append(gradient)
        else:
            whole.append(gradient)

    norms = []
    for same_kind in (sharded, whole):
        if same_kind:
            norms.append(_gathered(torch.nn.utils.get_total_norm(same_kind)))
    if not norms:
        return 0.0
    return torch.stack(norms).norm().item()


def whole_weights(network: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the network's weights on the first rank's CPU, with tied ones once.

    Every rank must call this, and the others get an empty dictionary.
    """
    world.rendezvous()
    all_names = dict(network.named_parameters(remove_duplicate=False)).keys()
    tied_names = all_names - dict(network.named_parameters()).keys()

    weights = {}
    for name, tensor in network.state_dict().items():
        if name in tied_names:
            continue
        # Shards that train are kept in fp32, which may be finer than the model's `dtype`.
        if isinstance(tensor, DTensor):
            tensor = _gathered(tensor.to(dtype))
        if world.is_main_process():
            weights[name] = tensor.cpu()
    return weights


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Write the tensors into a folder, to which every rank adds its own shards."""
    file_numbers = {}
    total_bytes = 0
    for name, tensor in tensors.items():
        total_bytes += tensor.numel() * tensor.element_size()
        file_numbers[name] = 1 + total_bytes // _BYTES_A_FILE

    # This writer uses safetensors. The stock format keeps its index in a pickle.
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    with _checkpoint_access():
        dcp.save(tensors, storage_writer=writer, no_dist=world.size() == 1)


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors from a folder. The ranks and the sharding may differ from its writer's."""
    with _checkpoint_access():
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load(tensors, storage_reader=reader, no_dist=world.size() == 1)


def missing_tensors(tensors: dict[str, Tensor], folder: Path) -> str | None:
    """Return why a folder does not hold these tensors in full, or None if it does.

    `load_tensors` would leave a missing part as it is, and say nothing.
    """
    try:
        metadata = dcp.HuggingFaceStorageReader(str(folder)).read_metadata()
    except SafetensorError as error:
        return f"a file is damaged ({first_line(error)})"

    for name, tensor in tensors.items():
        chunks = getattr(metadata.state_dict_metadata.get(name), "chunks", ())
        stored_count = sum(chunk.sizes.numel() for chunk in chunks)
        if stored_count < tensor.numel():
            return f"a file with a part of the tensor {name} is missing"
    return None


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard, or the tensor itself if it is not sharded."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor


def _gathered(tensor: Tensor) -> Tensor:
    """Return the whole tensor. If it is sharded, every rank must call this."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    return tensor


@contextmanager
def _checkpoint_access() -> Iterator[None]:
    """Wait for all ranks, and turn any rank's failure to read or write into an `OSError`."""
    world.rendezvous()
    try:
        with warnings.catch_warnings():
            # torch warns when a single process saves or loads alone.
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise OSError(first_line(cause)) from cause
