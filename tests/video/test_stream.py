"""A long video is decoded once, and its windows are cut from the frames that are held."""

import numpy as np
import pytest

from video_opd import read_video
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, open_clip
from video_opd.video.stream import FrameGrid, WindowStream


def two_frames_a_second(length, size):
    return FramePlan(tuple(np.arange(0, length, 0.5)), size)


@pytest.mark.parametrize("since", [0, 13])
def test_a_streams_windows_are_the_clips_that_they_stand_for(since, footage):
    source = open_clip(ClipRef(footage.a))
    grid = FrameGrid.for_video(source, 8, two_frames_a_second)
    stream = WindowStream(source, [grid], since, held_seconds=16)

    for first_frame in (30, 38, 33, grid.last_start):
        window = stream.window(grid, first_frame)
        clip = read_video(footage.a, clip=grid.span(first_frame))

        assert window.times == clip.times
        assert window.duration == 8
        assert np.array_equal(window.frames, clip.frames)

        # Of the video's 80 frames, it holds about the 16 seconds that it was told to.
        assert len(stream._frames[grid]) <= 34
