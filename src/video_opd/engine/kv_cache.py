"""The keys and values that decoding reads: a row for each video, in a store whose shape stays the same."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from video_opd.engine.attention import KeysAndValues, mask_for, masked_attention

_NOBODY, _EVERYBODY = -1, 0  # owners of slots: those that are free, and the prefix's


class Token(NamedTuple):
    """It sees the prefix, and what its owner and its parent have at its own position or before."""

    id: int
    position: int
    slot: int
    owner: int  # a question or an answer, from 1 up
    parent: int  # an answer's question


PADDING = Token(0, 0, 0, _NOBODY, _NOBODY)  # slot 0 is for this alone


class KVCache:
    def __init__(self, like: KeysAndValues) -> None:
        key = like[0][0]
        self._layers = [key.new_zeros(2, 0, key.shape[1], 0, key.shape[3]) for _ in like]
        self._marks = key.new_zeros(2, 0, 0, dtype=torch.long)  # each slot's owner and position

    def grow(self, rows: int, slots: int, step: int) -> bool:
        """Whether it had to, and so has moved."""
        more_rows, more_slots = (
            max(0, rows - self._marks.shape[1]),
            max(0, slots - self._marks.shape[2]),
        )
        if not (more_rows or more_slots):
            return False
        more_slots += -more_slots % step
        self._marks = pad(self._marks, (0, more_slots, 0, more_rows), value=_NOBODY)
        for index, layer in enumerate(self._layers):
            self._layers[index] = pad(layer, (0, 0, 0, more_slots, 0, 0, 0, more_rows))
        return True

    def load(self, row: int, prefix: KeysAndValues) -> None:
        taken = slice(1, 1 + prefix[0][0].shape[2])
        self._marks[:, row] = _NOBODY
        self._marks[0, row, taken] = _EVERYBODY
        for layer, (keys, values) in zip(self._layers, prefix, strict=True):
            layer[0, row, :, taken], layer[1, row, :, taken] = keys[0], values[0]

    def take(self, tokens: Tensor, slots: int | None) -> "CachedPass":
        """`tokens` is the fields of a `Token` × rows × tokens. With `slots`, the pass reads only so many.

        A draft that was turned down needs no clearing: it lies ahead of its answer, until that writes over it.
        """
        _, position, slot, owner, parent = tokens
        owners, positions = self._marks[:, : len(slot), :slots]
        owners, positions = (
            owners.scatter_(1, slot, owner)[:, None],
            positions.scatter_(1, slot, position)[:, None],
        )
        related = (
            (owners == _EVERYBODY) | (owners == owner[..., None]) | (owners == parent[..., None])
        )
        layers = [layer[:, : len(slot), :, :slots] for layer in self._layers]
        return CachedPass(layers, slot, related & (positions <= position[..., None]))


class CachedPass:
    def __init__(self, layers: list[Tensor], slots: Tensor, visible: Tensor) -> None:
        self._layers, self._slots, self._visible = layers, slots[:, None, :, None], visible
        self._mask: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._mask is None:
            self._mask = mask_for(self._visible, query, key)
        keys, values, slots = *self._layers[layer], self._slots.expand_as(key)
        return masked_attention(
            query, keys.scatter_(2, slots, key), values.scatter_(2, slots, value), self._mask, scale
        )
