"""A frame is embedded when something has happened, and not for noise or a running clock."""

from contextlib import closing

import helpers
import numpy as np
import pytest
from PIL import Image, ImageDraw

from video_opd.retrieval.frames import ChangedFrames
from video_opd.retrieval.manifest import Embedding
from video_opd.video.clip_ref import ClipRef

WIDTH, HEIGHT = 640, 360


def spans_of_frames(folder, draw, seconds=6, rate=1):
    video = helpers.steady(
        folder / "camera.mp4",
        seconds,
        rate,
        size=(WIDTH, HEIGHT),
        draw=lambda index, _: draw(index),
        options={"preset": "ultrafast"},
    )
    frames = ChangedFrames(ClipRef(video), Embedding("", "", 1, skip_unchanged=True), (224, 224))
    with closing(frames.reader):
        list(frames)
    return [stretch.span for stretch in frames.stretches()]


def grey(level=100):
    return np.full((HEIGHT, WIDTH, 3), level, np.uint8)


def test_noise_and_a_clock_are_no_change(tmp_path):
    rng = np.random.default_rng(0)

    def draw(index):
        noise = rng.normal(0, 8, (HEIGHT, WIDTH, 1))
        picture = Image.fromarray((grey() + noise).astype(np.uint8))
        ImageDraw.Draw(picture).text((10, 10), f"2026-01-01 12:00:{7 + index:02}", font_size=16)
        return np.asarray(picture)

    assert spans_of_frames(tmp_path, draw) == [(0, 6)]


@pytest.mark.parametrize("level", [220, 120], ids=["by day", "at night"])
def test_a_small_figure_is_a_change(level, tmp_path):
    def draw(index):
        frame = grey()
        if index == 3:
            frame[200:260, 300:324] = level
        return frame

    assert spans_of_frames(tmp_path, draw) == [(0, 3), (3, 4), (4, 6)]


def test_a_slow_change_adds_up(tmp_path):
    assert spans_of_frames(tmp_path, lambda index: grey(100 + 4 * index)) == [(0, 3), (3, 6)]


def test_the_last_step_ends_with_the_video(tmp_path):
    spans = spans_of_frames(tmp_path, lambda index: grey(200 * (index == 4)), 2.5, rate=2)
    assert spans == [(0, 2), (2, 2.5)]
