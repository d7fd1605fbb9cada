"""The paper's ways to take `count` of a pool.

Each is given the candidates' disagreements, from the largest down, and returns indices into those.
"""

import math
from collections.abc import Callable, Sequence
from random import Random

from video_opd.grounding.rewards import FAILED_IOU, SOLVED_IOU

_BUCKET_COUNT = 5
# GWDS weighs a disagreement δ by exp(−(δ − centre)² / (2 × width²)).
_GAUSSIAN_CENTRE = 0.9
_GAUSSIAN_WIDTH = 0.2
_SOLVED_SHARE = 0.1  # of what coupling chooses


def top_k(disagreements: Sequence[float], count: int, rng: Random) -> list[int]:
    """Take the largest disagreements."""
    return list(range(count))


def dsus(disagreements: Sequence[float], count: int, rng: Random) -> list[int]:
    """Take candidates evenly along the order (difference-sorted uniform sampling)."""
    return _evenly_spaced(range(len(disagreements)), count)


def bbds(disagreements: Sequence[float], count: int, rng: Random) -> list[int]:
    """Take an equal share from five equally wide buckets (bucket-balanced difference sampling)."""
    largest = disagreements[0]

    # If all the disagreements are equal, any width puts them into the first bucket.
    spread = largest - disagreements[-1]
    bucket_width = spread / _BUCKET_COUNT or 1.0

    buckets: list[list[int]] = [[] for _ in range(_BUCKET_COUNT)]
    for index, disagreement in enumerate(disagreements):
        # The 1e-9 keeps rounding from pushing a value on a boundary into the bucket before.
        bucket_number = int((largest - disagreement) / bucket_width + 1e-9)
        buckets[min(bucket_number, _BUCKET_COUNT - 1)].append(index)

    # Dealing one at a time lets the other buckets make up for a short one.
    shares = [0] * _BUCKET_COUNT
    for _ in range(count):
        with_room = []
        for number, bucket in enumerate(buckets):
            if shares[number] < len(bucket):
                with_room.append(number)
        least_taken = min(with_room, key=lambda number: shares[number])
        shares[least_taken] += 1

    indices = []
    for bucket, share in zip(buckets, shares, strict=True):
        indices += _evenly_spaced(bucket, share)
    return indices


def gwds(disagreements: Sequence[float], count: int, rng: Random) -> list[int]:
    """Draw without replacement, with Gaussian weights around 0.9 (Gaussian-weighted sampling)."""
    # In a race of exponential clocks whose rates are the weights, the order of arrival is such a
    # draw. Logarithms keep tiny weights from rounding to zero.
    log_arrival_times = []
    for disagreement in disagreements:
        distance = disagreement - _GAUSSIAN_CENTRE
        log_weight = -(distance**2) / (2 * _GAUSSIAN_WIDTH**2)
        unit_time = rng.expovariate(1) or 1e-300  # a draw of exactly 0 has no logarithm
        log_arrival_times.append(math.log(unit_time) - log_weight)

    by_arrival = sorted(range(len(disagreements)), key=lambda index: log_arrival_times[index])
    return sorted(by_arrival[:count])


def coupled(student_ious: Sequence[float], count: int) -> list[int]:
    """Take a tenth that the student solves, and otherwise those that it fails, in the given order.

    If either runs short, the failed ones come first, then those in between, then the solved.
    """
    failed = []
    in_between = []
    solved = []
    for index, iou in enumerate(student_ious):
        if iou < FAILED_IOU:
            failed.append(index)
        elif iou < SOLVED_IOU:
            in_between.append(index)
        else:
            solved.append(index)

    # The solved tenth goes first, so that it keeps its place however many have failed.
    solved_count = round(_SOLVED_SHARE * count)
    by_preference = solved[:solved_count] + failed + in_between + solved[solved_count:]
    return sorted(by_preference[:count])


def _evenly_spaced(indices: Sequence[int], count: int) -> list[int]:
    """Return `count` of the indices, the first and the last among them."""
    gap_count = max(1, count - 1)
    last_position = len(indices) - 1

    # For example, 3 of 9 are those at positions 0, 4 and 8.
    chosen = []
    for number in range(count):
        position = number * last_position // gap_count
        chosen.append(indices[position])
    return chosen


Sampler = Callable[[Sequence[float], int, Random], list[int]]

SAMPLERS: dict[str, Sampler] = {
    "top-k": top_k,
    "dsus": dsus,
    "bbds": bbds,
    "gwds": gwds,
}
