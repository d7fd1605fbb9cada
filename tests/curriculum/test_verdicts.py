"""From checked answers to where the teacher passes, and the summary of that."""

import pytest

from video_opd.curriculum.verdicts import CheckConfig, CheckedAnswer, judge, summarize
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span

ANSWER = (Span(2, 6),)


def checked(label=None, agreement=1.0, shift=1.0, spans=ANSWER, query="x", **sample_fields):
    """Return a checked answer, by default a consistent one of 2 to 6 s to an unlabelled sample."""
    sample = Sample("a", query, (Span(*label),) if label else (), **sample_fields)
    return CheckedAnswer(sample, spans, {"agreement": agreement, "shift": shift})


def failures(answers, kind="both", **config_fields):
    config = CheckConfig(kind, threshold=0.6, label_threshold=0.5, **config_fields)
    return [judgement.failure for judgement in judge(answers, config)]


RIGHT = checked(label=(2, 6))
WRONG = checked(label=(7, 8))
WRONG_AND_INCONSISTENT = checked(label=(7, 8), shift=0)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("both", [None, "agreement", "shift", "no span", None, "label"]),
        ("agreement", [None, "agreement", None, "no span", None, "label"]),
        ("shift", [None, None, "shift", "no span", None, "label"]),
        ("label", ["no label", "no label", "no label", "no span", None, "label"]),
        ("none", [None] * 6),
    ],
)
def test_a_label_decides_and_without_one_consistency_does(kind, expected):
    answers = [
        checked(agreement=0.6, shift=0.6),
        checked(agreement=0.5),
        checked(shift=0.5),
        checked(spans=None, agreement=0, shift=0),
        checked(label=(2, 4), agreement=0, shift=0),
        checked(label=(0, 3), query="y"),
    ]

    assert failures(answers, kind) == expected


def test_none_is_an_answer_that_is_compared_with_the_label():
    answers = [checked(spans=(), absent=True), checked(absent=True), checked((2, 6), spans=())]

    assert failures(answers, "label", sets=True) == [None, "label", "label"]


@pytest.mark.parametrize(("sets", "failure"), [(True, "label"), (False, None)])
def test_only_a_set_is_compared_with_all_of_its_label(sets, failure):
    answer = CheckedAnswer(Sample("a", "x", (Span(2, 6), Span(10, 20))), ANSWER)

    assert failures([answer], "label", sets=sets) == [failure]


def test_mostly_wrong_labelled_answers_fail_the_same_querys_unlabelled_ones():
    unlabelled = [checked(query="X."), checked(query="y"), checked(route="b")]

    assert failures([*unlabelled, WRONG, WRONG, RIGHT])[:3] == ["same query", None, "same query"]


def test_one_teachers_mistakes_say_nothing_of_an_expert():
    assert failures([checked(route="b"), WRONG, WRONG, RIGHT], experts=["b"])[0] is None


@pytest.mark.parametrize(
    "labelled", [[WRONG, WRONG, WRONG_AND_INCONSISTENT], [WRONG, WRONG, RIGHT, RIGHT]]
)
def test_a_query_is_mistaken_only_by_a_majority_of_three_or_more_consistent_answers(labelled):
    assert failures([checked(), *labelled])[0] is None


@pytest.fixture
def report():
    """Return the summary of three right answers from one source, and two wrong from another."""
    answers = []
    for shift in (0.9, 0.8, 0.4):
        answers.append(checked(label=(2, 6), shift=shift, source="s"))
    for shift in (0.7, 0.1):
        answers.append(checked(label=(7, 8), shift=shift, source="t", query="y"))

    config = CheckConfig("both", threshold=0.6, label_threshold=0.5)
    judgements = judge(answers, config)
    return summarize(judgements, judgements, config)


def test_the_summary_tells_how_well_consistency_detects_errors(report):
    assert report["on_labels"] == {
        "samples": 5,
        "wrong": 2,
        "caught": 1,
        "lost": 1,
        "auc": pytest.approx(5 / 6),
    }


def test_the_summary_has_the_pass_rate_in_all_and_by_source(report):
    assert report["share"] == 0.6
    assert {name: rate["share"] for name, rate in report["by_source"].items()} == {"s": 1, "t": 0}


def test_the_summary_counts_and_shows_the_failures(report):
    assert report["failed"] == {"label": 2}
    assert len(report["examples"]) == 2
