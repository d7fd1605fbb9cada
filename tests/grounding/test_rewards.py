"""GRPO's rewards, checked against their definitions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.rewards import aligned_iou, wasserstein
from video_opd.grounding.spans import Span


@st.composite
def spans(draw):
    start = draw(st.integers(0, 50))
    length = draw(st.integers(1, 50))
    return Span(start, start + length)


def test_aligned_iou_falls_with_the_distance_of_each_end():
    # The IoU is 2/8. The start is off by a tenth of the video, and the end by a fifth.
    assert aligned_iou(Span(2, 6), Span(4, 10), 20) == pytest.approx(2 / 8 * 0.9 * 0.8)


def test_aligned_iou_is_never_negative():
    assert aligned_iou(Span(0, 99), Span(4, 10), 20) == 0


@given(spans(), spans())
def test_the_wasserstein_distance_is_the_area_between_the_two_distributions(span, label):
    times, step = np.linspace(0, 100, 100_001, retstep=True)
    span_cdf = np.interp(times, span, [0, 1])
    label_cdf = np.interp(times, label, [0, 1])
    area = np.abs(span_cdf - label_cdf).sum() * step

    reward = wasserstein(span, label, 100)

    assert -math.log(reward) == pytest.approx(area / label.length, abs=1e-3)
