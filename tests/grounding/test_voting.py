"""The vote of overlapping windows on where an event occurs."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.grounding.voting import WindowVote, is_confirmed, vote_on_spans

# Nine windows of 8 s, which overlap by half, on a video of 40 s.
WINDOWS = [Span(start, start + 8) for start in range(0, 33, 4)]

# This lies in the windows 1 (4 - 12 s) and 2 (8 - 16 s).
HIT = ScoredSpan(Span(9, 11), 0.9)


@st.composite
def disjoint_events(draw):
    times = sorted(draw(st.sets(st.integers(0, 40), max_size=10)))
    return [Span(start, end) for start, end in zip(times[::2], times[1::2], strict=False)]


def vote_of(window, events, confidence=1):
    """Return the vote of a window that sees its part of each event."""
    hits = []
    for event in events:
        visible_part = intersection(event, window)
        if visible_part:
            hits.append(ScoredSpan(visible_part, confidence))
    return WindowVote(window, hits)


def right_votes(events):
    return [vote_of(window, events) for window in WINDOWS]


@pytest.fixture
def disputed_votes():
    """Return votes in which only one of its two windows has seen `HIT`."""
    votes = right_votes([])
    votes[1] = WindowVote(WINDOWS[1], [HIT])
    return votes


@given(disjoint_events())
def test_right_windows_give_every_event_whole_and_with_full_confidence(events):
    assert vote_on_spans(right_votes(events)) == [ScoredSpan(event, 1) for event in events]


@given(st.lists(disjoint_events(), min_size=9, max_size=9), st.floats(0, 1))
def test_whatever_windows_say_the_spans_are_valid_apart_and_in_order(events_by_window, confidence):
    votes = []
    for window, events in zip(WINDOWS, events_by_window, strict=True):
        votes.append(vote_of(window, events, confidence))

    results = vote_on_spans(votes)

    for earlier, later in pairwise(results):
        assert earlier.span.end < later.span.start
    for result in results:
        assert 0 <= result.confidence <= 1
        assert result.span.length > 0


def test_a_hit_that_the_next_window_shares_is_confirmed():
    votes = right_votes([HIT.span])

    assert is_confirmed(HIT, votes[1], [votes[0], votes[2]])


def test_a_short_hit_at_a_windows_edge_is_not_confirmed():
    hit = ScoredSpan(Span(10, 12), 1)
    votes = right_votes([hit.span])

    assert not is_confirmed(hit, votes[1], [votes[0], votes[2]])


def test_a_disputed_hit_is_not_confirmed(disputed_votes):
    assert not is_confirmed(HIT, disputed_votes[1], [disputed_votes[0], disputed_votes[2]])


def test_a_disputed_hit_loses_the_vote(disputed_votes):
    assert vote_on_spans(disputed_votes) == []


def test_a_refinement_decides_a_disputed_hit(disputed_votes):
    refinement = WindowVote.for_refinement(HIT.span, Span(6, 14), [HIT])

    # Two of three votes support it, each with 0.9.
    assert vote_on_spans([*disputed_votes, refinement]) == [ScoredSpan(HIT.span, 0.6)]


def test_a_refinement_narrows_a_coarse_hit():
    wide_hit = ScoredSpan(Span(10, 30), 1)
    narrow_hit = ScoredSpan(Span(18, 21), 1)
    coarse_vote = WindowVote(Span(0, 100), [wide_hit])
    refinement = WindowVote.for_refinement(wide_hit.span, Span(8, 32), [narrow_hit])

    assert vote_on_spans([coarse_vote, refinement], coarse=True) == [narrow_hit]
