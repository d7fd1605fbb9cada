"""The overlap of spans, and the score of a prediction against several labels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.spans import Span, best_match, iou

# These include empty and reversed spans.
SPANS = st.builds(Span, st.integers(0, 300), st.integers(0, 300))


@given(SPANS, SPANS)
def test_iou_is_the_share_of_seconds_that_both_spans_cover(first, second):
    first_seconds = set(range(first.start, first.end))
    second_seconds = set(range(second.start, second.end))

    shared_count = len(first_seconds & second_seconds)
    union_count = len(first_seconds | second_seconds)
    assert iou(first, second) == shared_count / max(1, union_count)


@pytest.mark.parametrize(("end", "score"), [(22, 0.2), (23, 0.3), (25, 0.5), (27, 0.7)])
def test_only_the_first_prediction_counts_against_its_best_label(end, score):
    labels = [Span(0, 10), Span(20, 30)]

    assert best_match([Span(20, end), Span(0, 10)], labels) == score


def test_didemo_takes_the_mean_of_the_best_three_labels():
    labels = [Span(0, 5), Span(20, 25), Span(0, 10), Span(5, 10)]

    assert best_match([Span(0, 5)], labels, best_of=3) == 0.5


def test_no_prediction_scores_zero():
    assert best_match([], [Span(0, 5)]) == 0
