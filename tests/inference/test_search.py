"""Searching long videos with the demo's real models, through `Grounder` and `eval`."""

import json

import helpers
import pytest

from video_opd import Grounder, evaluate
from video_opd.demo.videos import make_footage
from video_opd.grounding.spans import Span, iou

COLOURS = ["red", "blue", "white"]
QUERIES = [f"the {colour} square" for colour in COLOURS]


def is_right(spans, true_spans):
    if len(spans) != len(true_spans):
        return False
    pairs = zip(spans, true_spans, strict=True)
    return all(iou(span, Span(*true_span)) >= 0.5 for span, true_span in pairs)


def span_count(groundings):
    return sum(len(grounding.spans) for grounding in groundings)


@pytest.fixture(scope="module")
def searcher(footage):
    return Grounder(footage.model)


@pytest.fixture(scope="module")
def groundings(searcher, footage):
    """Return what the searcher finds of red, blue and white in the first video."""
    return searcher.ground(footage.a, QUERIES)


@pytest.fixture(scope="module")
def labels(footage, tmp_path_factory):
    """Return a file with the first video's labels for the same three queries."""
    rows = []
    for colour, query in zip(COLOURS, QUERIES, strict=True):
        rows.append({"video": str(footage.a), "query": query, "spans": footage.truth["a", colour]})
    return helpers.write_rows(tmp_path_factory.mktemp("labels") / "a.jsonl", rows)


@pytest.fixture(scope="module")
def evaluation(footage, labels):
    """Return the searcher's scores on the labels. Its files are in eval/ beside those."""
    return evaluate(footage.model, labels, out=labels.parent / "eval", window=8)


def test_a_search_finds_every_occurrence_or_none(groundings, footage):
    assert [grounding.status for grounding in groundings] == ["ok", "ok", "absent"]
    for grounding, colour in zip(groundings, COLOURS, strict=True):
        assert is_right(grounding.spans, footage.truth["a", colour])


def test_each_occurrence_has_a_confidence_above_the_threshold(groundings):
    confidences = groundings[0].confidences

    assert len(confidences) == 3
    assert all(0.5 <= confidence <= 1 for confidence in confidences)


def test_an_event_longer_than_two_windows_comes_out_whole(searcher, tmp_path):
    for seed in range(50):
        rows = make_footage(tmp_path, "a.mp4", 30, {"red": 1}, seed, longest=25)
        event = Span(*rows[0]["spans"][0])
        if event.length > 17:
            break
    assert event.length > 17

    (grounding,) = searcher.ground(tmp_path / "a.mp4", "the red square")

    assert len(grounding.spans) == 1
    assert iou(grounding.spans[0], event) > 0.9


def test_a_single_pass_over_a_long_video_misses_what_the_search_finds(footage):
    (grounding,) = Grounder(footage.model, window=0).ground(footage.a, "the red square")

    assert not is_right(grounding.spans, footage.truth["a", "red"])


def test_the_threshold_drops_the_guesses_of_a_model_that_cannot_say_none(demo, footage):
    unfiltered = Grounder(demo.teacher, window=8, min_confidence=0).ground(footage.a, QUERIES)
    filtered = Grounder(demo.teacher, window=8).ground(footage.a, QUERIES)

    assert span_count(filtered) < span_count(unfiltered)
    for event in footage.truth["a", "red"]:
        assert any(iou(span, Span(*event)) >= 0.5 for span in filtered[0].spans)


def test_eval_scores_the_search(evaluation):
    assert evaluation["absent"] == {"precision": 100, "recall": 100, "f1": 100}
    assert evaluation["events"]["f1"] == 100
    assert evaluation["set_iou"] > 80


def test_eval_stores_the_spans_that_a_grounder_finds(evaluation, labels, groundings):
    rows = helpers.read_rows(labels.parent / "eval" / "predictions.jsonl")

    for row, grounding in zip(rows, groundings, strict=True):
        assert sorted(Span(*span) for span in row["spans"]) == grounding.spans


def test_score_gives_the_same_from_the_evaluations_folder(evaluation, labels, cli):
    scores = json.loads(cli("score", labels.parent / "eval", "--json").out)

    assert scores["set_iou"] == evaluation["set_iou"]


def test_eval_searches_by_the_models_own_window_unless_it_is_0(evaluation, footage, labels):
    assert evaluate(footage.model, labels)["set_iou"] == evaluation["set_iou"]
    assert evaluate(footage.model, labels, window=0)["set_iou"] < 50


def test_confidence_ranks_right_answers_first_and_the_report_draws_it(demo, cli, tmp_path):
    rows = []
    for row in helpers.read_rows(demo.test):
        rows.append(row | {"video": str(demo.folder / row["video"])})

    # Each video is also asked for the colours that it lacks, and the teacher must name a span.
    labelled = {(row["video"], row["query"]) for row in rows}
    queries = sorted({query for _, query in labelled})
    for video in sorted({video for video, _ in labelled}):
        for query in queries:
            if (video, query) not in labelled:
                rows.append({"video": video, "query": query, "spans": []})
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)

    arguments = helpers.flags(model=demo.teacher, data=data, out=tmp_path / "out", json=True)
    ranking = json.loads(cli("eval", *arguments, report=True).out)["confidence"]

    assert ranking["auc"] > 0.8
    assert ranking["curve"][0]["kept"] == 100
    assert ranking["curve"][-1]["kept"] < 100
    assert "share of spans kept" in (tmp_path / "out" / "report.html").read_text().lower()
