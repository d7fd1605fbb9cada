"""Replaying a decoding pass as a CUDA graph: one launch, in place of twenty for each layer.

A graph repeats its kernels on the addresses that they had when it was captured. So each input is
copied into the graph's own input tensor, and the weights and the cache must stay where they are.
"""

import weakref
from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from video_opd.utils.errors import UserError, first_line


class _Capture(NamedTuple):
    """A graph, with the tensor that it reads and the tensor that it writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor


# The graphs of all `Graphs` objects, by owner and shape of input. They share cuBLAS's workspace,
# which is freed with any one of them, so they must all be dropped at once.
_captures: dict[tuple[int, torch.Size], _Capture] = {}
_owner_ids = count()
_dead_owners: set[int] = set()


class Graphs:
    """The graphs of one function, with one for each shape of its input."""

    def __init__(self) -> None:
        self._owner = next(_owner_ids)
        weakref.finalize(self, _dead_owners.add, self._owner)

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `function(inputs)`, by replaying its graph for this shape.

        The function must be harmless to run twice. The result is valid only until the next call,
        since graphs share their memory.
        """
        with torch.cuda.device(inputs.device):
            if any(owner in _dead_owners for owner, _ in _captures):
                torch.cuda.synchronize()
                _captures.clear()

            key = (self._owner, inputs.shape)
            if key not in _captures:
                _captures[key] = self._capture(function, inputs.clone())

            capture = _captures[key]
            capture.inputs.copy_(inputs)
            capture.graph.replay()
        return capture.outputs

    def _capture(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(inputs.device)

        # A first run compiles and tunes the kernels, which is not allowed during a capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(inputs)

        pool = self._memory_pool()
        try:
            # "thread_local" lets the loading threads upload videos in the meantime.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                outputs = function(inputs)
        except torch.OutOfMemoryError:
            # This is a RuntimeError too, but it has another remedy.
            raise
        except RuntimeError as error:
            raise UserError(
                f"This model's pass cannot be a CUDA graph: {first_line(error)} Give --no-compile."
            ) from error
        return _Capture(graph, inputs, outputs)

    def _memory_pool(self) -> Any:
        """Return the memory pool of this owner's graphs, or None if it has no graph yet."""
        for (owner, _), capture in _captures.items():
            if owner == self._owner:
                return capture.graph.pool()
        return None


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
