"""The arithmetic between a layer's matrix products, each as one kernel of torch's or of its compiler's making."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from video_opd.utils.errors import first_line

log = logging.getLogger(__name__)


# Not cuDNN, which plans anew for each length, and so for each video.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """From rows × heads × tokens × width, to rows × tokens × heads × width."""
    share = query.shape[1] // key.shape[1]
    if (
        query.is_cuda
        and mask is None
        and not _has(cuda.can_use_flash_attention, query, key, value, causal)
    ):
        # The one other fused kernel, which serves fp32 and older GPUs, wants a key head for each query head.
        key, value, share = key.repeat_interleave(share, 1), value.repeat_interleave(share, 1), 1
        if not _has(cuda.can_use_efficient_attention, query, key, value, causal):
            _warn_of_math(query.dtype, query.shape[-1])
    with sdpa_kernel(_ANY_SHAPE) if query.is_cuda else nullcontext():
        attend = nn.functional.scaled_dot_product_attention
        return attend(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=share > 1
        ).transpose(1, 2)


def _has(
    kernel: Callable[[Any], bool], query: Tensor, key: Tensor, value: Tensor, causal: bool
) -> bool:
    return kernel(
        cuda.SDPAParams(query, key, value, None, 0.0, causal, query.shape[1] != key.shape[1])
    )


@cache
def _warn_of_math(dtype: torch.dtype, width: int) -> None:
    what = (
        "This GPU has no fused attention for heads %d wide in %s, so torch takes its math kernel."
    )
    log.warning(
        f"{what} Its memory grows with the square of --video-tokens.",
        width,
        str(dtype).removeprefix("torch."),
    )


def rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    return nn.functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, on tokens × heads × width."""
    first, second = heads.chunk(2, -1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], -1), sin).to(heads.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


class Pointwise(NamedTuple):
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rotate
    swiglu: Callable[[Tensor, Tensor], Tensor] = swiglu


@cache
@torch.inference_mode(False)
@torch.no_grad()
def compiled(device: torch.device, dtype: torch.dtype) -> Pointwise:
    """Each as one kernel, for any size. They are tried first, since a machine may lack a compiler."""
    fused = Pointwise(torch.compile(rotate, dynamic=True), torch.compile(swiglu, dynamic=True))
    try:
        fused.swiglu(*(torch.ones(24, 64, device=device, dtype=dtype) for _ in range(2)))
    except RuntimeError as error:
        log.warning(
            "torch.compile fails here, so this goes on without it, as --no-compile does: %s",
            first_line(error),
        )
        return Pointwise()
    return fused
