import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.prompts import DEFAULT_ANSWER, is_well_formed
from video_opd.grounding.rewards import aligned_iou, wasserstein
from video_opd.grounding.spans import Span

SPANS = st.tuples(st.integers(0, 50), st.integers(1, 50)).map(lambda pair: Span(pair[0], sum(pair)))


def test_aligned_iou_falls_as_the_ends_move():
    assert aligned_iou(Span(2, 6), Span(4, 10), 20) == pytest.approx(2 / 8 * 0.9 * 0.8)
    assert aligned_iou(Span(0, 99), Span(4, 10), 20) == 0


@given(SPANS, SPANS)
def test_wasserstein_against_the_area_between_the_two_distributions(span, label):
    times = np.linspace(0, 100, 100_001)
    distance = np.abs(np.interp(times, span, [0, 1]) - np.interp(times, label, [0, 1])).sum() / 1000
    assert -math.log(wasserstein(span, label, 100)) == pytest.approx(
        distance / (label.end - label.start), abs=1e-3
    )


def test_the_format_reward():
    answer = "The event happens in 1 - 2.5 seconds"
    thought = f"<think>Hm.</think>\n<answer>{answer}.</answer>"
    texts = [answer, f"Well. {answer}", thought, f"<answer>{answer}</answer>"]
    assert [is_well_formed(text, DEFAULT_ANSWER, thinking=False) for text in texts] == [
        True,
        False,
        False,
        False,
    ]
    assert [is_well_formed(text, DEFAULT_ANSWER, thinking=True) for text in texts] == [
        False,
        False,
        True,
        False,
    ]
