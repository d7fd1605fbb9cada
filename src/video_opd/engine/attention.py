"""Attention for one prefix and many branches, plugged into transformers' own layers.

The language model is called with `shared=` one of the three objects below, and each layer hands that
object its queries, keys and values (1 × heads × tokens × width). Branches lie side by side in one
row, so all of them read the same prefix.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from video_opd.devices import to_device

NAME = "video_opd_shared_prefix"
_ANY_SHAPE = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans anew for each length, so for each token

KeysAndValues = list[tuple[Tensor, Tensor]]  # a pair for each layer


class Recorder:
    """The prefix's pass: the stock causal kernel, with each layer's keys and values kept."""

    def __init__(self) -> None:
        self._layers: KeysAndValues | None = []

    def take(self) -> KeysAndValues:
        """Ends the recording. Checkpointing calls the layers again, and those calls must not count."""
        layers, self._layers = self._layers, None
        assert layers is not None
        return layers

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._layers is not None:
            self._layers.append((key, value))
        return sdpa_attention_forward(module, query, key, value, None, scaling=scale, is_causal=True)[0]


class Branches:
    """One pass over branch tokens. Each sees the whole prefix, and of the others what `visible` says."""

    def __init__(self, prefix: KeysAndValues, visible: Tensor | None) -> None:
        self._layers = prefix
        self.show(visible)

    def show(self, visible: Tensor | None) -> None:
        """`visible` is (tokens of this pass) × (branch tokens so far), or None for one long branch."""
        self._visible = visible
        self._mask: Tensor | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = self._after_prefix(module.layer_idx, key, value)
        _, heads, length, width = query.shape
        if self._visible is None:
            # The causal kernel needs no mask, but counts from the first key. So blank queries stand for the prefix.
            query = pad(query, (0, 0, key.shape[2] - length, 0))
            return sdpa_attention_forward(module, query, key, value, None, scaling=scale, is_causal=True)[0][
                :, -length:
            ]
        # Query heads that share a key head become rows of one head, so that keys are not repeated.
        share = heads // key.shape[1]
        if self._mask is None:
            mask = torch.where(to_device(self._visible, query.device), 0.0, -torch.inf).to(query.dtype)
            self._mask = pad(mask.repeat(share, 1), (key.shape[2] - mask.shape[1], 0))
        query = query.reshape(1, -1, share * length, width)
        with sdpa_kernel(_ANY_SHAPE) if query.is_cuda else nullcontext():
            output = scaled_dot_product_attention(query, key, value, attn_mask=self._mask, scale=scale)
        return output.reshape(1, heads, length, -1).transpose(1, 2)

    def _after_prefix(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer]
        return torch.cat([keys, key], 2), torch.cat([values, value], 2)


class Decoder(Branches):
    """Pass after pass without gradient, each appended to the last, so the prefix is not copied per token."""

    _HEADROOM = 512

    def __init__(self, prefix: KeysAndValues, visible: Tensor | None) -> None:
        super().__init__(list(prefix), visible)
        self._prefix_length = prefix[0][0].shape[2]

    def _after_prefix(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer]
        end = self._prefix_length + (key.shape[2] if self._visible is None else self._visible.shape[1])
        if end > keys.shape[2]:
            more = (0, 0, 0, end + self._HEADROOM - keys.shape[2])
            keys, values = self._layers[layer] = pad(keys, more), pad(values, more)
        keys[:, :, end - key.shape[2] : end] = key
        values[:, :, end - key.shape[2] : end] = value
        return keys[:, :, :end], values[:, :, :end]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    shared: Recorder | Branches | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return (shared or Recorder()).attend(module, query, key, value, scaling), None


AttentionInterface.register(NAME, _attention)
