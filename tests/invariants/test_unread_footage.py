"""Footage that was not read is never reported as empty.

So each moment of a damaged video is either truly shown or marked as unread, or the file is refused.
"""

from contextlib import closing, suppress
from random import Random

import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd import check, read_video
from video_opd.grounding.spans import Span
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, decode, frame_count, open_clip
from video_opd.video.stream import FrameGrid, WindowStream

SECONDS = 12
RATE = 10
DAMAGED_COPIES = 5  # of each container, for each kind of damage

# Each container's codec and options.
CONTAINERS = {
    "indexed.mp4": ("libx264", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mkv": ("libx264", {}),
    "live.mkv": ("libx264", {"live": "1"}),
    "a.ts": ("libx264", {}),
    "a.flv": ("libx264", {}),
    "a.avi": ("mpeg4", {}),
}


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    """Return a video in each container, by its name, with a keyframe every two seconds."""
    folder = tmp_path_factory.mktemp("whole")
    files = {}
    for name, (codec, options) in CONTAINERS.items():
        files[name] = helpers.steady(
            folder / name,
            SECONDS,
            RATE,
            codec=codec,
            options={"g": "20"},
            container_options=options,
        )
    return files


def cut_off(content, start, length, rng):
    return content[:start]


def end_in_zeros(content, start, length, rng):
    return content[:start].ljust(len(content), b"\0")


def leave_a_hole(content, start, length, rng):
    return content[:start] + bytes(length) + content[start + length :]


def overwrite(content, start, length, rng):
    return content[:start] + rng.randbytes(length) + content[start + length :]


def two_frames_a_second(duration, size):
    return FramePlan(tuple(np.arange(frame_count(duration, 2)) / 2), size, even=True)


def is_unread(time, video):
    # An empty span at the end stands for all that should have followed.
    for span in video.unread:
        is_open_ended = span.start == span.end and span.end >= video.duration - 0.01
        if span.start <= time and (time < span.end or is_open_ended):
            return True
    return False


def wrong_times(video, part):
    """Return the times of a part of the video that are neither shown truly nor marked as unread."""
    times = []
    for index, time in enumerate(np.arange(0, part.length, 0.5).tolist()):
        true_number = round((part.start + time) * RATE)
        is_shown = index < len(video.frames)
        is_true = is_shown and helpers.number_of(video.frames[index]) == true_number
        if not is_true and not is_unread(time, video):
            times.append(part.start + time)
    return times


def wrong_times_of_whole(path, rng):
    (video,) = decode(ClipRef(path), [two_frames_a_second])
    return wrong_times(video, Span(0, SECONDS))


def wrong_times_of_clip(path, rng):
    start = rng.randrange(SECONDS - 3)
    clip = Span(start, start + 3)
    (video,) = decode(ClipRef(path, clip), [two_frames_a_second])
    return wrong_times(video, clip)


def wrong_times_of_windows(path, rng):
    times = []
    with closing(open_clip(ClipRef(path))) as source:
        grid = FrameGrid.for_video(source, 4, two_frames_a_second)
        stream = WindowStream(source, [grid], since=0, held_seconds=8)
        for first in range(0, grid.last_start, 4):
            times += wrong_times(stream.window(grid, first), grid.span(first))

        # The last window answers for everything up to the true end.
        rest = Span(grid.span(grid.last_start).start, SECONDS)
        return times + wrong_times(stream.window(grid, grid.last_start), rest)


@pytest.mark.parametrize("damage", [cut_off, end_in_zeros, leave_a_hole, overwrite])
@pytest.mark.parametrize("name", CONTAINERS)
def test_each_time_of_a_damaged_file_is_truly_shown_or_unread(name, damage, whole_files, tmp_path):
    rng = Random(f"{name} {damage.__name__}")
    content = whole_files[name].read_bytes()
    path = tmp_path / name

    for _ in range(DAMAGED_COPIES):
        # The first third holds the headers. A stream that is cut between packets is whole.
        start = rng.randrange(len(content) // 3, len(content)) | 1
        length = min(rng.randint(len(content) // 30, len(content) // 5), len(content) - start)
        path.write_bytes(damage(content, start, length, rng))

        for find_wrong_times in (wrong_times_of_whole, wrong_times_of_clip, wrong_times_of_windows):
            with suppress(VideoError):
                assert find_wrong_times(path, rng) == [], (start, length)


@pytest.mark.parametrize("name", CONTAINERS)
def test_nothing_of_a_whole_file_is_unread(name, whole_files):
    assert read_video(whole_files[name]).unread == ()
    assert read_video(whole_files[name], clip=(5, 20)).unread == ()


@pytest.fixture
def half_copied(whole_files, tmp_path):
    content = whole_files["a.mkv"].read_bytes()
    path = tmp_path / "a.mkv"
    path.write_bytes(content[: len(content) // 2])
    return path


def test_a_half_copied_file_is_unread_up_to_its_stated_length(half_copied):
    video = read_video(half_copied)

    assert video.unread[0].start == pytest.approx(video.duration, abs=1)
    assert video.unread[-1].end == SECONDS


def test_a_clip_before_the_damage_is_whole(half_copied):
    assert read_video(half_copied, clip=(0, 2)).unread == ()


def test_check_tells_what_is_unread(half_copied):
    (problem,) = check([{"video": "a.mkv", "query": "x"}], half_copied.parent)["problems"]

    assert "to 12.0 s" in problem["message"]


@pytest.mark.parametrize("name", ["indexed.mp4", "a.mkv", "a.flv"])
def test_a_damaged_start_does_not_move_the_later_times(name, whole_files, tmp_path):
    # The encoder's note of its settings comes just before the first picture.
    content = whole_files[name].read_bytes()
    path = tmp_path / name
    path.write_bytes(leave_a_hole(content, content.index(b"x264 - core"), 900, None))

    (video,) = decode(ClipRef(path), [two_frames_a_second])

    assert video.unread[0].start == 0
    assert wrong_times(video, Span(0, SECONDS)) == []


def test_a_raw_stream_is_unread_from_a_hole_on(tmp_path):
    path = helpers.steady(tmp_path / "a.h264", SECONDS, RATE, options={"g": "20"})
    content = path.read_bytes()
    path.write_bytes(leave_a_hole(content, len(content) // 2, 512, None))

    assert wrong_times_of_whole(path, None) == []


def save_pictures(folder, names):
    for index, name in enumerate(names):
        Image.fromarray(helpers.numbered(index)).save(folder / f"{name}.png")


def test_the_missing_and_the_damaged_pictures_of_a_folder_are_unread(tmp_path):
    save_pictures(tmp_path, [f"frame_{number}" for number in range(1, 13)])
    (tmp_path / "frame_1.png").write_bytes(b"")
    (tmp_path / "frame_5.png").unlink()
    (tmp_path / "frame_6.png").unlink()

    video = read_video(tmp_path, frame_rate=2)

    assert video.unread == (Span(0, 0.5), Span(2, 3))
    assert helpers.number_of(video.frames[video.times.index(5)]) == 10


@pytest.mark.parametrize(
    "names", [[0, 33, 67, 100], [10, 20, 30, 40], [120057, 120058, 120059, 120100, 120101]]
)
def test_numbers_that_leap_by_design_leave_nothing_unread(names, tmp_path):
    save_pictures(tmp_path, names)

    video = read_video(tmp_path, frame_rate=1)

    assert video.unread == ()
    assert video.duration == len(names)
