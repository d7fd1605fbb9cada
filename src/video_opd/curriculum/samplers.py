"""Ways to take `count` of a pool. Each gets the disagreements from the largest down, and returns places
in that order."""

import math
from collections.abc import Callable, Sequence
from random import Random

from video_opd.grounding.rewards import FAILED, SOLVED

_BUCKETS = 5
_CENTRE, _WIDTH = 0.9, 0.2
_SOLVED_SHARE = 0.1


def top_k(deltas: Sequence[float], count: int, rng: Random) -> list[int]:
    return list(range(count))


def dsus(deltas: Sequence[float], count: int, rng: Random) -> list[int]:
    """Evenly along the order."""
    return _evenly(range(len(deltas)), count)


def bbds(deltas: Sequence[float], count: int, rng: Random) -> list[int]:
    """An equal share from each of five equally wide buckets. What a short one lacks, the others make up."""
    width = (deltas[0] - deltas[-1]) / _BUCKETS or 1.0
    buckets: list[list[int]] = [[] for _ in range(_BUCKETS)]
    for place, delta in enumerate(deltas):
        buckets[min(int((deltas[0] - delta) / width + 1e-9), _BUCKETS - 1)].append(place)
    shares = [0] * _BUCKETS
    for _ in range(count):
        shares[
            min((i for i in range(_BUCKETS) if shares[i] < len(buckets[i])), key=shares.__getitem__)
        ] += 1
    return [
        place
        for bucket, share in zip(buckets, shares, strict=True)
        for place in _evenly(bucket, share)
    ]


def gwds(deltas: Sequence[float], count: int, rng: Random) -> list[int]:
    """Draws without replacement, with Gaussian weights around 0.9."""
    # In a race of exponential clocks whose rates are the weights, the order of arrival is such a draw.
    log_arrivals = [
        math.log(rng.expovariate(1) or 1e-300) + (d - _CENTRE) ** 2 / (2 * _WIDTH**2)
        for d in deltas
    ]
    return sorted(sorted(range(len(deltas)), key=log_arrivals.__getitem__)[:count])


def coupled(student_ious: Sequence[float], count: int) -> list[int]:
    """A tenth that the student solves and the rest that it fails, each in the given order. If either runs
    short, the failed ones come first, then those in between, then the solved."""
    kinds = [0 if iou < FAILED else 1 if iou < SOLVED else 2 for iou in student_ious]
    solved = set(
        [place for place, kind in enumerate(kinds) if kind == 2][: round(_SOLVED_SHARE * count)]
    )
    return sorted(
        sorted(range(len(kinds)), key=lambda place: (place not in solved, kinds[place]))[:count]
    )


def _evenly(places: Sequence[int], count: int) -> list[int]:
    """With the first and the last among them."""
    return [places[index * (len(places) - 1) // max(1, count - 1)] for index in range(count)]


SAMPLERS: dict[str, Callable[[Sequence[float], int, Random], list[int]]] = {
    "top-k": top_k,
    "dsus": dsus,
    "bbds": bbds,
    "gwds": gwds,
}
