"""Replaying a pass as a CUDA graph: one launch, in place of twenty for each layer."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Graphs:
    """One for each shape of input. They read all else where it lay when they were captured."""

    def __init__(self) -> None:
        self._captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, work: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        """`work` must be harmless to do twice. The result holds until the next call, since all graphs share memory."""
        with torch.cuda.device(given.device):
            if given.shape not in self._captured:
                self._capture(work, given.clone())
            graph, source, result = self._captured[given.shape]
            source.copy_(given)
            graph.replay()
        return result

    def _capture(self, work: Callable[[Tensor], Tensor], source: Tensor) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _stream(source.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(source)  # kernels are compiled and tuned here, which a capture does not allow
        pool = next((earlier.pool() for earlier, *_ in self._captured.values()), None)
        # Decoding threads go on uploading meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            self._captured[source.shape] = graph, source, work(source)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
