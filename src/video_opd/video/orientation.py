"""How a stored frame is turned and mirrored for display."""

import math
import struct
from typing import NamedTuple

import av


class Orientation(NamedTuple):
    """What a player does to a stored frame before it shows it."""

    quarter_turns: int = 0  # anticlockwise
    mirrored: bool = False  # whether left and right are then swapped


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """Return how a player turns and mirrors this frame."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()

    # The matrix is 3×3 integers, row by row. Its corner [[a, b], [c, d]] turns and mirrors.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))

    # A negative determinant mirrors. With that undone, the first row is (cos θ, −sin θ).
    mirrored = a * d < b * c
    cosine = -a if mirrored else a
    angle = math.atan2(-b, cosine)
    quarter_turns = round(angle / (math.pi / 2)) % 4
    return Orientation(quarter_turns, mirrored)
