"""The one best span of a query, from the shares of overlapping windows' votes."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.single_span import best_single_span
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.grounding.voting import WindowVote


def vote(window, *spans):
    """Return a window's vote, from each span's start, end and share."""
    scored_spans = [ScoredSpan(Span(start, end), share) for start, end, share in spans]
    return WindowVote(Span(*window), scored_spans)


def test_windows_that_all_say_none_give_no_span():
    assert best_single_span([vote((0, 4)), vote((2, 6))]) is None


def test_an_event_across_a_windows_edge_comes_out_whole():
    votes = [vote((0, 4), (3, 4, 1)), vote((2, 6), (3, 5, 1)), vote((4, 8), (4, 5, 1))]

    assert best_single_span(votes) == ScoredSpan(Span(3, 5), 1.0)


def test_a_span_that_two_windows_share_beats_one_that_another_window_denies():
    votes = [vote((0, 4), (2, 4, 1)), vote((2, 6), (5, 6, 1)), vote((4, 8), (5, 6, 1))]

    assert best_single_span(votes).span == (5, 6)


def test_a_weak_span_is_given_with_its_low_confidence():
    votes = [vote((0, 4), (2, 3, 0.25)), vote((2, 6), (2, 3, 0.15))]

    assert best_single_span(votes) == ScoredSpan(Span(2, 3), 0.2)


def test_a_second_place_with_as_much_support_halves_the_confidence():
    votes = [vote((0, 4), (0, 2, 1)), vote((2, 6), (5, 6, 1)), vote((4, 8), (5, 6, 1))]

    assert best_single_span(votes) == ScoredSpan(Span(0, 2), 0.5)


def test_answers_that_stay_put_in_their_windows_halve_the_confidence():
    ends = [3, 3.5, 3, 3.5, 3]
    votes = [vote((start, start + 4), (start, start + end, 1)) for start, end in enumerate(ends)]

    assert best_single_span(votes).confidence < 0.5


def test_an_event_that_fills_most_of_a_short_video_keeps_its_confidence():
    votes = [vote((0, 2), (1, 2, 1)), vote((1, 3), (1, 3, 1)), vote((2, 4), (2, 3.5, 1))]

    assert best_single_span(votes) == ScoredSpan(Span(1, 3.5), 1.0)


def test_an_edge_lies_where_half_of_the_answers_end():
    answers = [(1, end, 0.2) for end in (2, 3, 4, 5, 9)]

    assert best_single_span([vote((0, 10), *answers)]).span == (1, 4)


@given(st.lists(st.integers(0, 10), min_size=1, max_size=8).filter(any))
def test_no_span_has_more_support_over_half_of_the_best(tenths):
    shares = [tenth / 10 for tenth in tenths]
    spans = [(second, second + 1, share) for second, share in enumerate(shares) if share]

    def gain(start, end):
        return sum(share - max(shares) / 2 for share in shares[int(start) : int(end)])

    best = best_single_span([vote((0, len(shares)), *spans)])

    all_spans = combinations(range(len(shares) + 1), 2)
    assert gain(*best.span) == pytest.approx(max(gain(*span) for span in all_spans))
