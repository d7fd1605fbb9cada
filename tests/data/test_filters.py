"""Rows are joined, long videos are cut into windows, and absent queries are guessed."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.data.filters import as_occurrences, with_negatives
from video_opd.data.samples import Sample
from video_opd.data.windows import tile_windows, window_samples
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span

DURATIONS = st.floats(0.1, 500)
WINDOWS = st.floats(1, 60)

# The edges of one to five spans in 80 s of footage, which is a whole video or a clip of one.
EDGES = st.sets(st.integers(0, 80), min_size=2, max_size=10).map(sorted)
CLIPS = st.sampled_from([None, Span(100, 180)])


@pytest.mark.parametrize(
    ("published", "join_rows", "count"),
    [(False, None, 1), (True, None, 2), (False, False, 2), (True, True, 1)],
)
def test_rows_are_joined_by_default_except_in_a_published_set(published, join_rows, count):
    rows = [
        Sample("a.mp4", "x", (Span(1, 2),), published=published),
        Sample("a.mp4", "x", (Span(5, 6),), published=published),
    ]

    assert len(as_occurrences(rows, join_rows=join_rows)) == count


@given(DURATIONS, WINDOWS)
def test_tiles_have_the_windows_length_unless_one_is_the_whole_video(duration, window):
    tiles = tile_windows(duration, window)

    if tiles != [Span(0, duration)]:
        for tile in tiles:
            assert tile.length == pytest.approx(window, abs=1e-5)


@given(DURATIONS, WINDOWS)
def test_tiles_cover_the_video_in_order(duration, window):
    tiles = tile_windows(duration, window)

    assert tiles[0].start == 0
    assert tiles[-1].end == pytest.approx(duration, abs=1e-4)
    for tile, next_tile in pairwise(tiles):
        assert tile.start < next_tile.start <= tile.end + 1e-5


def sample_with_edges(edges, clip):
    spans = [Span(start, end) for start, end in zip(edges[::2], edges[1::2], strict=False)]
    return Sample("a", "x", tuple(spans), clip)


def in_ten_windows(sample):
    return window_samples([sample], 8, {sample.clip_id: 80})


@given(EDGES, CLIPS)
def test_windows_hold_all_of_a_label_in_their_own_time(edges, clip):
    sample = sample_with_edges(edges, clip)
    clip_start = clip.start if clip else 0

    pieces = []
    for window in in_ten_windows(sample):
        for span in window.spans:
            pieces.append(span.shifted(window.clip.start - clip_start))

    assert tuple(merge_spans(pieces)) == sample.spans


@given(EDGES, CLIPS)
def test_a_window_either_has_spans_or_is_absent(edges, clip):
    for window in in_ten_windows(sample_with_edges(edges, clip)):
        assert window.absent != bool(window.spans)


@given(EDGES, CLIPS)
def test_some_empty_windows_are_kept_but_no_more_than_others(edges, clip):
    windows = in_ten_windows(sample_with_edges(edges, clip))

    empty_count = sum(window.absent for window in windows)
    event_count = len(windows) - empty_count
    assert empty_count <= event_count
    if event_count < 10:
        assert empty_count >= 1


def test_a_sliver_at_a_windows_edge_is_neither_there_nor_absent():
    samples = [Sample("a", "x", (Span(5, 8.2),)), Sample("a", "y")]

    windows = window_samples(samples, 8, {"a": 16})

    # The second window has 0.2 s of "x", and so only the unlabelled "y".
    assert [(window.query, window.clip.start) for window in windows] == [
        ("x", 0),
        ("y", 0),
        ("y", 8),
    ]
    assert [window.spans for window in windows] == [(Span(5, 8),), (), ()]
    assert not any(window.absent for window in windows)


@pytest.fixture
def three_videos():
    """Return five labelled samples. Two videos have the query "x", one of them in upper case."""
    pairs = [("a", "x"), ("a", "y"), ("b", "X"), ("b", "z"), ("c", "w")]
    return [Sample(video, query, (Span(0, 1),)) for video, query in pairs]


def test_negatives_are_the_other_videos_queries(three_videos):
    negatives = with_negatives(three_videos, share=5)[len(three_videos) :]

    names = sorted(sample.video + sample.query.lower() for sample in negatives)
    assert names == ["aw", "az", "bw", "by", "cx", "cy", "cz"]


def test_negatives_are_absent_and_are_called_guesses(three_videos, caplog):
    negatives = with_negatives(three_videos, share=5)[len(three_videos) :]

    assert {sample.absent for sample in negatives} == {True}
    assert {sample.labelled_by for sample in negatives} == {"guess"}
    assert "guesses" in caplog.text


def test_a_share_of_one_doubles_the_samples(three_videos):
    assert len(with_negatives(three_videos, share=1)) == 10


@pytest.mark.parametrize(
    "spans",
    [(Span(7.6, 8.4),), (Span(6, 8.2), Span(11, 12))],
    ids=["cut into two slivers", "beside another event's sliver"],
)
def test_an_event_that_the_tiles_lose_gets_a_window_of_its_own(spans):
    windows = window_samples([Sample("a", "x", spans)], 8, {"a": 24})

    events = []
    for window in windows:
        events += [span.shifted(window.clip.start) for span in window.spans]
    assert pytest.approx(spans[-1]) in events


def test_windows_with_a_stride_start_at_each_of_its_multiples():
    windows = window_samples([Sample("a", "x", (Span(1, 5),))], 4, {"a": 6.5}, stride=1)

    assert [window.clip for window in windows] == [(0, 4), (1, 5), (2, 6)]
    assert [window.spans for window in windows] == [((1, 4),), ((0, 4),), ((0, 3),)]


def test_an_event_after_the_last_overlapping_window_gets_one_of_its_own():
    windows = window_samples([Sample("a", "x", (Span(17, 19),))], 8, {"a": 19.5}, stride=4)

    assert [window.clip for window in windows if window.spans] == [(11.5, 19.5)]
