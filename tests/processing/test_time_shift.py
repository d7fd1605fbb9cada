"""Shifting a video in time, zooming in on an event, and marking one."""

from functools import partial

import helpers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import read_video
from video_opd.config.inputs import InputSpec
from video_opd.grounding.spans import Span
from video_opd.processing.geometry import Geometry
from video_opd.processing.time_shift import HalfShift, TimeShift, cyclic_shifts, marked, zoomed_plan
from video_opd.video.decoding import Video

# Frame i shows the number i, at i / 2 seconds.
VIDEO = Video(
    frames=np.stack([helpers.numbered(index) for index in range(16)]),
    times=[index / 2 for index in range(16)],
    duration=8.0,
)
HALF_SECONDS = st.integers(0, 16).map(lambda halves: halves / 2)


def frame_numbers(video):
    return [helpers.number_of(frame) for frame in video.frames]


def frame_numbers_inside(video, span):
    numbers = []
    for number, time in zip(frame_numbers(video), video.times, strict=True):
        if span.start <= time < span.end:
            numbers.append(number)
    return numbers


# Halves


@pytest.mark.parametrize(
    ("shown", "place", "numbers"),
    [(Span(0, 4), Span(4, 8), range(8)), (Span(4, 8), Span(0, 4), range(8, 16))],
)
def test_a_half_takes_the_other_halfs_place(shown, place, numbers):
    shifted = HalfShift(shown, duration=8).cut(VIDEO, 2)

    assert frame_numbers_inside(shifted, place) == list(numbers)


def test_a_halfs_own_place_is_blank():
    shifted = HalfShift(Span(0, 4), duration=8).cut(VIDEO, 2)

    assert len(np.unique(shifted.frames[:8])) == 1


def test_a_video_of_one_frame_has_halves_too():
    still = Video(VIDEO.frames[5:6], [0.0], 8.0)

    shifted = HalfShift(Span(0, 4), duration=8).cut(still)

    assert shifted.times == [0, 4]
    assert frame_numbers(shifted)[1] == 5


# Shifts


def test_a_window_counts_from_its_own_start():
    window = TimeShift(start=2, length=3, duration=8).cut(VIDEO)

    assert frame_numbers(window) == [4, 5, 6, 7, 8, 9]
    assert window.times == [0, 0.5, 1, 1.5, 2, 2.5]
    assert window.duration == 3


def test_a_window_past_the_end_wraps_around_to_the_start():
    window = TimeShift(start=6, length=8, duration=8).cut(VIDEO)

    assert frame_numbers(window) == [*range(12, 16), *range(12)]
    assert window.times == VIDEO.times


def test_a_window_between_two_frames_gets_the_next():
    window = TimeShift(start=2.1, length=0.1, duration=8).cut(VIDEO)

    assert frame_numbers(window) == [5]


@pytest.mark.parametrize(
    ("span", "local_span"),
    [
        pytest.param(Span(6, 8), Span(0, 2), id="before the seam"),
        pytest.param(Span(0, 3), Span(2, 5), id="after the seam"),
        pytest.param(Span(5, 7), None, id="cut in two"),
        pytest.param(Span(7, 9.5), Span(1, 2), id="ending after the video"),
        pytest.param(Span(9, 10), None, id="wholly after the video"),
    ],
)
def test_a_span_is_carried_into_a_windows_time(span, local_span):
    assert TimeShift(start=6, length=8, duration=8).to_local_time(span) == local_span


@given(
    start=HALF_SECONDS.filter(lambda seconds: seconds < 8),
    length=HALF_SECONDS.filter(lambda seconds: seconds > 0),
    ends=st.sets(HALF_SECONDS, min_size=2, max_size=2),
)
def test_a_span_holds_the_same_frames_in_a_window_as_in_the_video(start, length, ends):
    shift = TimeShift(start, length, duration=8)
    span = Span(*sorted(ends))
    event_numbers = frame_numbers_inside(VIDEO, span)

    window = shift.cut(VIDEO)
    local_span = shift.to_local_time(span)

    if local_span:
        assert frame_numbers_inside(window, local_span) == event_numbers
    else:
        # A span is lost only if the window does not show its frames in one run.
        window_numbers = frame_numbers(window)
        for index in range(len(window_numbers)):
            assert window_numbers[index : index + len(event_numbers)] != event_numbers


def test_frames_that_are_a_little_late_stay_with_their_spans(tmp_path):
    video = read_video(helpers.write_clip(tmp_path / "a.mp4", np.arange(240) / 29.97))

    # This shift starts at the frame that stands for 3 s.
    shift = cyclic_shifts(video, 2)[2]

    assert shift.start > 3
    assert shift.cut(video).times[0] == 0
    assert shift.to_local_time(Span(3, 5)).start == 0


def test_an_odd_last_frame_is_repeated_so_that_no_pair_lies_across_the_seam():
    video = Video(VIDEO.frames[:5], VIDEO.times[:5], 2.5)

    window = cyclic_shifts(video, 2)[0].cut(video, 2)

    assert frame_numbers(window) == [2, 3, 4, 4, 0, 1]


def test_no_shift_starts_at_a_frame_at_the_very_end():
    video = Video(VIDEO.frames[:4], [0, 10, 20, 30], 30)

    assert [shift.start for shift in cyclic_shifts(video, 1)] == [10, 20]


def test_a_frame_at_the_very_end_stays_before_the_seam():
    video = Video(VIDEO.frames[:4], [0, 10, 20, 30], 30)

    window = TimeShift(start=20, length=30, duration=30).cut(video)

    assert frame_numbers(window) == [2, 3, 0, 1]
    assert window.times == [0, 10, 10, 20]


# Marks


def marked_frame_indices(*spans):
    differs = marked(VIDEO, *spans).frames != VIDEO.frames
    return np.flatnonzero(differs.any(axis=(1, 2, 3))).tolist()


def test_the_frames_inside_each_span_are_marked():
    assert marked_frame_indices(Span(3, 5), Span(7, 8)) == [6, 7, 8, 9, 14, 15]


def test_a_span_between_two_frames_marks_the_nearest():
    assert marked_frame_indices(Span(3.1, 3.2)) == [6]


def test_a_mark_is_a_red_border():
    frame = marked(VIDEO, Span(3, 5)).frames[6]

    for edge in (frame[0], frame[-1], frame[:, 0], frame[:, -1]):
        assert (edge == (255, 0, 0)).all()


# Zooms


def zoomed_times(span):
    """Return the times of 8 frames that zoom in on a span of a video of 600 s."""
    geometry = Geometry(
        2, 32, None, fixed_tokens=4, marker_tokens=9, reads_times=True, context=9999
    )
    plan_frames = partial(geometry.plan, InputSpec(max_frames=8))
    return zoomed_plan(plan_frames, span, 600, (64, 64)).times


def test_a_zoom_spends_the_budget_near_the_span_on_the_videos_own_clock():
    assert zoomed_times(Span(100, 102)) == pytest.approx(np.arange(99, 103, 0.5))


def test_a_zoom_on_a_span_after_the_end_stays_inside_the_video():
    assert max(zoomed_times(Span(700, 702))) <= 600
