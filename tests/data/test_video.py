"""Frames and their true times, from real files."""

import threading

import numpy as np
import pytest
import tiny

from video_opd import load_samples, read_video
from video_opd.data.loading import BadVideos, load_ahead
from video_opd.data.samples import Footage, by_video
from video_opd.data.video import Plan, decode


def numbers(video):
    return [tiny.number_of(frame) for frame in video.frames]


@pytest.mark.parametrize("rate", [6, 24, 30])
def test_frames_at_a_rate(rate, tmp_path):
    video = read_video(tiny.steady(tmp_path / "a.mp4", 3, rate, size=(96, 64)))
    assert (video.frames.shape, video.frames.dtype) == ((6, 64, 96, 3), np.uint8)
    assert video.times == [0, 0.5, 1, 1.5, 2, 2.5]
    assert numbers(video) == [index * rate // 2 for index in range(6)]
    assert video.duration == pytest.approx(3, abs=0.002)


def test_times_are_the_frames_own_and_none_comes_twice(tmp_path):
    video = read_video(tiny.write_clip(tmp_path / "a.mp4", [0, 0.7, 0.9, 3.2, 3.51]), fps=2)
    assert (numbers(video), video.times) == ([0, 2, 4], [0, 0.9, 3.51])


def test_one_decode_serves_different_plans(tmp_path):
    plans = [Plan((0, 1, 2), (48, 16)), Plan((0.5, 1), (96, 96))]
    small, large = decode(Footage(tiny.steady(tmp_path / "a.mp4", 3, 10)), [lambda *_, p=p: p for p in plans])
    assert (numbers(small), small.frames.shape) == ([0, 10, 20], (3, 16, 48, 3))
    assert (numbers(large), large.frames.shape) == ([5, 10], (2, 96, 96, 3))


def test_videos_load_ahead_but_only_a_few(demo):
    groups, asked, third_loaded = by_video(load_samples(demo.train)), [], threading.Event()

    def load(footage):
        if footage == groups[2][0].footage:
            third_loaded.set()
        return footage

    videos = load_ahead((asked.append(group) or group for group in groups), load, 2, BadVideos(groups))
    assert next(videos) == (groups[0], groups[0][0].footage)
    assert third_loaded.wait(30)
    assert len(asked) == 3
    assert [group for group, _ in videos] == groups[1:]
