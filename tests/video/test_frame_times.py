"""Which frames are read from real files, and the times that they are given."""

import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd import read_video
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode

EVERY_HALF_SECOND = [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("rate", [6, 24, 30])
def test_two_frames_a_second_are_read_whatever_the_files_rate(rate, tmp_path, numbers_in):
    video = read_video(helpers.steady(tmp_path / "a.mp4", 3, rate, size=(96, 64)))

    assert video.frames.shape == (6, 64, 96, 3)
    assert video.frames.dtype == np.uint8
    assert video.times == EVERY_HALF_SECOND
    assert numbers_in(video) == [time * rate for time in EVERY_HALF_SECOND]
    assert video.duration == pytest.approx(3, abs=0.002)


def test_a_frame_has_its_own_time_and_comes_only_once(tmp_path, numbers_in):
    path = helpers.write_clip(tmp_path / "a.mp4", [0, 0.7, 0.9, 3.2, 3.51])

    video = read_video(path, fps=2)

    assert numbers_in(video) == [0, 2, 4]
    assert video.times == [0, 0.9, 3.51]


def test_a_rate_that_changes_is_followed(tmp_path, numbers_in):
    times_at_30_fps = [index / 30 for index in range(60)]
    times_at_2_fps = [2 + index / 2 for index in range(16)]

    video = read_video(helpers.write_clip(tmp_path / "a.mp4", times_at_30_fps + times_at_2_fps))

    assert video.times == [index / 2 for index in range(20)]
    assert numbers_in(video) == [0, 15, 30, 45, *range(60, 76)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_times_count_from_the_first_frame(name, tmp_path, numbers_in):
    times_from_7_s = 7 + np.arange(30) / 10

    video = read_video(helpers.write_clip(tmp_path / name, times_from_7_s, rate=10))

    assert numbers_in(video) == [0, 5, 10, 15, 20, 25]
    assert video.times == EVERY_HALF_SECOND
    assert video.duration == pytest.approx(3)


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path, numbers_in):
    # FFmpeg hides the frames of negative times with an edit list, which is an "elst" box.
    path = helpers.write_clip(tmp_path / "a.mp4", np.arange(30) / 10 - 1, rate=10)
    assert b"elst" in path.read_bytes()

    video = read_video(path)

    assert numbers_in(video) == [10, 15, 20, 25]
    assert video.times == [0, 0.5, 1, 1.5]
    assert video.duration == 2


def test_one_decode_serves_plans_of_different_times_and_sizes(tmp_path, numbers_in):
    def plan_small(duration, size):
        return FramePlan(times=(0, 1, 2), size=(48, 16))

    def plan_large(duration, size):
        return FramePlan(times=(0.5, 1), size=(96, 96))

    path = helpers.steady(tmp_path / "a.mp4", 3, 10)
    small, large = decode(ClipRef(path), [plan_small, plan_large])

    assert numbers_in(small) == [0, 10, 20]
    assert small.frames.shape == (3, 16, 48, 3)
    assert numbers_in(large) == [5, 10]
    assert large.frames.shape == (2, 96, 96, 3)


@pytest.fixture
def frame_folder(tmp_path):
    """Return a folder of the frames 0 to 11, named 1.jpg to 12.jpg."""
    for index in range(12):
        Image.fromarray(helpers.numbered(index)).save(tmp_path / f"{index + 1}.jpg")
    return tmp_path


def test_a_folder_of_frames_is_read_in_numeric_order(frame_folder, numbers_in):
    video = read_video(frame_folder, fps=1, frame_rate=3)

    assert numbers_in(video) == [0, 3, 6, 9]
    assert video.times == [0, 1, 2, 3]
    assert video.duration == 4


def test_a_clip_of_a_folder_ends_with_its_last_frame(frame_folder, numbers_in):
    video = read_video(frame_folder, fps=3, frame_rate=3, clip=(3, 9))

    assert numbers_in(video) == [9, 10, 11]


def test_a_folder_of_frames_needs_a_rate(frame_folder):
    with pytest.raises(VideoError, match="need an fps"):
        read_video(frame_folder)
