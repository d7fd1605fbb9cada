"""Scores for labels and answers that are sets of spans."""

import json

import helpers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.sets import average_precision, set_iou, set_scores, vue_tr
from video_opd.grounding.spans import Span

# These include empty, reversed and overlapping spans.
SETS = st.lists(st.builds(Span, st.integers(0, 20), st.integers(0, 20)), max_size=5)

LABELS = [Span(0, 10), Span(20, 30)]
MISS = Span(40, 50)


def seconds_in(spans):
    seconds = set()
    for span in spans:
        seconds.update(range(span.start, span.end))
    return seconds


@given(SETS.filter(bool), SETS)
def test_the_iou_of_sets_is_that_of_the_seconds_that_they_cover(first, second):
    shared_count = len(seconds_in(first) & seconds_in(second))
    union_count = len(seconds_in(first) | seconds_in(second))

    expected = pytest.approx(shared_count / max(1, union_count))
    assert set_iou(first, second) == expected
    assert set_iou(second, first) == expected


def test_two_empty_sets_agree():
    assert set_iou([], []) == 1


def test_a_missing_answer_is_not_an_empty_set():
    assert set_iou(None, []) == 0


def test_average_precision_matches_each_label_once():
    assert average_precision([LABELS[0], LABELS[0]], LABELS) == 0.5


def test_average_precision_is_interpolated():
    # The first hit has a precision of 1/2, and takes the 2/3 of the second.
    assert average_precision([MISS, *LABELS], LABELS) == pytest.approx(2 / 3)


def test_average_precision_is_a_mean_over_ten_thresholds():
    # An IoU of 0.7 reaches five of them.
    assert average_precision([Span(0, 7)], [Span(0, 10)]) == 0.5


def test_average_precision_counts_only_the_first_ten_spans():
    assert average_precision([MISS] * 10 + LABELS, LABELS) == 0


def test_vue_tr_widens_predictions_and_leaves_empty_ones_out_of_precision():
    nearly_right = ([Span(0.4, 9.6)], [Span(0, 10)])
    wrongly_empty = ([], [Span(0, 10)])

    areas = vue_tr([nearly_right, wrongly_empty])

    assert areas == pytest.approx({"precision": 100, "recall": 50.25, "iou": 49.75})


def test_absence_is_scored_by_the_answers_that_say_none():
    scores = set_scores([([], []), ([], LABELS), (None, LABELS)])

    assert scores["absent"] == pytest.approx({"precision": 50, "recall": 100, "f1": 200 / 3})


def test_events_are_scored_span_by_span():
    scores = set_scores([([LABELS[0], LABELS[0], MISS, MISS], LABELS)])

    assert scores["events"] == pytest.approx({"precision": 25, "recall": 50, "f1": 100 / 3})


@pytest.fixture
def score(cli, tmp_path):
    """Return a function that runs `score` on the answer 0 - 2 s, against the given label."""

    def score(label, *flags):
        row = {"query_id": 1, "video_id": "a", "query": "x"}
        predictions = helpers.write_rows(tmp_path / "predictions", [row | {"answer": [[0, 2]]}])
        labels = helpers.write_rows(tmp_path / "labels", [row | {"gt": label}])
        return cli("score", predictions, "--data", labels, *flags).out

    return score


def test_a_label_of_several_spans_brings_the_scores_for_sets(score):
    label = [[0, 2], [6, 8]]

    scores = json.loads(score(label, "--json"))

    assert scores["miou"] == 100
    assert scores["set_iou"] == 50
    assert "as sets of spans" in score(label)


def test_a_label_of_one_span_brings_no_scores_for_sets(score):
    label = [[0, 2]]

    scores = json.loads(score(label, "--json"))

    assert scores["miou"] == 100
    assert "set_iou" not in scores
    assert "as sets of spans" not in score(label)
