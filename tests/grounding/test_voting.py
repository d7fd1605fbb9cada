from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.spans import ScoredSpan, Span, intersection
from video_opd.grounding.voting import WindowVote, is_confirmed, vote_on_spans

WINDOWS = [Span(start, start + 8) for start in range(0, 33, 4)]
EVENTS = (
    st.sets(st.integers(0, 40), max_size=10)
    .map(sorted)
    .map(lambda t: [*map(Span, t[::2], t[1::2])])
)


def seen(events):
    return [
        WindowVote(w, [ScoredSpan(part, 1) for event in events if (part := intersection(event, w))])
        for w in WINDOWS
    ]


@given(EVENTS)
def test_right_windows_give_every_event_whole_and_sure(events):
    assert vote_on_spans(seen(events)) == [ScoredSpan(event, 1) for event in events]


@given(st.lists(EVENTS, min_size=9, max_size=9), st.floats(0, 1))
def test_whatever_windows_say_moments_are_apart_and_in_order(said, sure):
    looks = [
        WindowVote(w, [ScoredSpan(h.span, sure) for h in seen(its)[at].hits])
        for at, (w, its) in enumerate(zip(WINDOWS, said, strict=True))
    ]
    found = vote_on_spans(looks)
    assert all(a.span.end < b.span.start for a, b in pairwise(found))
    assert all(0 <= hit.confidence <= 1 and hit.span.length > 0 for hit in found)


def test_a_hit_that_the_next_window_denies_is_unsure_until_a_closer_look_decides():
    looks, hit = seen([]), ScoredSpan(Span(9, 11), 0.9)
    looks[1] = WindowVote(WINDOWS[1], [hit])
    assert not is_confirmed(hit, looks[1], [looks[0], looks[2]]) and vote_on_spans(looks) == []
    (found,) = vote_on_spans([*looks, WindowVote.at(hit.span, Span(6, 14), [hit])])
    assert (found.span, found.confidence) == (hit.span, 0.6)


def test_a_closer_look_narrows_a_coarse_hit():
    wide, narrow = ScoredSpan(Span(10, 30), 1), ScoredSpan(Span(18, 21), 1)
    assert vote_on_spans(
        [WindowVote(Span(0, 100), [wide]), WindowVote.at(wide.span, Span(8, 32), [narrow])],
        coarse=True,
    ) == [narrow]
