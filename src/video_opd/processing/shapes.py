"""A frame's size in tokens, as its longer and its shorter side. A model's card holds these functions as they are."""

import math


def true_shapes(aspect: float, most: int) -> list[tuple[int, int]]:
    """Those of up to `most` tokens that stretch the picture by at most 13%."""
    shorts = range(1, math.isqrt(most) + 1)
    longs = (
        range(math.ceil(short * aspect / 1.13), int(min(short * aspect * 1.13, most / short)) + 1)
        for short in shorts
    )
    return [(long, short) for short, its in zip(shorts, longs, strict=True) for long in its]


def cheapest(aspect: float, least: int) -> int:
    """The fewest tokens, from `least` on, that such a shape can have."""
    return min((a * b for a, b in true_shapes(aspect, 4 * least) if a * b >= least), default=least)


def shape_with_side(aspect: float, pixels: int, cell: int) -> tuple[int, int]:
    """Return the shape whose longer side is nearest to `pixels`, where a token is `cell` pixels wide."""
    long = max(1, round(pixels / cell))
    short = max(1, round(long / aspect))
    return long, short


def rounded_shape(aspect: float, area: float, most: int) -> tuple[int, int]:
    short = min(max(1, round(math.sqrt(area / aspect))), math.isqrt(most))
    return min(round(short * aspect), most // short), short


def best_shape(aspect: float, least: int, most: int) -> tuple[int, int]:
    """A stretch by 1% weighs as much as 2% fewer tokens. With very few tokens, there may be no true shape."""

    def merit(shape: tuple[int, int]) -> tuple[bool, float]:
        tokens, stretch = shape[0] * shape[1], shape[0] / shape[1] / aspect
        return tokens >= least, tokens * min(stretch, 1 / stretch) ** 2

    shapes = [
        (long, short) for long, short in true_shapes(aspect, most) if 2 * long * short >= most
    ]
    return max(shapes, key=merit, default=rounded_shape(aspect, most, most))
