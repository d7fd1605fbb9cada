"""Giving SmolVLM2 fewer tokens for a frame, by averaging squares of neighbouring ones.

Its vision tower reads small frames badly, and pooling leaves the frames as they are. It comes after
the feature cache, so a student shares its teacher's features. Since the connector is linear, a
saved model has the pooling in its weights, and is a stock model that merges more patches.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from video_opd.utils.errors import UserError

_PROJECTOR = "model.connector.modality_projection.proj.weight"


def pooling_factor(frame_tokens: int, max_tokens: int) -> int:
    """Return the side of the smallest squares that tile a frame in at most so many tokens."""
    side = math.isqrt(frame_tokens)
    factor = 1
    while side % factor or (side // factor) ** 2 > max_tokens:
        factor += 1

    # A side of 7 tokens, for one, can only become a single token.
    pooled_tokens = (side // factor) ** 2
    if factor > 1 and 4 * pooled_tokens <= max_tokens:
        raise UserError(
            f"A frame of {side} × {side} tokens pools to {pooled_tokens}, and to nothing near "
            f"{max_tokens}. Give another --frame-size, or --pooled-tokens {pooled_tokens}."
        )
    return factor


def pool(features: Tensor, factor: int) -> Tensor:
    """Average each square of factor × factor tokens, in features of frames × tokens × width."""
    frames, tokens, width = features.shape
    side = math.isqrt(tokens) // factor
    squares = features.reshape(frames, side, factor, side, factor, width)
    return squares.mean(dim=(2, 4)).flatten(1, 2)


def pool_in_forward(network: Any, factor: int) -> None:
    """Make the network's own forward pass pool, for the plain path."""

    def pool_output(_connector: Any, _inputs: Any, features: Tensor) -> Tensor:
        return pool(features, factor)

    network.model.connector.register_forward_hook(pool_output)


@contextmanager
def as_stock_model(
    config: Any, weights: dict[str, Tensor], factor: int
) -> Iterator[dict[str, Tensor]]:
    """Yield the weights of a stock model that pools, while `config` describes that model."""
    if factor == 1:
        yield weights
        return

    # The projector reads a square of patches, row by row. For a larger square, it is tiled.
    side = config.scale_factor
    by_patch = weights[_PROJECTOR].unflatten(1, (side, side, -1))
    tiled = by_patch.repeat(1, factor, factor, 1).flatten(1) / factor**2

    config.scale_factor = side * factor
    try:
        yield weights | {_PROJECTOR: tiled}
    finally:
        config.scale_factor = side
