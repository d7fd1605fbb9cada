"""Frames and their true times, from real files."""

import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd import load_samples, read_video
from video_opd.data.failures import FailureTracker
from video_opd.data.loading import load_ahead
from video_opd.data.samples import group_by_video
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.container import Container
from video_opd.video.decoding import FramePlan, decode


def numbers(video):
    return [helpers.number_of(frame) for frame in video.frames]


@pytest.mark.parametrize("rate", [6, 24, 30])
def test_frames_at_a_rate(rate, tmp_path):
    video = read_video(helpers.steady(tmp_path / "a.mp4", 3, rate, size=(96, 64)))
    assert (video.frames.shape, video.frames.dtype) == ((6, 64, 96, 3), np.uint8)
    assert video.times == [0, 0.5, 1, 1.5, 2, 2.5]
    assert numbers(video) == [index * rate // 2 for index in range(6)]
    assert video.duration == pytest.approx(3, abs=0.002)


def test_times_are_the_frames_own_and_none_comes_twice(tmp_path):
    video = read_video(helpers.write_clip(tmp_path / "a.mp4", [0, 0.7, 0.9, 3.2, 3.51]), fps=2)
    assert (numbers(video), video.times) == ([0, 2, 4], [0, 0.9, 3.51])


def test_one_decode_serves_different_plans(tmp_path):
    plans = [FramePlan((0, 1, 2), (48, 16)), FramePlan((0.5, 1), (96, 96))]
    small, large = decode(
        ClipRef(helpers.steady(tmp_path / "a.mp4", 3, 10)), [lambda *_, p=p: p for p in plans]
    )
    assert (numbers(small), small.frames.shape) == ([0, 10, 20], (3, 16, 48, 3))
    assert (numbers(large), large.frames.shape) == ([5, 10], (2, 96, 96, 3))


def test_videos_load_ahead_but_only_a_few(demo):
    groups, asked, third_loaded = group_by_video(load_samples(demo.train)), [], threading.Event()

    def load(group):
        footage = group[0].clip_ref
        if group == groups[2]:
            third_loaded.set()
        return footage

    videos = load_ahead(
        (asked.append(group) or group for group in groups), load, 2, FailureTracker(groups)
    )
    assert next(videos) == (groups[0], groups[0][0].clip_ref)
    assert third_loaded.wait(30)
    assert len(asked) == 3
    assert [group for group, _ in videos] == groups[1:]


def test_a_rate_that_changes(tmp_path):
    times = [index / 30 for index in range(60)] + [2 + index / 2 for index in range(16)]
    video = read_video(helpers.write_clip(tmp_path / "a.mp4", times))
    assert video.times == [index / 2 for index in range(20)]
    assert numbers(video) == [0, 15, 30, 45, *range(60, 76)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_start_above_zero(name, tmp_path):
    video = read_video(helpers.write_clip(tmp_path / name, 7 + np.arange(30) / 10, rate=10))
    assert (numbers(video), video.times) == ([0, 5, 10, 15, 20, 25], [0, 0.5, 1, 1.5, 2, 2.5])
    assert video.duration == pytest.approx(3)


def test_an_edit_list_hides_the_first_second(tmp_path):
    video = read_video(helpers.write_clip(tmp_path / "a.mp4", np.arange(30) / 10 - 1, rate=10))
    assert b"elst" in (tmp_path / "a.mp4").read_bytes()
    assert (numbers(video), video.times, video.duration) == ([10, 15, 20, 25], [0, 0.5, 1, 1.5], 2)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_footage_has_the_colours_of_plain_footage(transfer, tmp_path, cli, monkeypatch):
    """The signal is made by BT.2100's formulas, with white at 203 nits."""
    to_bt2020 = np.array(
        [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    )
    nits = 203 * to_bt2020 @ (np.array([200, 40, 40]) / 255) ** 2.4
    pq, scene = (
        (nits / 1e4) ** 0.1593,
        nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000) ** (-1 / 6),
    )
    hlg = np.where(
        scene <= 1 / 12, (3 * scene) ** 0.5, 0.17883 * np.log(abs(12 * scene - 0.28467)) + 0.55991
    )
    signal = (
        hlg if transfer == 18 else ((0.8359375 + 18.8515625 * pq) / (1 + 18.6875 * pq)) ** 78.84375
    )
    picture = av.VideoFrame.from_ndarray(
        np.full((64, 64, 3), 65535 * signal).astype(np.uint16), "rgb48le"
    )
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", 2, width=64, height=64, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, 9, 9
        file.mux(
            [
                *stream.encode(picture.reformat(format="yuv420p10le", dst_colorspace=9)),
                *stream.encode(),
            ]
        )
    assert read_video(tmp_path / "a.mp4").frames[0, 32, 32].tolist() == pytest.approx(
        [200, 40, 40], abs=15
    )
    data = helpers.write_rows(tmp_path / "a.jsonl", [{"video": "a.mp4", "query": "x"}])
    assert "HDR" not in cli("check", data, "--videos", tmp_path).out
    monkeypatch.setattr("video_opd.video.container.MAPS_TONES", False)
    assert "is HDR" in cli("check", data, "--videos", tmp_path).out


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_orientations_come_upright(degrees, mirrored, tmp_path):
    def stored(
        index, _
    ):  # the tag says how far to turn it anticlockwise, and whether to mirror it then
        return np.ascontiguousarray(
            np.rot90(helpers.numbered(index, (96, 48))[:, :: -1 if mirrored else 1], -degrees // 90)
        )

    size = stored(0, None).shape[1::-1]
    path = helpers.steady(
        tmp_path / "a.mp4",
        2,
        4,
        size=size,
        draw=stored,
        prepare=lambda s: s.set_display_rotation(degrees, mirrored),
    )
    video = read_video(path)
    assert (video.frames.shape[1:3], numbers(video)) == ((48, 96), [0, 2, 4, 6])
    assert video.frames[0, -5, 5, 0] > 150  # red below


def test_pixels_that_are_not_square(tmp_path):
    wide = helpers.steady(
        tmp_path / "a.mp4",
        1,
        4,
        prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)),
    )
    assert read_video(wide).frames.shape[1:3] == (64, 128)


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "more"),
    [
        ("a.mp4", "libx265", "yuv420p10le", {"options": {"x265-params": "log-level=0"}}),
        ("a.mkv", "libsvtav1", "yuv420p", {}),
        (
            "a.webm",
            "libvpx-vp9",
            "yuv420p",
            {"container_options": {"live": "1"}},
        ),  # no duration, no index
        (
            "a.mp4",
            "libx264",
            "yuvj420p",
            {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
        ),
        ("a.avi", "libx264", "yuv420p", {}),
        ("a.avi", "mpeg4", "yuv420p", {}),
        ("a.ts", "libx264", "yuv420p", {}),
        ("a.flv", "libx264", "yuv420p", {}),
        ("a.mpg", "mpeg2video", "yuv420p", {}),
        ("a.wmv", "wmv2", "yuv420p", {}),
        ("a.h264", "libx264", "yuv420p", {}),
    ],
    ids=str,
)
def test_codecs_and_containers(name, codec, pixels, more, tmp_path):
    def prepare(stream):
        stream.codec_context.pix_fmt, stream.codec_context.gop_size = pixels, 25

    with ThreadPoolExecutor(
        1
    ) as apart:  # as root, AV1's encoder gives its thread real-time priority for good
        writing = apart.submit(
            helpers.steady,
            tmp_path / name,
            12,
            25,
            size=(96, 64),
            codec=codec,
            prepare=prepare,
            **more,
        )
    path = writing.result()
    video = read_video(path, fps=0.2)
    assert (numbers(video), video.times) == ([0, 125, 250], pytest.approx([0, 5, 10]))
    assert video.duration == pytest.approx(12, abs=0.1)
    assert video.frames[1, 56, 48].tolist() == pytest.approx([200, 40, 40], abs=8)
    assert numbers(read_video(path, fps=1, clip=(7.4, 9))) == [185, 210]


def test_high_definition_colours(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", 5, width=64, height=64)
        stream.codec_context.colorspace = (
            1  # BT.709; read as BT.601, this green comes out 30 too bright
        )
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), (20, 200, 30), np.uint8), "rgb24")
        file.mux(
            [
                *stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")),
                *stream.encode(),
            ]
        )
    assert read_video(tmp_path / "a.mp4").frames[0, 9, 9].tolist() == pytest.approx(
        [20, 200, 30], abs=4
    )


@pytest.mark.parametrize(
    ("name", "layout"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_cut_off_file_whose_header_says_more(name, layout, tmp_path, caplog):
    path = helpers.steady(tmp_path / name, 40, 10, container_options=layout, options={"g": "10"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    video = read_video(path, fps=1)
    assert 10 < video.duration < 35
    assert numbers(video)[:-1] == [round(10 * time) for time in video.times[:-1]]
    assert "cut off" in caplog.text


def test_joined_streams_whose_times_start_over(tmp_path, caplog):
    part = helpers.steady(tmp_path / "a.ts", 6, 10).read_bytes()
    other = helpers.steady(
        tmp_path / "b.ts", 6, 10, draw=lambda index, size: helpers.numbered(999, size)
    ).read_bytes()
    (tmp_path / "a.ts").write_bytes(part + other)
    assert numbers(read_video(tmp_path / "a.ts", fps=1)) == [0, 10, 20, 30, 40, 50]
    assert "start over after 6.0 s" in caplog.text


def test_files_without_video(tmp_path):
    whole = helpers.steady(tmp_path / "whole.mp4", 2, 10).read_bytes()
    for name, content in {
        "empty.mp4": b"",
        "text.mp4": b"Not found" * 99,
        "no-index.mp4": whole[:900],
    }.items():
        (tmp_path / name).write_bytes(content)
    with av.open(str(tmp_path / "sound.mp4"), "w") as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        file.mux([*stream.encode(silence), *stream.encode()])
    for name in ("empty.mp4", "text.mp4", "no-index.mp4", "sound.mp4", "absent.mp4"):
        with pytest.raises(VideoError, match=name):
            read_video(tmp_path / name)


def test_damage_anywhere_gives_frames_or_a_message(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for name in ("a.mp4", "a.mkv", "a.ts"):
        whole = np.frombuffer(helpers.steady(tmp_path / name, 3, 10).read_bytes(), np.uint8)
        for _ in range(40):
            damaged = whole.copy()
            damaged[rng.integers(len(whole), size=12)] = rng.integers(256, size=12)
            (tmp_path / name).write_bytes(damaged.tobytes())
            try:
                video = read_video(tmp_path / name)
                assert len(video.frames) == len(video.times) > 0 and video.times == sorted(
                    set(video.times)
                )
                outcomes.add("frames")
            except VideoError:
                outcomes.add("message")
    assert outcomes == {"frames", "message"}


def test_two_hours_cost_the_frames_kept(tmp_path, monkeypatch):
    path = helpers.write_clip(
        tmp_path / "a.mp4", range(0, 7200, 2), rate=1, options={"g": "10", "preset": "ultrafast"}
    )
    decoded, frames = [], Container._decode
    monkeypatch.setattr(
        Container, "_decode", lambda self: (decoded.append(1) or frame for frame in frames(self))
    )
    clip = read_video(path, fps=0.5, clip=(7001, 7006))
    assert (numbers(clip), clip.times, clip.duration) == ([3500, 3501, 3502], [0, 1, 3], 5)
    tracemalloc.start()
    whole = read_video(path, fps=1 / 600)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers(whole) == list(range(0, 3600, 300))
    assert len(decoded) < 100
    assert peak < 3 * whole.frames.nbytes
    with pytest.raises(VideoError, match="ends before its clip starts"):
        read_video(path, clip=(8000, 8005))


def test_a_folder_of_frames(tmp_path):
    for index in range(12):
        Image.fromarray(helpers.numbered(index)).save(tmp_path / f"{index + 1}.jpg")
    video = read_video(tmp_path, fps=1, frame_rate=3)
    assert (numbers(video), video.times, video.duration) == ([0, 3, 6, 9], [0, 1, 2, 3], 4)
    assert numbers(read_video(tmp_path, fps=3, frame_rate=3, clip=(3, 9))) == [9, 10, 11]
    with pytest.raises(VideoError, match="need an fps"):
        read_video(tmp_path)


def test_nothing_is_fetched(tmp_path):
    helpers.steady(tmp_path / "real.ts", 1, 10)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        (tmp_path / "remote.m3u8").write_text(playlist.format(url))
        (tmp_path / "local.m3u8").write_text(playlist.format("real.ts"))
        (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.ts\n")
        for path in (url, *(tmp_path / name for name in ("remote.m3u8", "local.m3u8", "list.mp4"))):
            with pytest.raises(VideoError):
                read_video(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_name_that_looks_like_a_protocol(tmp_path, monkeypatch):
    helpers.steady(tmp_path / "data:00:39%d.mp4", 1, 10)
    monkeypatch.chdir(tmp_path)
    assert numbers(read_video("data:00:39%d.mp4")) == [0, 5]


def test_frames_over_the_size_limit_are_refused_unread(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F1:1 C420\nFRAME\n")
    with pytest.raises(VideoError, match="the limit is 8192"):
        read_video(tmp_path / "a.y4m")


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("side", [64, 192])  # the larger is decoded by several threads
def test_frames_that_are_not_decoded_change_nothing(suffix, side, tmp_path, monkeypatch):
    times = np.cumsum(
        np.random.default_rng(0).choice([0.01, 0.033, 0.2], 200, p=[0.2, 0.7, 0.1])
    ).round(3)
    options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=60"}
    path = helpers.write_clip(tmp_path / f"a.{suffix}", times, (side, side), options=options)
    decode, decoded = Container._decode, []
    monkeypatch.setattr(
        Container, "_decode", lambda self: (decoded.append(1) or frame for frame in decode(self))
    )

    def read(can_skip, **settings):
        decoded.clear()
        monkeypatch.setattr(
            Container, "_can_skip", property(lambda _: can_skip, lambda *_: None), raising=False
        )
        return read_video(path, **settings), len(decoded)

    for settings in ({"fps": 0.7}, {"fps": 2}, {"fps": 3, "clip": (2.51, 7.03)}):
        (quick, fewer), (whole, all_of_them) = read(True, **settings), read(False, **settings)
        assert quick.times == whole.times and np.array_equal(quick.frames, whole.frames)
        assert fewer < 0.8 * all_of_them
