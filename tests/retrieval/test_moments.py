"""Similarities become ranked moments, each as wide as its peak."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.spans import Span, intersection
from video_opd.retrieval.moments import Ranking


def ranking_of(*videos, step=None):
    """Return the ranking of videos that have a similarity for each second."""
    times = [(second, second + 1) for video in videos for second in range(len(video))]
    similarities = np.concatenate(videos).astype(np.float32)
    return Ranking(np.array(times, float), similarities, [len(video) for video in videos], step)


def spans_of(ranking, is_available=lambda _: True):
    return [(moment.video_index, *moment.span) for moment in ranking.moments(is_available)]


def test_a_moment_reaches_to_half_of_its_peak():
    assert spans_of(ranking_of([0, 0, 0.3, 0.8, 1, 0.7, 0, 0, 0, 0]))[0] == (0, 3, 6)


def test_the_flank_of_a_moment_is_not_another():
    assert spans_of(ranking_of([0] * 20 + [0.4, 0.4, 1, 0.4] + [0] * 20)) == [(0, 22, 23)]


def test_one_poor_frame_does_not_cut_a_moment():
    assert spans_of(ranking_of([0, 1, 0, 1, 0, 0, 0.9, 0, 0, 0])) == [(0, 1, 4), (0, 6, 7)]


def test_a_moment_never_runs_into_the_next_video():
    assert spans_of(ranking_of([0, 0, 0.9], [1, 0, 0])) == [(1, 0, 1), (0, 2, 3)]


def test_a_moment_stops_at_unread_footage():
    times = np.array([(0, 1), (5, 6), (6, 30)], float)
    ranking = Ranking(times, np.array([1, 0.9, 0], np.float32), [3])
    assert spans_of(ranking) == [(0, 0, 1), (0, 5, 6)]


def test_a_long_video_is_its_own_background():
    road = [0.8] * 50 + [1, 1] + [0.8] * 50
    assert spans_of(ranking_of(road, [0] * 500)) == [(0, 50, 52)]


def test_a_short_video_can_be_one_moment():
    assert spans_of(ranking_of([0.8, 1, 0.8], [0] * 500)) == [(0, 0, 3)]


def test_a_video_that_is_not_available_gives_way_to_the_others():
    ranking = ranking_of([1, 0, 0], [0, 0.9, 0])
    assert spans_of(ranking, lambda video_index: video_index == 1) == [(1, 1, 2)]


def test_any_span_gets_the_similarity_of_its_best_frame():
    moment = ranking_of([1, 0.25, 0.5, 1]).moment_at(0, Span(1, 3))
    assert (moment.best_time, moment.similarity) == (2.5, 0.5)


similarities = st.lists(st.floats(-1, 1, width=16), min_size=1, max_size=80)


@given(st.lists(similarities, min_size=1, max_size=4))
def test_moments_come_best_first_and_never_overlap(videos):
    moments = list(ranking_of(*videos).moments(lambda _: True))

    assert moments[0].similarity == max(map(max, videos))
    for moment in moments:
        assert moment.span.start <= moment.best_time <= moment.span.end
        assert videos[moment.video_index][int(moment.best_time)] == moment.similarity
    for better, worse in combinations(moments, 2):
        assert better.similarity >= worse.similarity
        assert better.video_index != worse.video_index or not intersection(better.span, worse.span)


def test_a_learned_moment_ends_where_the_line_between_two_frames_crosses_half_its_peak():
    ranking = ranking_of([-0.5, -0.55, -0.5, 0.75, 1, -0.2, 0, 0], step=1)
    assert spans_of(ranking)[0] == pytest.approx((0, 2.5 + 1 / 1.25, 4.5 + 0.5 / 1.2), abs=1e-3)


def test_a_learned_edge_moves_by_half_a_step_at_most_beside_a_long_row():
    times = np.array([(0, 100), (100, 101), (101, 200)], float)
    ranking = Ranking(times, np.array([0.4, 1, -1], np.float32), [3], learned_step=1)
    _, start, end = spans_of(ranking)[0]

    assert 99.5 <= start <= 100.5
    assert 100.5 <= end <= 101.5


@given(st.lists(st.integers(-4, 8), min_size=1, max_size=30))
def test_learned_moments_have_a_length_and_stay_apart_in_their_video(levels):
    spans = [span for _, *span in spans_of(ranking_of(np.array(levels) / 8, step=1))]

    assert all(0 <= start <= end - 0.249 and end <= len(levels) for start, end in spans)
    assert not any(intersection(Span(*one), Span(*other)) for one, other in combinations(spans, 2))
