"""Means and intervals over seeds, and tables as text. No model runs."""

import pytest

from video_opd.comparison.records import RunOutcome
from video_opd.comparison.summary import estimate, summarize, with_margin
from video_opd.utils.text_tables import markdown_table, plain_table


def test_a_margin_over_few_seeds_follows_students_t():
    # t is 4.303 for two degrees of freedom, and the standard deviation is 1.
    assert estimate([1, 2, 3])["margin"] == pytest.approx(2.484, abs=1e-3)


def test_a_margin_over_many_seeds_follows_students_t():
    standard_deviation = (20 / 19) ** 0.5
    expected = 2.093 * standard_deviation / 20**0.5

    assert estimate([0, 2] * 10)["margin"] == pytest.approx(expected, rel=1e-4)


def test_one_seed_gives_no_margin():
    assert estimate([5])["margin"] is None


@pytest.mark.parametrize(("values", "text"), [([5], "5.0"), ([1, 2, 3], "2.0 ± 2.5")])
def test_an_estimate_is_shown_with_its_margin_if_it_has_one(values, text):
    assert with_margin(estimate(values)) == text


def test_curves_of_different_lengths_are_matched_at_their_last_points():
    short = RunOutcome([{"steps": 0}, {"steps": 1}, {"steps": 2}])
    long = RunOutcome([{"steps": 0}, {"steps": 1}, {"steps": 2}, {"steps": 3}])

    curve = summarize([short, long])["curve"]

    assert [point["steps"]["values"] for point in curve] == [[0, 0], [1, 1], [2, 3]]


def test_a_markdown_table_is_padded():
    table = markdown_table([{"": "a", "mIoU": "61.25"}])

    assert table.splitlines() == ["|     | mIoU  |", "| --- | ----- |", "| a   | 61.25 |"]


def test_a_plain_table_aligns_labels_left_and_numbers_right():
    table = plain_table([("", "mIoU"), ("teacher", 100.0), ("start", 7)])

    assert table.splitlines() == ["           mIoU", "teacher  100.00", "start         7"]
