import json

import helpers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.grounding.sets import average_precision, set_iou, vue_tr
from video_opd.grounding.spans import Span

SETS = st.lists(st.builds(Span, st.integers(0, 20), st.integers(0, 20)), max_size=5)


@given(SETS, SETS)
def test_the_iou_of_sets_is_that_of_the_seconds_that_they_cover(one, other):
    first, second = ({time for span in spans for time in range(*span)} for spans in (one, other))
    assert set_iou(one, other) == pytest.approx(
        len(first & second) / max(1, len(first | second)) if one or other else 1
    )


def test_a_label_is_found_once_and_precision_is_interpolated():
    labels, miss = [Span(0, 10), Span(20, 30)], Span(40, 50)
    assert average_precision([labels[0], labels[0]], labels) == 0.5
    assert average_precision([miss, *labels], labels) == pytest.approx(2 / 3)
    assert average_precision([Span(0, 7)], labels[:1]) == 0.5
    assert average_precision([miss] * 10 + labels, labels) == 0


def test_vue_tr_widens_predictions_and_leaves_empty_ones_out_of_precision():
    areas = vue_tr([([Span(0.4, 9.6)], [Span(0, 10)]), ([], [Span(0, 10)])])
    assert areas == pytest.approx({"precision": 100, "recall": 50.25, "iou": 49.75})


@pytest.mark.parametrize(("label", "scored"), [([[0, 2], [6, 8]], True), ([[0, 2]], False)])
def test_set_scores_come_where_there_are_sets(label, scored, cli, tmp_path):
    row = {"query_id": 1, "video_id": "a", "query": "x"}
    job = [
        helpers.write_rows(tmp_path / name, [row | more])
        for name, more in {"p": {"answer": [[0, 2]]}, "l": {"gt": label}}.items()
    ]
    result = json.loads(cli("score", job[0], "--data", job[1], "--json").out)
    assert (result["miou"], result.get("set_iou")) == (100, 50 if scored else None)
    assert ("as sets of spans" in cli("score", job[0], "--data", job[1]).out) == scored
