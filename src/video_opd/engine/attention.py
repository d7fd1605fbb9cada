"""Attention for one prefix and the many completions that follow it.

Each pass through the language model has one `Attention` object, to which every layer hands its
queries, keys and values. The object decides what those tokens can see:

- `PrefixPass` is for the prefill. It is causal, and keeps each layer's keys and values.
- `PackedPass` is for scoring. A row of completions reads the recorded keys and values.
- `CachedPass`, in kv_cache.py, is for generating.

In this module a query is attention's, and not the user's. `width` is the size of one head, and a
model may have fewer key heads than query heads.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from video_opd.distributed.devices import to_device
from video_opd.models.kernels import fused_attention

# A prefix's keys and values, with a pair for each layer. Both are 1 × key heads × tokens × width.
KeysAndValues = list[tuple[Tensor, Tensor]]


def prefix_length(prefix: KeysAndValues) -> int:
    """Return the number of tokens that these keys and values stand for."""
    first_keys, _ = prefix[0]
    return first_keys.shape[2]


class Attention(Protocol):
    """The attention of all layers in one pass."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Return a layer's attention output, for all tokens or only for the last.

        The inputs are rows × heads × tokens × width. The output is rows × tokens × heads × width.
        """


class PrefixPass:
    """Causal attention over the prefix, which keeps each layer's keys and values."""

    def __init__(self, layer_count: int) -> None:
        self._last_layer = layer_count - 1
        self._recorded: KeysAndValues | None = []

    def finish(self) -> KeysAndValues:
        """Stop recording, and return the keys and values."""
        recorded = self._recorded
        assert recorded is not None

        # Activation checkpointing calls the layers again, and those calls must not count.
        self._recorded = None
        return recorded

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Record a layer's keys and values, and return its causal attention."""
        if self._recorded is not None:
            self._recorded.append((key, value))

        if layer == self._last_layer:
            # Nothing reads the last layer's output for the prefix, so one token stands for all.
            return fused_attention(query[:, :, -1:], key, value, scale)
        return fused_attention(query, key, value, scale, causal=True)


class PackedPass:
    """Attention for a row of completions, in which every token also sees the whole prefix.

    `visible` is tokens × tokens, and says which of the row's tokens each one sees. It is None for
    one long completion, which is simply causal.
    """

    def __init__(self, prefix: KeysAndValues, visible: Tensor | None) -> None:
        self._prefix = prefix
        self._visible = visible
        self._mask: Tensor | None = None  # the first layer makes it, and the others reuse it

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Return the attention of the row's tokens to the prefix and to each other."""
        prefix_key, prefix_value = self._prefix[layer]
        prefix_tokens = prefix_key.shape[2]
        row_tokens = query.shape[2]

        # 1 × key heads × (prefix tokens + row tokens) × width
        key = torch.cat([prefix_key, key], dim=2)
        value = torch.cat([prefix_value, value], dim=2)

        if self._visible is None:
            # The causal kernel needs no mask, but aligns the first query with the first key.
            # So blank queries stand in for the prefix, and their outputs are dropped.
            query = pad(query, (0, 0, prefix_tokens, 0))
            return fused_attention(query, key, value, scale, causal=True)[:, -row_tokens:]

        if self._mask is None:
            visible = to_device(self._visible, query.device)
            # row tokens × (prefix tokens + row tokens)
            visible = pad(visible, (prefix_tokens, 0), value=True)
            self._mask = additive_mask(visible[None], query, key)
        return masked_attention(query, key, value, self._mask, scale)


def additive_mask(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Turn a boolean tensor of rows × tokens × keys into the mask that `masked_attention` takes."""
    mask = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
    heads_per_key_head = query.shape[1] // key.shape[1]

    # rows × 1 × (heads per key head · tokens) × keys
    return mask.repeat(1, heads_per_key_head, 1)[:, None]


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Return attention under an `additive_mask`, as rows × tokens × heads × width."""
    rows, heads, tokens, width = query.shape
    key_heads = key.shape[1]

    # Query heads that share a key head become more tokens of one head, so no key is repeated:
    # rows × key heads × (heads per key head · tokens) × width
    output = fused_attention(query.reshape(rows, key_heads, -1, width), key, value, scale, mask)

    by_head = output.transpose(1, 2).reshape(rows, heads, tokens, width)
    return by_head.transpose(1, 2)
