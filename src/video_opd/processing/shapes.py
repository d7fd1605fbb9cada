"""The shape of a frame in tokens, as (longer side, shorter side).

`aspect` is the video's longer side divided by its shorter one. A model card copies the source of
these functions into its snippet, so they may use only `math` and each other, and no constant of
this module.
"""

import math


def true_shapes(aspect: float, max_tokens: int) -> list[tuple[int, int]]:
    """Return every shape of up to `max_tokens` tokens that stretches the picture by at most 13%."""
    max_stretch = 1.13

    shapes = []
    for short in range(1, math.isqrt(max_tokens) + 1):
        exact_long = short * aspect
        min_long = math.ceil(exact_long / max_stretch)
        max_long = int(min(exact_long * max_stretch, max_tokens / short))
        for long in range(min_long, max_long + 1):
            shapes.append((long, short))
    return shapes


def cheapest(aspect: float, min_tokens: int) -> int:
    """Return the fewest tokens, from `min_tokens` on, that one of the `true_shapes` can have."""
    # Doubling both sides takes four times the tokens, so the search goes no further than that.
    costs = []
    for long, short in true_shapes(aspect, 4 * min_tokens):
        if long * short >= min_tokens:
            costs.append(long * short)
    return min(costs, default=min_tokens)


def shape_with_side(aspect: float, pixels: int, pixels_per_token_side: int) -> tuple[int, int]:
    """Return the shape whose longer side is nearest to `pixels`."""
    long = max(1, round(pixels / pixels_per_token_side))
    short = max(1, round(long / aspect))
    return long, short


def rounded_shape(aspect: float, max_tokens: int) -> tuple[int, int]:
    """Return a shape of up to `max_tokens` tokens, however much that stretches the picture."""
    short = max(1, round(math.sqrt(max_tokens / aspect)))
    short = min(short, math.isqrt(max_tokens))
    long = min(round(short * aspect), max_tokens // short)
    return long, short


def best_shape(aspect: float, min_tokens: int, max_tokens: int) -> tuple[int, int]:
    """Return the shape of up to `max_tokens` tokens with the best balance of size and stretch."""

    def sort_key(shape: tuple[int, int]) -> tuple[bool, float]:
        long, short = shape
        tokens = long * short
        stretch = long / short / aspect
        # A stretch by 1% weighs as much as 2% fewer tokens.
        return tokens >= min_tokens, tokens * min(stretch, 1 / stretch) ** 2

    # A shape must use at least half of the tokens. With very few tokens, no true shape may do so.
    candidates = []
    for long, short in true_shapes(aspect, max_tokens):
        if 2 * long * short >= max_tokens:
            candidates.append((long, short))
    if not candidates:
        return rounded_shape(aspect, max_tokens)
    return max(candidates, key=sort_key)
