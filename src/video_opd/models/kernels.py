"""The arithmetic between a layer's matrix products, each part of it as a single kernel."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from video_opd.models.fast_paths import FastPath

log = logging.getLogger(__name__)

# These leave out cuDNN, which plans anew for each length, and so for each video.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def stock_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Return what `fused_attention` does, by calling torch as transformers would."""
    heads_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(heads_per_key, 1)
    value = value.repeat_interleave(heads_per_key, 1)

    output = nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale
    )
    return output.transpose(1, 2)


def fused_attention(
    query: Tensor,  # rows × heads × tokens × width
    key: Tensor,  # rows × key heads × tokens × width
    value: Tensor,  # as the keys
    *,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Return the attention's output, as rows × tokens × heads × width."""
    heads_per_key = query.shape[1] // key.shape[1]

    wants_flash = query.is_cuda and mask is None
    if wants_flash and not cuda.can_use_flash_attention(_problem(query, key, value, causal=causal)):
        # The one other fused kernel, which serves fp32 and older GPUs, needs a key head for each
        # query head.
        key = key.repeat_interleave(heads_per_key, 1)
        value = value.repeat_interleave(heads_per_key, 1)
        heads_per_key = 1
        if not cuda.can_use_efficient_attention(_problem(query, key, value, causal=causal)):
            _warn_of_math_kernel(query.dtype, query.shape[-1])

    backends = sdpa_kernel(_ATTENTION_BACKENDS) if query.is_cuda else nullcontext()
    with backends:
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=heads_per_key > 1
        )
    return output.transpose(1, 2)


def _problem(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> cuda.SDPAParams:
    """Return torch's description of an attention call, for asking which kernels can serve it."""
    mask = None
    dropout = 0.0
    shares_key_heads = query.shape[1] != key.shape[1]
    return cuda.SDPAParams(query, key, value, mask, dropout, causal, shares_key_heads)


@cache  # so that it warns once
def _warn_of_math_kernel(dtype: torch.dtype, head_width: int) -> None:
    log.warning(
        "This GPU has no fused attention for heads %d wide in %s, so torch takes its math kernel. "
        "Its memory grows with the square of --video-tokens.",
        head_width,
        str(dtype).removeprefix("torch."),
    )


def rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    """Apply one of transformers' RMSNorm modules, with torch's single kernel."""
    # Qwen3.5's norm scales by one more than its weight, which torch's kernel cannot do.
    if not hasattr(norm, "variance_epsilon"):
        return norm(hidden)
    normalized_shape = hidden.shape[-1:]
    return nn.functional.rms_norm(hidden, normalized_shape, norm.weight, norm.variance_epsilon)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to tokens × heads × width. `cos` and `sin` are tokens × 1 × width."""
    # heads × cos + rotate_half(heads) × sin
    rotated = torch.addcmul(heads * cos, _rotate_half(heads), sin)
    return rotated.to(heads.dtype)


def _rotate_half(heads: Tensor) -> Tensor:
    """Return each head with its halves swapped, and the one that now comes first negated."""
    first_half, second_half = heads.chunk(2, -1)
    return torch.cat([-second_half, first_half], -1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return the MLP's gated activation."""
    return nn.functional.silu(gate) * up


def join(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Return `torch.cat`'s result, without the copy that it makes of a single tensor."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors), dim)


class Kernels(NamedTuple):
    """The functions that have a faster form. By default each is the plain one."""

    attention: Callable[..., Tensor] = stock_attention
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rotate
    swiglu: Callable[[Tensor, Tensor], Tensor] = swiglu
    uses_fla: bool = False  # whether flash-linear-attention computes the gated delta rule


def kernels_for(fast_paths: Collection[FastPath]) -> Kernels:
    """Return the kernels, each in its faster form if that is among the `fast_paths`."""
    kernels = Kernels(uses_fla=FastPath.FLASH_LINEAR_ATTENTION in fast_paths)
    if FastPath.FUSED_ATTENTION in fast_paths:
        kernels = kernels._replace(attention=fused_attention)
    if FastPath.COMPILED_ROPE in fast_paths:
        kernels = kernels._replace(rotate=compiled(rotate))
    if FastPath.COMPILED_SWIGLU in fast_paths:
        kernels = kernels._replace(swiglu=compiled(swiglu))
    return kernels


@cache  # so that all models share the compiler's work
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the function as one kernel for tensors of any size. It compiles at its first call."""
    return torch.compile(function, dynamic=True)
