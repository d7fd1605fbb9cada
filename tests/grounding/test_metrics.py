import numpy as np
import pytest

from video_opd.grounding.metrics import grounding_columns, intervals, means
from video_opd.grounding.spans import Span, best_match


def test_a_threshold_counts_and_the_best_window_does():
    windows = [Span(0, 10), Span(20, 30)]
    ious = [best_match([Span(20, 20 + length), Span(0, 10)], windows) for length in (3, 5, 7, 2)]
    assert means(grounding_columns(ious)) == pytest.approx(
        {"miou": 42.5, "r@0.3": 75, "r@0.5": 50, "r@0.7": 25}
    )


def test_didemo_takes_the_mean_of_the_best_three():
    assert (
        best_match([Span(0, 5)], [Span(0, 5), Span(20, 25), Span(0, 10), Span(5, 10)], best_of=3)
        == 0.5
    )


def test_the_interval_is_the_normal_one_and_counts_videos_not_queries():
    values = np.array([0.0, 1.0] * 200)
    alone = intervals({"x": values}, range(400))["x"]
    assert alone == pytest.approx([50 - 1.96 * 2.5, 50 + 1.96 * 2.5], abs=0.6)
    assert intervals({"x": values.repeat(5)}, np.arange(400).repeat(5).tolist())[
        "x"
    ] == pytest.approx(alone)
    assert intervals({"x": values}, [0] * 400) == {"x": None}
