"""Files that are damaged, are no videos, or point elsewhere give frames or a clear error."""

import socket

import av
import helpers
import numpy as np
import pytest

from video_opd import read_video
from video_opd.utils.errors import VideoError

PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize(
    ("name", "container_options"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})],
)
def test_a_cut_off_file_is_read_as_far_as_it_goes(
    name, container_options, tmp_path, caplog, numbers_in
):
    path = tmp_path / name
    helpers.steady(path, 40, 10, container_options=container_options, options={"g": "10"})
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])

    video = read_video(path, fps=1)

    assert 10 < video.duration < 35
    assert "cut off" in caplog.text

    # Only the last frame may be damaged.
    expected_numbers = [round(10 * time) for time in video.times]
    assert numbers_in(video)[:-1] == expected_numbers[:-1]


def test_damage_anywhere_gives_frames_or_a_message(tmp_path):
    rng = np.random.default_rng(0)
    videos = []
    errors = []

    for name in ("a.mp4", "a.mkv", "a.ts"):
        path = helpers.steady(tmp_path / name, 3, 10)
        content = np.frombuffer(path.read_bytes(), np.uint8)
        for _ in range(40):
            damaged = content.copy()
            damaged[rng.integers(len(content), size=12)] = rng.integers(256, size=12)
            path.write_bytes(damaged.tobytes())
            try:
                videos.append(read_video(path))
            except VideoError as error:
                errors.append(error)

    assert errors
    assert videos
    for video in videos:
        assert video.times
        assert len(video.frames) == len(video.times)
        assert video.times == sorted(set(video.times))


def write_nothing(path):
    """Leave the file missing."""


def write_empty_file(path):
    path.write_bytes(b"")


def write_text(path):
    path.write_bytes(b"Not found" * 99)


def write_video_without_its_index(path):
    helpers.steady(path, 2, 10)
    path.write_bytes(path.read_bytes()[:900])


def write_only_sound(path):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
    silence.sample_rate = 8000
    with av.open(str(path), "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        file.mux(stream.encode(silence))
        file.mux(stream.encode())


@pytest.mark.parametrize(
    "write",
    [write_nothing, write_empty_file, write_text, write_video_without_its_index, write_only_sound],
)
def test_a_file_without_video_is_named_in_the_error(write, tmp_path):
    write(tmp_path / "holiday.mp4")

    with pytest.raises(VideoError, match=r"holiday\.mp4"):
        read_video(tmp_path / "holiday.mp4")


def test_frames_over_the_size_limit_are_refused_unread(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F1:1 C420\nFRAME\n")

    with pytest.raises(VideoError, match="the limit is 8192"):
        read_video(tmp_path / "a.y4m")


def test_a_url_is_not_fetched_even_from_a_playlist(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = tmp_path / "remote.m3u8"
        playlist.write_text(PLAYLIST.format(url))

        with pytest.raises(VideoError):
            read_video(url)
        with pytest.raises(VideoError):
            read_video(playlist)

        # No connection is waiting.
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("local.m3u8", PLAYLIST.format("real.ts")),
        ("list.mp4", "ffconcat version 1.0\nfile real.ts\n"),
    ],
    ids=["hls", "concat"],
)
def test_a_playlist_does_not_open_another_file(name, text, tmp_path):
    helpers.steady(tmp_path / "real.ts", 1, 10)
    (tmp_path / name).write_text(text)

    with pytest.raises(VideoError):
        read_video(tmp_path / name)


def test_a_name_that_looks_like_a_url_is_read_as_a_file(tmp_path, monkeypatch, numbers_in):
    helpers.steady(tmp_path / "data:00:39%d.mp4", 1, 10)
    monkeypatch.chdir(tmp_path)

    assert numbers_in(read_video("data:00:39%d.mp4")) == [0, 5]
