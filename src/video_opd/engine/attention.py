"""Attention for one prefix and the many completions that follow it.

Each pass through the language model has one `Attention` object, to which every layer hands its
queries, keys and values. The object decides what those tokens can see:

- `PrefixPass` is for the prefill. It is causal, and keeps each layer's state.
- `PackedPass` is for scoring. A row of completions reads the recorded states.
- `CachedPass`, in kv_cache.py, is for generating.
- `SideBySide` joins the passes of several videos into one.

In this module a query is attention's, and not the user's. `width` is the size of one head, and a
model may have fewer key heads than query heads.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from video_opd.distributed.devices import to_device
from video_opd.engine.linear_attention import Branches, DeltaRule, stack_states
from video_opd.engine.states import KeysAndValues, LayerState, PrefixState, RecurrentState


class Kernel(Protocol):
    """One layer's scaled dot-product attention, in the shapes of `Attention.attend`."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """Return the output for each query."""


class Attention(Protocol):
    """The attention of all layers in one pass."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel
    ) -> Tensor:
        """Return a layer's attention output, for all tokens or only for the last.

        The inputs are rows × heads × tokens × width. The output is rows × tokens × heads × width.
        """

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Return the output of a layer with linear attention. Both are rows × tokens × width."""


class PrefixPass:
    """Causal attention over the prefix, which keeps each layer's state."""

    def __init__(self, layer_count: int) -> None:
        self._last_layer = layer_count - 1
        self._recorded: PrefixState | None = []

    def finish(self) -> PrefixState:
        """Stop recording, and return the states."""
        recorded = self._recorded
        assert recorded is not None

        # Activation checkpointing calls the layers again, and those calls must not count.
        self._recorded = None
        return recorded

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel
    ) -> Tensor:
        """Record a layer's keys and values, and return its causal attention."""
        self._record(KeysAndValues(key, value))

        if layer == self._last_layer:
            # Nothing reads the last layer's output for the prefix, so one token stands for all.
            return kernel(query[:, :, -1:], key, value)
        return kernel(query, key, value, causal=True)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Read the prefix from a blank state, and record the state after it."""
        lengths = [inputs.shape[1]]  # one row, with no padding
        recalled, state = rule.advance(inputs, lengths, rule.blank_state(inputs))
        self._record(state)
        return recalled

    def _record(self, state: LayerState) -> None:
        if self._recorded is not None:
            self._recorded.append(state)


class PackedPass:
    """Attention for a row of completions, in which every token also sees the whole prefix.

    `visible` is tokens × tokens, and says which of the row's tokens each one sees. It is None for
    one long completion, which is simply causal. `runs` has each completion's tokens.
    """

    def __init__(
        self, prefix: PrefixState, visible: Tensor | None, runs: Sequence[Sequence[int]]
    ) -> None:
        self._prefix = prefix
        self._visible = visible
        self._runs = runs

        # The first layer that needs one of these makes it, and the others reuse it.
        self._mask: Tensor | None = None
        self._branches: Branches | None = None

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel
    ) -> Tensor:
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
            return kernel(query, key, value, causal=True)[:, -row_tokens:]

        if self._mask is None:
            visible = to_device(self._visible, query.device)
            # row tokens × (prefix tokens + row tokens)
            visible = pad(visible, (prefix_tokens, 0), value=True)
            self._mask = additive_mask(visible[None], query, key)
        return masked_attention(query, key, value, self._mask, kernel)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Continue from the prefix's state, once for each completion."""
        state = self._prefix[layer]
        assert isinstance(state, RecurrentState)
        if self._branches is None:
            self._branches = Branches(self._runs, inputs.device)

        branches = self._branches
        copies = stack_states([state] * len(self._runs))
        outputs, _ = rule.advance(branches.gather(inputs), branches.lengths, copies)

        row_tokens = inputs.shape[1]
        recalled = inputs.new_zeros(row_tokens, rule.width)
        return branches.scatter(outputs, recalled)[None]


class SideBySide:
    """The attention of several videos whose tokens lie end to end in one row."""

    def __init__(self, attentions: Sequence[Attention], lengths: list[int]) -> None:
        self._attentions = attentions
        self._lengths = lengths

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel
    ) -> Tensor:
        """Let each video's tokens attend among themselves."""
        queries = query.split(self._lengths, dim=2)
        keys = key.split(self._lengths, dim=2)
        values = value.split(self._lengths, dim=2)

        outputs = []
        for index, attention in enumerate(self._attentions):
            output = attention.attend(layer, queries[index], keys[index], values[index], kernel)
            outputs.append(output)
        return torch.cat(outputs, dim=1)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Let each video's tokens advance its own state."""
        inputs_by_video = inputs.split(self._lengths, dim=1)

        outputs = []
        for attention, own_inputs in zip(self._attentions, inputs_by_video, strict=True):
            outputs.append(attention.recur(layer, rule, own_inputs))
        return torch.cat(outputs, dim=1)


def side_by_side(attentions: Sequence[Attention], lengths: list[int]) -> Attention:
    """Return one attention for videos with so many tokens each. A single video needs no copying."""
    if len(attentions) == 1:
        return attentions[0]
    return SideBySide(attentions, lengths)


def additive_mask(visible: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Turn a boolean tensor of rows × tokens × keys into the mask that `masked_attention` takes."""
    mask = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
    heads_per_key_head = query.shape[1] // key.shape[1]

    # rows × 1 × (heads per key head · tokens) × keys
    return mask.repeat(1, heads_per_key_head, 1)[:, None]


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, kernel: Kernel
) -> Tensor:
    """Return attention under an `additive_mask`, as rows × tokens × heads × width."""
    rows, heads, tokens, width = query.shape
    key_heads = key.shape[1]

    # Query heads that share a key head become more tokens of one head, so no key is repeated:
    # rows × key heads × (heads per key head · tokens) × width
    output = kernel(query.reshape(rows, key_heads, -1, width), key, value, mask=mask)

    by_head = output.transpose(1, 2).reshape(rows, heads, tokens, width)
    return by_head.transpose(1, 2)
