"""Replaying a pass as a CUDA graph: one launch, in place of twenty for each layer."""

import weakref
from collections.abc import Callable
from functools import cache
from itertools import count

import torch
from torch import Tensor

from video_opd.utils.errors import UserError, first_line

# Those of all owners. They share cuBLAS's workspace, which is freed with any one of them, so they go all at once.
_captured: dict[tuple[int, torch.Size], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
_owners, _gone = count(), set[int]()


class Graphs:
    """One for each shape of input. They read all else where it lay when they were captured."""

    def __init__(self) -> None:
        self._owner = next(_owners)
        weakref.finalize(self, _gone.add, self._owner)

    def run(self, work: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
        """`work` must be harmless to do twice. The result holds until the next call, since graphs share memory."""
        with torch.cuda.device(given.device):
            if any(owner in _gone for owner, _ in _captured):
                torch.cuda.synchronize()
                _captured.clear()
            if (key := (self._owner, given.shape)) not in _captured:
                self._capture(work, given.clone())
            graph, source, result = _captured[key]
            source.copy_(given)
            graph.replay()
        return result

    def _capture(self, work: Callable[[Tensor], Tensor], source: Tensor) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _stream(source.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(source)  # kernels are compiled and tuned here, which a capture does not allow
        pool = next(
            (its[0].pool() for (owner, _), its in _captured.items() if owner == self._owner), None
        )
        try:
            with torch.cuda.graph(
                graph, pool, stream, capture_error_mode="thread_local"
            ):  # other threads upload
                result = work(source)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(
                f"This model's pass cannot be a CUDA graph: {first_line(error)} Give --no-compile."
            ) from error
        _captured[self._owner, source.shape] = graph, source, result


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
