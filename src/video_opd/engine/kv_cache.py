"""The keys and values that decoding reads.

The cache has a row for each video, and a row is a line of *slots*, each for one token's keys and
values. Slots are handed out as tokens arrive, so those of different answers are interleaved:

    slot     0         1 ... n     n+1  n+2     n+3  n+4  n+5  n+6     ...
    holds    padding   the prefix  a question   answers A and B        nothing yet
    owner    nobody    everybody   1    1       2    3    2    3       nobody

What a token sees therefore follows from each slot's *owner* and position, and not from the order of
the slots. It sees the prefix, and what its owner or its owner's question has at its own position
or before. So nothing is ever moved, and the prefix is stored once for all of a video's answers.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from video_opd.engine.attention import Kernel, additive_mask, masked_attention
from video_opd.engine.linear_attention import DeltaRule
from video_opd.engine.recurrent_cache import RecurrentCache
from video_opd.engine.sequences import EVERYBODY, NOBODY, first_free_slot
from video_opd.engine.states import PrefixState, attention_layers


class KVCache:
    """A cache that starts with no rows, for prefixes with the layers, heads and dtype of `like`."""

    def __init__(self, like: PrefixState) -> None:
        # By the layer's index: (keys, values) × rows × key heads × slots × width
        self._layers = {}
        for index, (key, _) in attention_layers(like).items():
            _, key_heads, _, width = key.shape
            self._layers[index] = key.new_zeros(2, 0, key_heads, 0, width)

        # (owners, positions) × rows × slots
        self._slot_table = key.new_zeros(2, 0, 0, dtype=torch.long)

    def grow(self, rows: int, slots: int, slot_step: int) -> None:
        """Make room for so many rows and slots."""
        _, current_rows, current_slots = self._slot_table.shape
        new_rows = max(0, rows - current_rows)
        new_slots = max(0, slots - current_slots)
        if not (new_rows or new_slots):
            return

        # Round up to a multiple of the step.
        new_slots += -new_slots % slot_step

        # `pad` takes a pair of sizes for each dimension, from the last dimension to the first.
        self._slot_table = pad(self._slot_table, (0, new_slots, 0, new_rows), value=NOBODY)
        layer_padding = (0, 0, 0, new_slots, 0, 0, 0, new_rows)

        # Replacing the layers one by one keeps just one of them in memory twice.
        for index, layer in self._layers.items():
            self._layers[index] = pad(layer, layer_padding)

    def load(self, row: int, prefix: PrefixState) -> None:
        """Free all of a row's slots, and copy a video's prefix into it."""
        prefix_slots = slice(1, first_free_slot(prefix))

        # This also leaves the prefix's slots with position -1, which is before every token.
        self._slot_table[:, row] = NOBODY
        self._slot_table[0, row, prefix_slots] = EVERYBODY

        for index, (keys, values) in attention_layers(prefix).items():
            layer = self._layers[index]
            layer[0, row, :, prefix_slots] = keys[0]
            layer[1, row, :, prefix_slots] = values[0]

    def begin_pass(self, tokens: Tensor, max_slots: int, recurrent: RecurrentCache) -> "CachedPass":
        """Enter tokens in their slots, and return the attention for a pass over them.

        `tokens` is the fields of `Token` × rows × tokens. The pass reads the first `max_slots`
        slots.
        """
        _, positions, slots, owners, parents = tokens
        rows = len(slots)

        # A rejected draft needs no clearing. Its positions lie ahead of its answer, which cannot
        # see them until it has written over them.
        slot_owners, slot_positions = self._slot_table[:, :rows, :max_slots]
        slot_owners.scatter_(1, slots, owners)
        slot_positions.scatter_(1, slots, positions)

        # rows × 1 × slots, against rows × tokens × 1, gives rows × tokens × slots.
        slot_owners = slot_owners[:, None]
        slot_positions = slot_positions[:, None]
        visible = slot_owners == owners[..., None]  # a token's own question or answer
        visible |= slot_owners == parents[..., None]  # the question that its answer follows
        visible |= slot_owners == EVERYBODY  # the prefix
        visible &= slot_positions <= positions[..., None]  # and of those, nothing that comes later

        used_layers = {}
        for index, layer in self._layers.items():
            used_layers[index] = layer[:, :rows, :, :max_slots]
        return CachedPass(used_layers, slots, visible, recurrent)


class CachedPass:
    """The attention of one decoding pass, which also stores the new tokens' keys and values."""

    def __init__(
        self, layers: dict[int, Tensor], slots: Tensor, visible: Tensor, recurrent: RecurrentCache
    ) -> None:
        self._recurrent = recurrent
        self._layers = layers  # views of the cache
        self._slots = slots[:, None, :, None]  # rows × 1 × tokens × 1
        self._visible = visible  # rows × tokens × slots
        self._mask: Tensor | None = None  # the first layer makes it, and the others reuse it

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, kernel: Kernel
    ) -> Tensor:
        """Write the tokens' keys and values into their slots, and attend to the cache."""
        if self._mask is None:
            self._mask = additive_mask(self._visible, query, key)

        # Both are rows × key heads × slots × width.
        cached_keys, cached_values = self._layers[layer]
        slots = self._slots.expand_as(key)
        cached_keys.scatter_(2, slots, key)
        cached_values.scatter_(2, slots, value)

        return masked_attention(query, cached_keys, cached_values, self._mask, kernel)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Advance the state of each question and answer that has tokens in this pass."""
        return self._recurrent.recur(layer, rule, inputs)
