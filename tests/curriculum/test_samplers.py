"""The paper's samplers, against choices worked out by hand."""

import math
from collections import Counter
from itertools import combinations
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.curriculum.samplers import SAMPLERS, bbds, coupled, dsus, gwds, top_k

# In five equally wide buckets, these number 5, 1, 3, 0 and 3.
DISAGREEMENTS = [1.0, 0.95, 0.9, 0.85, 0.81, 0.7, 0.5, 0.45, 0.41, 0.1, 0.05, 0.0]

# These are none, one and two deviations from GWDS's centre.
GAUSSIAN_DISAGREEMENTS = [0.9, 0.7, 0.5]
WEIGHTS = [1, math.exp(-0.5), math.exp(-2)]
CHANCES = [weight / sum(WEIGHTS) for weight in WEIGHTS]

# Twenty each that are just in between, just solved and just failed.
STUDENT_IOUS = [0.3, 0.7, 0.29] * 20


def gwds_frequencies(count):
    """Return how often GWDS draws each combination of indices."""
    rng = Random(0)
    frequencies = Counter()
    for _ in range(10_000):
        frequencies[tuple(gwds(GAUSSIAN_DISAGREEMENTS, count, rng))] += 1 / 10_000
    return dict(frequencies)


def coupled_ious(count):
    return Counter(STUDENT_IOUS[index] for index in coupled(STUDENT_IOUS, count))


def test_top_k_takes_the_first():
    assert top_k(DISAGREEMENTS, 3, Random()) == [0, 1, 2]


def test_dsus_takes_evenly_along_the_order():
    assert dsus(DISAGREEMENTS[:9], 3, Random()) == [0, 4, 8]


def test_bbds_takes_equally_from_each_bucket():
    assert bbds(DISAGREEMENTS, 4, Random()) == [0, 5, 6, 9]


def test_bbds_makes_up_for_a_short_bucket_from_the_others():
    assert bbds(DISAGREEMENTS, 8, Random()) == [0, 2, 4, 5, 6, 8, 9, 11]


def test_gwds_draws_by_its_weights():
    expected = {(index,): chance for index, chance in enumerate(CHANCES)}

    assert gwds_frequencies(1) == pytest.approx(expected, abs=0.015)


def test_gwds_draws_without_replacement():
    expected = {}
    for first, second in combinations(range(3), 2):
        in_order = CHANCES[first] * CHANCES[second] / (1 - CHANCES[first])
        in_reverse = CHANCES[second] * CHANCES[first] / (1 - CHANCES[second])
        expected[first, second] = in_order + in_reverse

    assert gwds_frequencies(2) == pytest.approx(expected, abs=0.015)


def test_coupling_takes_a_tenth_solved_and_the_rest_failed():
    assert coupled_ious(20) == {0.29: 18, 0.7: 2}


def test_coupling_fills_up_with_those_in_between():
    assert coupled_ious(30) == {0.29: 20, 0.3: 7, 0.7: 3}


def test_coupling_takes_solved_ones_if_there_are_no_others():
    assert coupled([1.0] * 5, 4) == [0, 1, 2, 3]


@given(
    st.lists(st.floats(-1, 1), min_size=1, max_size=40),
    st.data(),
    st.sampled_from(sorted(SAMPLERS)),
)
def test_every_sampler_takes_exactly_as_many_as_asked(disagreements, data, name):
    count = data.draw(st.integers(1, len(disagreements)))

    indices = SAMPLERS[name](sorted(disagreements, reverse=True), count, Random(0))

    assert len(indices) == count
    assert len(set(indices)) == count
    assert set(indices) <= set(range(len(disagreements)))
