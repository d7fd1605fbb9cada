import pytest

from video_opd.curriculum.verdicts import Rule, judge, summarize
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span


def found(label=None, agreement=1.0, shift=1.0, span=(2, 6), query="x", **more):
    sample = Sample("a", query, (Span(*label),) if label else (), **more)
    return sample, {"spans": [span] if span else span, "agreement": agreement, "shift": shift}


FINDINGS = [
    found(agreement=0.6, shift=0.6),
    found(agreement=0.5),
    found(shift=0.5),
    found(span=None, agreement=0, shift=0),
    found(label=(2, 4), agreement=0, shift=0),
    found(label=(0, 3), query="y"),
]


@pytest.mark.parametrize(
    ("kind", "reasons"),
    [
        ("both", [None, "agreement", "shift", "no span", None, "label"]),
        ("agreement", [None, "agreement", None, "no span", None, "label"]),
        ("shift", [None, None, "shift", "no span", None, "label"]),
        ("label", ["no label"] * 3 + ["no span", None, "label"]),
        ("none", [None] * 6),
    ],
)
def test_a_label_decides_and_without_one_the_looks_do(kind, reasons):
    assert [verdict.reason for verdict in judge(FINDINGS, Rule(kind, 0.6, 0.5))] == reasons


def test_a_span_that_is_too_long_to_move_does_not_pass():
    assert [
        v.reason
        for kind in ("both", "agreement")
        for v in judge([found(shift=None)], Rule(kind, 0.6, 0.5))
    ] == [
        "too long",
        None,
    ]


def test_none_is_an_answer_and_a_set_is_held_to_all_of_its_label():
    several = Sample("a", "x", (Span(2, 6), Span(10, 20))), found()[1]
    findings = [
        found(span=(), absent=True),
        found(absent=True),
        found(span=(), label=(2, 6)),
        several,
    ]
    reasons = [
        [v.reason for v in judge(findings, Rule("label", 0.6, 0.5, sets=sets))]
        for sets in (True, False)
    ]
    assert reasons[0] == [None, "label", "label", "label"] and reasons[1][3] is None


def test_three_confident_errors_on_a_query_speak_for_its_unlabelled_samples():
    def reasons(*witnesses, experts=()):
        others = [found(query="X."), found(query="y"), found(route="b")]
        return [
            verdict.reason
            for verdict in judge([*others, *witnesses], Rule("both", 0.6, 0.5, experts))
        ][:3]

    wrong, right, unsure = found(label=(7, 8)), found(label=(2, 6)), found(label=(7, 8), shift=0)
    assert reasons(wrong, wrong, right) == ["same query", None, "same query"]
    assert reasons(wrong, wrong, right, experts=["b"]) == ["same query", None, None]
    assert reasons(wrong, wrong, unsure) == reasons(wrong, wrong, right, right) == [None] * 3


def test_the_summary_tells_how_well_the_looks_foretell_errors():
    rights = [found(label=(2, 6), shift=score, source="s") for score in (0.9, 0.8, 0.4)]
    wrongs = [found(label=(7, 8), shift=score, source="t", query="y") for score in (0.7, 0.1)]
    verdicts = judge(rights + wrongs, rule := Rule("both", 0.6, 0.5))
    report = summarize(verdicts, verdicts, rule)
    assert report["on_labels"] == {
        "samples": 5,
        "wrong": 2,
        "caught": 1,
        "lost": 1,
        "auc": pytest.approx(5 / 6),
    }
    assert {name: part["share"] for name, part in report["by_source"].items()} == {"s": 1, "t": 0}
    assert (report["share"], report["failed"], len(report["examples"])) == (0.6, {"label": 2}, 2)
