"""Reading costs time and memory for the frames that are kept, and not for the video's length."""

import threading
import tracemalloc
from types import SimpleNamespace

import helpers
import numpy as np
import pytest

from video_opd import load_samples, read_video
from video_opd.data.failures import FailureTracker
from video_opd.data.loading import load_ahead
from video_opd.data.samples import group_by_video
from video_opd.utils.errors import VideoError
from video_opd.video import timeline
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import duration_of
from video_opd.video.track import VideoTrack


@pytest.fixture
def decoder(monkeypatch):
    """Return an object whose `frame_count` counts the frames that are decoded."""
    decoder = SimpleNamespace(frame_count=0)
    decode = VideoTrack.decode

    def decode_and_count(track):
        for frame in decode(track):
            decoder.frame_count += 1
            yield frame

    monkeypatch.setattr(VideoTrack, "decode", decode_and_count)
    return decoder


@pytest.fixture(scope="module")
def two_hours(tmp_path_factory):
    """Return a video of 3,600 frames, one every two seconds."""
    path = tmp_path_factory.mktemp("long") / "a.mp4"
    options = {"g": "10", "preset": "ultrafast"}
    return helpers.write_clip(path, range(0, 7200, 2), rate=1, options=options)


def test_a_late_clip_is_reached_by_seeking(two_hours, decoder, numbers_in):
    video = read_video(two_hours, fps=0.5, clip=(7001, 7006))

    assert numbers_in(video) == [3500, 3501, 3502]
    assert video.times == [0, 1, 3]
    assert video.duration == 5
    assert decoder.frame_count < 20


def test_frames_that_are_far_apart_are_reached_by_seeking(two_hours, decoder, numbers_in):
    video = read_video(two_hours, fps=1 / 600)

    assert numbers_in(video) == list(range(0, 3600, 300))
    assert decoder.frame_count < 80


def test_memory_follows_the_frames_that_are_kept(two_hours):
    # What the first read imports must not count.
    read_video(two_hours, clip=(0, 1))

    tracemalloc.start()
    video = read_video(two_hours, fps=1 / 600)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 3 * video.frames.nbytes


def test_a_large_files_length_is_measured_only_once(two_hours, monkeypatch):
    monkeypatch.setattr(timeline, "_MIN_BYTES_TO_CACHE", 0)
    first_length = duration_of(ClipRef(two_hours))

    monkeypatch.delattr(timeline, "_Scan")
    assert duration_of(ClipRef(two_hours)) == first_length


def test_a_clip_after_the_end_is_refused(two_hours):
    with pytest.raises(VideoError, match="ends before its clip starts"):
        read_video(two_hours, clip=(8000, 8005))


# Frames of 192 pixels are decoded by several threads, and those of 64 by one.
@pytest.fixture(
    scope="module", params=[("a.mp4", 64), ("a.mp4", 192), ("a.mkv", 64), ("a.mkv", 192)], ids=str
)
def file_with_b_frames(request, tmp_path_factory):
    """Return a video of uneven rate, in which no frame depends on about half of the others."""
    name, side = request.param
    frame_times = np.random.default_rng(0).choice([0.01, 0.033, 0.2], 200, p=[0.2, 0.7, 0.1])
    times = np.cumsum(frame_times).round(3)

    path = tmp_path_factory.mktemp("b-frames") / name
    options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=60"}
    return helpers.write_clip(path, times, (side, side), options=options)


@pytest.mark.parametrize(("fps", "clip"), [(0.7, None), (2, None), (3, (2.51, 7.03))])
def test_skipping_frames_saves_work_and_changes_nothing(
    fps, clip, file_with_b_frames, decoder, monkeypatch
):
    with_skipping = read_video(file_with_b_frames, fps, clip=clip)
    count_with_skipping = decoder.frame_count

    decoder.frame_count = 0
    monkeypatch.setattr(VideoTrack, "_allows_skipping", lambda track, frame: False)
    without_skipping = read_video(file_with_b_frames, fps, clip=clip)

    assert with_skipping.times == without_skipping.times
    assert np.array_equal(with_skipping.frames, without_skipping.frames)
    assert count_with_skipping < 0.8 * decoder.frame_count


def test_videos_are_loaded_ahead_but_only_a_few(tmp_path):
    rows = []
    for index in range(6):
        path = helpers.steady(tmp_path / f"{index}.mp4", 1, 2)
        rows.append({"video": path.name, "query": "x"})
    groups = group_by_video(load_samples(helpers.write_rows(tmp_path / "data.jsonl", rows)))

    requested_groups = []
    third_is_loaded = threading.Event()

    def request_groups():
        for group in groups:
            requested_groups.append(group)
            yield group

    def load(group):
        if group == groups[2]:
            third_is_loaded.set()
        return group[0].clip_ref

    worker_count = 2
    videos = load_ahead(request_groups(), load, worker_count, FailureTracker(groups))

    assert next(videos) == (groups[0], groups[0][0].clip_ref)
    assert third_is_loaded.wait(30)
    assert len(requested_groups) == 3
    assert [group for group, _ in videos] == groups[1:]
