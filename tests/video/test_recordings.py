"""Screen recordings, cameras' files and joined files are read as a player shows them."""

from pathlib import Path

import av
import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd import check, read_video
from video_opd.grounding.spans import Span
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode, frame_count, open_clip
from video_opd.video.stream import FrameGrid, WindowStream

FILES = Path(__file__).parent / "files"
RAW_STREAM = FILES / "raw_no_rate_5fps.hevc"  # 200 frames, and no stated rate

# The frames, at 30 a second, at which a screen changes. One comes just after a planned time.
CHANGES = [0, 1, 2, 21, 46, 150, 171, 299]


def two_frames_a_second(duration, size):
    return FramePlan(tuple(np.arange(frame_count(duration, 2)) / 2), size)


def shown_to_a_model(path, clip=None, frame_rate=None):
    (video,) = decode(ClipRef(path, clip, frame_rate), [two_frames_a_second])
    return video


@pytest.fixture(scope="module")
def constant_rate_twin(tmp_path_factory):
    def draw(index, size):
        return helpers.numbered(np.searchsorted(CHANGES, index, "right") - 1, size)

    return helpers.steady(tmp_path_factory.mktemp("twin") / "a.mp4", 10, 30, draw=draw)


@pytest.fixture(scope="module", params=["a.mp4", "a.mkv", "a.ts"])
def screen_recording(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("screen") / request.param
    return helpers.write_clip(path, np.array(CHANGES) / 30)


@pytest.mark.parametrize("clip", [None, Span(3, 7)])
def test_a_screen_recording_is_seen_as_its_constant_rate_twin(
    clip, screen_recording, constant_rate_twin, numbers_in
):
    video = shown_to_a_model(screen_recording, clip)
    twin = shown_to_a_model(constant_rate_twin, clip)

    assert video.times == twin.times
    assert numbers_in(video) == numbers_in(twin)
    assert not video.unread


def test_the_windows_of_a_screen_recording_are_those_of_its_twin():
    windows = []
    for name in ("still_screen.mp4", "still_screen_constant_rate.mp4"):
        source = open_clip(ClipRef(FILES / name))
        grid = FrameGrid.for_video(source, 8, two_frames_a_second)
        windows.append(WindowStream(source, [grid], 0, held_seconds=16).window(grid, 24))
    window, twin = windows

    assert window.times == twin.times
    assert np.allclose(window.frames.mean((1, 2)), twin.frames.mean((1, 2)), atol=3)


def test_a_clip_has_a_frame_that_is_stored_long_after_it_is_shown():
    # The frame at 16 s is stored after that at 25 s.
    video = read_video(FILES / "still_screen.mp4", clip=(12, 20))

    assert video.times == [0, 4]


def test_a_slide_show_is_seen_at_every_planned_time(tmp_path, numbers_in):
    path = helpers.write_clip(tmp_path / "a.mp4", [0, 2, 4], rate=1)

    assert numbers_in(shown_to_a_model(path))[:9] == [0, 0, 0, 0, 1, 1, 1, 1, 2]


def test_a_video_of_one_frame_a_second_gives_each_frame_once(tmp_path):
    path = helpers.steady(tmp_path / "a.mp4", 4, 1)

    assert shown_to_a_model(path).times == [0, 1, 2, 3]


def test_a_folder_of_rare_pictures_is_seen_at_every_planned_time(tmp_path, numbers_in):
    for index in range(2):
        Image.fromarray(helpers.numbered(index)).save(tmp_path / f"{index}.png")

    assert numbers_in(shown_to_a_model(tmp_path, frame_rate=0.5)) == [0, 0, 0, 0, 1, 1, 1, 1]


def test_a_long_still_in_a_transport_stream_is_no_join(tmp_path):
    path = helpers.write_clip(tmp_path / "a.ts", [0, 0.1, 30, 30.1], rate=10, options={"g": "1"})

    assert read_video(path).duration == pytest.approx(30.2, abs=0.1)


@pytest.fixture(
    scope="module",
    params=[
        (".ts", {}),
        (".ts", {"output_ts_offset": "500"}),
        (".ts", {"mpegts_start_pid": "300"}),
        (".mkv", {}),
    ],
    ids=["times start over", "times leap", "another stream number", "matroska"],
)
def joined_file(request, tmp_path_factory):
    """Return two files of 6 s in one, whose frames show the numbers 0 to 119."""
    suffix, options = request.param
    folder = tmp_path_factory.mktemp("joined")

    def draw_later(index, size):
        return helpers.numbered(60 + index, size)

    first = helpers.steady(folder / f"first{suffix}", 6, 10, options={"g": "20"})
    second = helpers.steady(
        folder / f"second{suffix}",
        6,
        10,
        draw=draw_later,
        options={"g": "20"},
        container_options=options,
    )
    path = folder / f"joined{suffix}"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    return path


def test_joined_files_are_read_in_a_row(joined_file, numbers_in):
    video = read_video(joined_file, fps=1)

    assert numbers_in(video) == list(range(0, 120, 10))
    assert video.times == list(range(12))
    assert video.duration == 12
    assert not video.unread


@pytest.mark.parametrize("start", [1, 5, 9])
def test_a_clip_of_joined_files_is_from_the_right_part(start, joined_file, numbers_in):
    video = read_video(joined_file, fps=1, clip=(start, start + 2))

    assert numbers_in(video) == [10 * start, 10 * start + 10]


def test_the_clips_of_a_large_stream_share_one_scan(tmp_path, monkeypatch, numbers_in):
    monkeypatch.setattr("video_opd.video.timeline._MIN_BYTES_TO_CACHE", 0)
    path = helpers.steady(tmp_path / "a.ts", 4, 10)
    read_video(path, clip=(0, 1))

    monkeypatch.delattr("video_opd.video.timeline._Scan")

    assert numbers_in(read_video(path, clip=(3, 4))) == [30, 35]


def test_a_raw_stream_is_read_at_its_rows_rate():
    row = {"video": RAW_STREAM.name, "query": "x", "start": 30, "end": 40, "fps": 5}

    assert read_video(RAW_STREAM, frame_rate=5).duration == 40
    assert check([row], FILES)["problems"] == []


def test_a_guessed_rate_is_reported(caplog):
    (remark,) = read_video(RAW_STREAM).remarks
    (problem,) = check([{"video": RAW_STREAM.name, "query": "x"}], FILES)["problems"]

    assert "a guess of 25" in remark
    assert remark in caplog.text
    assert remark in problem["message"]


def test_a_given_rate_does_not_change_a_file_that_has_times(constant_rate_twin):
    assert read_video(constant_rate_twin, frame_rate=5).duration == pytest.approx(10, abs=0.01)


def test_the_default_stream_is_read_and_not_the_larger():
    video = read_video(FILES / "two_cameras.mp4", clip=(0, 1))

    assert video.frames.shape[1:3] == (64, 64)
    assert "2 video streams" in video.remarks[0]


def test_a_dahua_recording_is_read():
    video = read_video(FILES / "camera.dav")

    assert video.duration == 40
    assert video.times == [index / 2 for index in range(80)]
    assert not video.unread


def test_a_longer_sound_track_does_not_make_a_video_cut_off(tmp_path):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 5 * 44100), np.float32), "fltp", "mono")
    silence.sample_rate = 44100
    silence.pts = 0

    def add_sound(stream):
        sound = stream.container.add_stream("aac", 44100, layout="mono")
        stream.container.mux(sound.encode(silence) + sound.encode())

    path = helpers.steady(tmp_path / "a.flv", 2, 10, prepare=add_sound)

    assert not read_video(path).unread
