import helpers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import read_video
from video_opd.grounding.spans import Span
from video_opd.processing.time_shift import TimeShift, cyclic_shifts, marked
from video_opd.video.decoding import Video

VIDEO = Video(
    np.stack([helpers.numbered(index) for index in range(16)]),
    [index / 2 for index in range(16)],
    8.0,
)
HALVES = st.integers(0, 16).map(lambda halves: halves / 2)


def numbers(video):
    return [helpers.number_of(frame) for frame in video.frames]


def test_a_window_counts_from_its_own_start():
    part, around = TimeShift(2, 3, 8).cut(VIDEO), TimeShift(6, 8, 8).cut(VIDEO)
    assert (numbers(part), part.times, part.duration) == (
        [4, 5, 6, 7, 8, 9],
        [0, 0.5, 1, 1.5, 2, 2.5],
        3,
    )
    assert (numbers(around), around.times) == ([*range(12, 16), *range(12)], VIDEO.times)
    assert numbers(TimeShift(2.1, 0.1, 8).cut(VIDEO)) == [5]


def test_spans_are_carried_into_a_window():
    window = TimeShift(6, 8, 8)
    assert [
        window.to_local_time(Span(*span)) for span in [(6, 8), (0, 3), (5, 7), (7, 9.5), (9, 10)]
    ] == [
        (0, 2),
        (2, 5),
        None,
        (1, 2),  # a label may end after its video
        None,
    ]


@given(
    start=HALVES.filter(lambda t: t < 8),
    length=HALVES.filter(bool),
    ends=st.sets(HALVES, min_size=2, max_size=2),
)
def test_a_span_holds_the_same_frames_in_a_window_as_in_the_video(start, length, ends):
    def inside(video, span):
        return [
            number
            for number, time in zip(numbers(video), video.times, strict=True)
            if span[0] <= time < span[1]
        ]

    window, span = TimeShift(start, length, 8), Span(*sorted(ends))
    shown, wanted = numbers(window.cut(VIDEO)), inside(VIDEO, span)
    if moved := window.to_local_time(span):
        assert inside(window.cut(VIDEO), moved) == wanted
    else:
        assert all(shown[at : at + len(wanted)] != wanted for at in range(16))


def test_frames_that_are_a_little_late_stay_with_their_spans(tmp_path):
    video = read_video(helpers.write_clip(tmp_path / "a.mp4", np.arange(240) / 29.97))
    window = cyclic_shifts(video, 2)[2]
    assert (
        window.start > 3
        and window.cut(video).times[0] == 0
        and window.to_local_time(Span(3, 5))[0] == 0
    )


def test_an_odd_frame_and_one_at_the_very_end_stay_on_their_side_of_the_seam():
    odd = Video(VIDEO.frames[:5], VIDEO.times[:5], 2.5)
    assert numbers(cyclic_shifts(odd, 2)[0].cut(odd, 2)) == [2, 3, 4, 4, 0, 1]
    spread = Video(VIDEO.frames[:4], [0, 10, 20, 30], 30)
    moved = cyclic_shifts(spread, 1)
    assert len(moved) == 2 and (numbers(moved[1].cut(spread)), moved[1].cut(spread).times) == (
        [2, 3, 0, 1],
        [0, 10, 10, 20],
    )


def test_marks_touch_the_moments_frames_or_else_the_nearest():
    def changed(*span):
        return np.flatnonzero(
            (marked(VIDEO, Span(*span)).frames != VIDEO.frames).any(axis=(1, 2, 3))
        ).tolist()

    assert (changed(3, 5), changed(3.1, 3.2)) == ([6, 7, 8, 9], [6])
    assert marked(VIDEO, Span(3, 5)).frames[6, -1, 0].tolist() == [255, 0, 0]


def test_a_zoom_spends_the_budget_near_the_span_on_the_videos_own_clock(demo, load):
    prompt_builder = load(demo.teacher, max_frames=8)[0].prompt_builder
    assert prompt_builder.zoom(Span(100, 102), 600, (64, 64)).times == pytest.approx(
        np.arange(99, 103, 0.5)
    )
    assert max(prompt_builder.zoom(Span(700, 702), 600, (64, 64)).times) <= 600
