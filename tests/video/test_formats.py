"""Codecs, containers, colours and orientations all give the same upright RGB frames."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import helpers
import numpy as np
import pytest

from video_opd import read_video

RED = [200, 40, 40]  # the lower half of a numbered frame

# FFmpeg's numbers for colour spaces and transfer functions.
BT709 = 1
BT2020 = 9
PQ = 16
HLG = 18

WITHOUT_DURATION_OR_INDEX = {"container_options": {"live": "1"}}
FRAGMENTED = {"container_options": {"movflags": "frag_keyframe+empty_moov"}}
QUIET_X265 = {"options": {"x265-params": "log-level=0"}}


@pytest.fixture(
    scope="module",
    params=[
        ("a.mp4", "libx265", "yuv420p10le", QUIET_X265),
        ("a.mkv", "libsvtav1", "yuv420p", {}),
        ("a.webm", "libvpx-vp9", "yuv420p", WITHOUT_DURATION_OR_INDEX),
        ("a.mp4", "libx264", "yuvj420p", FRAGMENTED),
        ("a.avi", "libx264", "yuv420p", {}),
        ("a.avi", "mpeg4", "yuv420p", {}),
        ("a.ts", "libx264", "yuv420p", {}),
        ("a.flv", "libx264", "yuv420p", {}),
        ("a.mpg", "mpeg2video", "yuv420p", {}),
        ("a.wmv", "wmv2", "yuv420p", {}),
        ("a.h264", "libx264", "yuv420p", {}),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def file_of_any_format(request, tmp_path_factory):
    """Return a video of 12 s at 25 fps, with a keyframe each second."""
    name, codec, pixel_format, clip_options = request.param
    path = tmp_path_factory.mktemp("format") / name

    def prepare(stream):
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.gop_size = 25

    def write():
        helpers.steady(path, 12, 25, size=(96, 64), codec=codec, prepare=prepare, **clip_options)

    # As root, AV1's encoder gives its thread real-time priority for good, so it gets its own.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()
    return path


def test_every_format_gives_the_same_frames(file_of_any_format, numbers_in):
    video = read_video(file_of_any_format, fps=0.2)

    assert numbers_in(video) == [0, 125, 250]
    assert video.times == pytest.approx([0, 5, 10])
    assert video.duration == pytest.approx(12, abs=0.1)
    assert video.frames[1, 56, 48].tolist() == pytest.approx(RED, abs=8)


def test_every_format_gives_the_same_clip(file_of_any_format, numbers_in):
    video = read_video(file_of_any_format, fps=1, clip=(7.4, 9))

    assert numbers_in(video) == [185, 210]


def test_high_definition_colours_are_not_read_as_standard_definition(tmp_path):
    green = [20, 200, 30]  # read as BT.601, this comes out 30 too bright
    frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), green, np.uint8), "rgb24")
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", 5, width=64, height=64)
        stream.codec_context.colorspace = BT709
        file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        file.mux(stream.encode())

    video = read_video(tmp_path / "a.mp4")

    assert video.frames[0, 9, 9].tolist() == pytest.approx(green, abs=4)


def to_bt2020_nits(colour):
    """Return the light of a plain RGB colour in BT.2020's primaries, with white at 203 nits."""
    from_bt709 = np.array(
        [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    )
    linear_colour = (np.array(colour) / 255) ** 2.4
    return 203 * from_bt709 @ linear_colour


def pq_signal(nits):
    """Return BT.2100's PQ signal, from 0 to 1."""
    power = (nits / 1e4) ** 0.1593
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_signal(nits):
    """Return BT.2100's HLG signal, from 0 to 1, for a display of 1,000 nits."""
    luminance = nits @ [0.2627, 0.678, 0.0593] / 1000
    scene_light = nits / 1000 * luminance ** (-1 / 6)

    dark_signal = (3 * scene_light) ** 0.5
    bright_signal = 0.17883 * np.log(abs(12 * scene_light - 0.28467)) + 0.55991
    return np.where(scene_light <= 1 / 12, dark_signal, bright_signal)


@pytest.fixture(scope="module", params=[(PQ, pq_signal), (HLG, hlg_signal)], ids=["PQ", "HLG"])
def red_hdr_file(request, tmp_path_factory):
    transfer_function, signal_of = request.param
    pixels = np.full((64, 64, 3), 65535 * signal_of(to_bt2020_nits(RED))).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")

    path = tmp_path_factory.mktemp("hdr") / "a.mp4"
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 2, width=64, height=64, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc = transfer_function
        stream.codec_context.color_primaries = BT2020
        stream.codec_context.colorspace = BT2020
        file.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=BT2020)))
        file.mux(stream.encode())
    return path


def test_hdr_video_has_the_colours_of_plain_video(red_hdr_file):
    video = read_video(red_hdr_file)

    assert video.frames[0, 32, 32].tolist() == pytest.approx(RED, abs=15)


def test_check_mentions_hdr_only_if_ffmpeg_cannot_map_it(red_hdr_file, tmp_path, cli, monkeypatch):
    data = helpers.write_rows(tmp_path / "a.jsonl", [{"video": red_hdr_file.name, "query": "x"}])
    command = ["check", data, "--videos", red_hdr_file.parent]
    assert "HDR" not in cli(*command).out

    monkeypatch.setattr("video_opd.video.container.MAPS_TONES", False)
    assert "is HDR" in cli(*command).out


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_orientations_come_out_upright(degrees, mirrored, tmp_path, numbers_in):
    # The tag tells a player to turn a frame anticlockwise and then mirror it. This undoes both.
    def draw_stored(index, _size):
        frame = helpers.numbered(index, (96, 48))
        if mirrored:
            frame = np.fliplr(frame)
        return np.ascontiguousarray(np.rot90(frame, -degrees // 90))

    def add_tag(stream):
        stream.set_display_rotation(degrees, mirrored)

    height, width, _ = draw_stored(0, None).shape
    path = tmp_path / "a.mp4"
    helpers.steady(path, 2, 4, size=(width, height), draw=draw_stored, prepare=add_tag)

    video = read_video(path)

    assert video.frames.shape[1:3] == (48, 96)
    assert numbers_in(video) == [0, 2, 4, 6]
    red_at_the_bottom = video.frames[0, -5, 5, 0]
    assert red_at_the_bottom > 150


def test_wide_pixels_are_made_square(tmp_path):
    def widen_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = helpers.steady(tmp_path / "a.mp4", 1, 4, prepare=widen_pixels)

    assert read_video(path).frames.shape[1:3] == (64, 128)
