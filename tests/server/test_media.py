"""Thumbnails and segments show the frames of the true times, whatever the footage."""

import io
import os
from pathlib import Path

import av
import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd.server import media
from video_opd.server.catalog import Catalog

FILES = Path(__file__).parents[1] / "video" / "files"


def footage_of(path, frame_rate=None):
    catalog = Catalog([])
    return catalog.footage(catalog.admit(path, frame_rate))


def frames_of(segment):
    with av.open(io.BytesIO(segment)) as file:
        return list(file.decode(video=0))


def numbers_by_time(segment):
    numbers = {}
    for frame in frames_of(segment):
        numbers[round(frame.time, 3)] = helpers.number_of(frame.to_ndarray(format="rgb24"))
    return numbers


def length_of(segment):
    with av.open(io.BytesIO(segment)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return float(sum(packet.duration * packet.time_base for packet in packets))


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "mpeg2video"), ("a.mkv", "libx264")])
def test_times_count_from_the_first_frame_whatever_the_files_clock(name, codec, tmp_path):
    times = 100 + np.arange(200) / 25
    video = helpers.write_clip(tmp_path / name, times, codec=codec, rate=25)

    expected = {round(index / 25, 3): 75 + index for index in range(75)}
    assert numbers_by_time(media.segment(footage_of(video), 1)) == expected


def test_at_a_variable_rate_each_frame_appears_at_its_own_time(tmp_path):
    video = helpers.write_clip(tmp_path / "a.mp4", [0, 1, 2.5, 3.4, 3.5, 5.2, 7, 8])

    first_times = {}
    for time, number in numbers_by_time(media.segment(footage_of(video), 1)).items():
        first_times.setdefault(number, time)
    assert first_times == {2: 0, 3: 0.4, 4: 0.5, 5: 2.2}


def test_a_folder_of_frames_plays_at_its_rate(tmp_path):
    for index in range(12):
        Image.fromarray(helpers.numbered(index)).save(tmp_path / f"{index}.png")

    expected = {index / 2: 6 + index for index in range(6)}
    assert numbers_by_time(media.segment(footage_of(tmp_path, 2), 1)) == expected


@pytest.mark.parametrize("name", ["camera.dav", "still_screen.mp4"])
def test_segments_leave_no_gap_and_end_with_the_video(name):
    footage = footage_of(FILES / name)
    assert [length_of(media.segment(footage, number)) for number in (12, 13)] == [3, 1]


def test_a_segment_is_whole_though_no_frame_begins_with_it(tmp_path):
    video = helpers.write_clip(tmp_path / "a.mp4", np.arange(200) * 1.001 / 30)
    assert length_of(media.segment(footage_of(video), 1)) == 3


def test_large_and_fast_footage_is_scaled_down_and_thinned(tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", seconds=0.2, rate=60, size=(1920, 100))
    frames = frames_of(media.segment(footage_of(video), 0))

    assert (frames[0].width, frames[0].height) == (960, 50)
    assert len(frames) == 6


def test_a_thumbnail_is_the_frame_of_its_time(tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", seconds=8, rate=10)
    picture = Image.open(io.BytesIO(media.thumbnail(footage_of(video), 6.5)))
    assert helpers.number_of(np.asarray(picture)) == 65


def test_a_changed_file_is_not_served_from_the_cache(tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", seconds=1, rate=10)
    assert media.duration(footage_of(video)) == 1

    helpers.steady(video, seconds=2, rate=10)
    os.utime(video, (1, 1))
    assert media.duration(footage_of(video)) == 2
