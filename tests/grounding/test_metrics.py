"""Means over samples, and their bootstrap intervals."""

import numpy as np
import pytest

from video_opd.grounding.metrics import grounding_columns, intervals, means

HALF_RIGHT = np.array([0.0, 1.0] * 200)


def test_an_iou_at_a_threshold_counts_for_its_recall():
    scores = means(grounding_columns([0.3, 0.5, 0.7, 0.2]))

    assert scores == pytest.approx({"miou": 42.5, "r@0.3": 75, "r@0.5": 50, "r@0.7": 25})


def test_the_interval_of_many_videos_is_the_normal_one():
    standard_error = 50 / 400**0.5

    interval = intervals({"x": HALF_RIGHT}, range(400))["x"]

    expected = [50 - 1.96 * standard_error, 50 + 1.96 * standard_error]
    assert interval == pytest.approx(expected, abs=0.6)


def test_more_queries_about_the_same_videos_do_not_narrow_the_interval():
    videos = np.arange(400)

    with_one_query = intervals({"x": HALF_RIGHT}, videos.tolist())
    with_five_queries = intervals({"x": HALF_RIGHT.repeat(5)}, videos.repeat(5).tolist())

    assert with_five_queries["x"] == pytest.approx(with_one_query["x"])


def test_one_video_gives_no_interval():
    assert intervals({"x": HALF_RIGHT}, [0] * 400) == {"x": None}
