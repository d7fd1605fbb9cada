import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.curriculum.samplers import SAMPLERS, bbds, coupled, dsus, gwds, top_k

DELTAS = [
    1.0,
    0.95,
    0.9,
    0.85,
    0.81,
    0.7,
    0.5,
    0.45,
    0.41,
    0.1,
    0.05,
    0.0,
]  # buckets of 5, 1, 3, 0 and 3


def test_choices_worked_out_by_hand():
    assert top_k(DELTAS, 3, Random()) == [0, 1, 2]
    assert dsus(DELTAS[:9], 3, Random()) == [0, 4, 8]
    assert bbds(DELTAS, 4, Random()) == [0, 5, 6, 9]
    assert bbds(DELTAS, 8, Random()) == [0, 2, 4, 5, 6, 8, 9, 11]


def test_gwds_draws_by_its_weights_without_replacement():
    weights = [1, math.exp(-0.5), math.exp(-2)]  # none, one and two deviations from 0.9
    first = [weight / sum(weights) for weight in weights]
    pairs = {
        (a, b): first[a] * first[b] * (1 / (1 - first[a]) + 1 / (1 - first[b]))
        for a, b in [(0, 1), (0, 2), (1, 2)]
    }
    rng = Random(0)
    for count, expected in (
        (1, {(place,): chance for place, chance in enumerate(first)}),
        (2, pairs),
    ):
        drawn = Counter(tuple(gwds([0.9, 0.7, 0.5], count, rng)) for _ in range(10_000))
        assert {places: times / 10_000 for places, times in drawn.items()} == pytest.approx(
            expected, abs=0.015
        )


def test_coupling_takes_a_tenth_solved_and_the_rest_failed():
    ious = [0.3, 0.7, 0.29] * 20
    assert Counter(ious[place] for place in coupled(ious, 20)) == {0.29: 18, 0.7: 2}
    assert Counter(ious[place] for place in coupled(ious, 30)) == {0.29: 20, 0.3: 7, 0.7: 3}
    assert coupled([1.0] * 5, 4) == [0, 1, 2, 3]


@given(
    st.lists(st.floats(-1, 1), min_size=1, max_size=40),
    st.data(),
    st.sampled_from(sorted(SAMPLERS)),
)
def test_every_sampler_takes_exactly_as_many_as_asked(deltas, data, name):
    count = data.draw(st.integers(1, len(deltas)))
    places = SAMPLERS[name](sorted(deltas, reverse=True), count, Random(0))
    assert len(places) == len(set(places) & set(range(len(deltas)))) == count
