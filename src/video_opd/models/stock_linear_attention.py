"""Keeping the plain path of Qwen3.5 on torch's own operations.

transformers hands linear attention to flash-linear-attention and causal-conv1d whenever they are
installed, whether or not they work on the device. The plain path is what a job falls back on, and
what those kernels are checked against, so it must do without them.
"""

import inspect
from typing import Any

from torch import nn

# Each of these is a wrapper that picks a kernel, around a function in plain torch.
_DISPATCHERS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)


def use_torch_kernels(linear_attention: nn.Module) -> None:
    """Make a module's own `forward` call the plain functions."""
    modeling: Any = inspect.getmodule(type(linear_attention))
    dispatchers = {name: getattr(modeling, name) for name in _DISPATCHERS}

    def unwrap(*_: object) -> None:
        for name, dispatcher in dispatchers.items():
            setattr(modeling, name, inspect.unwrap(dispatcher))

    # The program around us may have models of its own, which keep their kernels.
    def restore(*_: object) -> None:
        for name, dispatcher in dispatchers.items():
            setattr(modeling, name, dispatcher)

    linear_attention.register_forward_pre_hook(unwrap)
    linear_attention.register_forward_hook(restore, always_call=True)
