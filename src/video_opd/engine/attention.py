"""Attention for one prefix and many branches.

A pass has one of the objects below, or a `CachedPass`, and each layer hands it its queries, keys and values (rows ×
heads × tokens × width). Branches lie side by side in one row, so all of them read the same prefix.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from video_opd.distributed.devices import to_device
from video_opd.models.kernels import fused_attention

KeysAndValues = list[tuple[Tensor, Tensor]]  # a pair for each layer


class Attention(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """rows × tokens × heads × width, for all tokens or only for the last."""


class Recorder:
    """The prefix's pass: causal, with each layer's keys and values kept."""

    def __init__(self, layers: int) -> None:
        self._last = layers - 1
        self._layers: KeysAndValues | None = []

    def take(self) -> KeysAndValues:
        """Ends the recording. Checkpointing calls the layers again, and those calls must not count."""
        layers, self._layers = self._layers, None
        assert layers is not None
        return layers

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._layers is not None:
            self._layers.append((key, value))
        if layer == self._last:  # nothing reads its output, so one token stands for all
            return fused_attention(query[:, :, -1:], key, value, scale)
        return fused_attention(query, key, value, scale, causal=True)


class Branches:
    """One pass over branch tokens. Each sees the whole prefix, and of the others what `visible` says."""

    def __init__(self, prefix: KeysAndValues, visible: Tensor | None) -> None:
        """`visible` is tokens × tokens, or None for one long branch."""
        self._prefix, self._visible = prefix, visible
        self._mask: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = (
            torch.cat(pair, 2) for pair in zip(self._prefix[layer], (key, value), strict=True)
        )
        length = query.shape[2]
        if self._visible is None:
            # The causal kernel needs no mask, but counts from the first key. So blank queries stand for the prefix.
            query = pad(query, (0, 0, key.shape[2] - length, 0))
            return fused_attention(query, key, value, scale, causal=True)[:, -length:]
        if self._mask is None:
            visible = pad(
                to_device(self._visible, query.device), (key.shape[2] - length, 0), value=True
            )
            self._mask = mask_for(visible[None], query, key)
        return masked_attention(query, key, value, self._mask, scale)


def mask_for(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """From rows × tokens × keys, to what `masked_attention` takes."""
    mask = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
    return mask.repeat(1, query.shape[1] // key.shape[1], 1)[:, None]


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Query heads that share a key head become tokens of one head, so that keys are not repeated."""
    rows, heads, length, width = query.shape
    output = fused_attention(query.reshape(rows, key.shape[1], -1, width), key, value, scale, mask)
    return output.transpose(1, 2).reshape(rows, heads, length, width).transpose(1, 2)
