"""A search answers a query about order by counting occurrences, or else says that it is unsure."""

import pytest
from scripted import ScriptedModel, find_colour, model_set, sample_of, write_video

from video_opd.data.samples import Sample
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.order import Occurrence, named_occurrence, with_order_applied
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.search import search


def searched(query, *confidences, unread=()):
    """Return a query's result, if its search finds spans at 0-1 s, 2-3 s and so on."""
    spans = []
    for index, confidence in enumerate(confidences):
        spans.append(ScoredSpan(Span(2 * index, 2 * index + 1), confidence))

    prediction = Prediction.from_search(Sample("a.mp4", query), spans, 60)
    return with_order_applied(prediction.on_footage(unread, ()))


@pytest.mark.parametrize(
    ("query", "event", "index"),
    [
        ("the first time he jumps", "he jumps", 0),
        ("Last time that a door opens.", "a door opens", -1),
        ("When is the 3rd time he jumps?", "he jumps", 2),
        ("the second-to-last time he jumps", "he jumps", -2),
        ("first appearance of the dog", "the dog", 0),
        ("he jumps for the second time", "he jumps", 1),
        ("he jumps a third time into the pool", "he jumps into the pool", 2),
        ("the red square, the last time", "the red square", -1),
        ("the red square (first time)", "the red square", 0),
        ("the final goal", "the goal", -1),
        ("his second jump", "his jump", 1),
        ("the dog first appears", "the dog appears", 0),
    ],
)
def test_an_ordinal_is_taken_out_of_its_query(query, event, index):
    assert named_occurrence(query) == Occurrence(event, index)


@pytest.mark.parametrize(
    "query",
    [
        "he jumps",
        "the first aid kit is opened",
        "she walks to the second floor",
        "he waits for a second",
        "a first-person view of a bike",
    ],
)
def test_a_query_that_is_not_about_order_keeps_all_its_spans(query):
    assert searched(query, 1, 0.9).confidences == [1, 0.9]


@pytest.mark.parametrize(
    ("query", "spans"),
    [
        ("the first time red", [(1, 3)]),
        ("red for the second time", [(10, 13)]),
        ("the last time red", [(20, 22)]),
        ("the fourth time red", []),
    ],
)
def test_a_search_gives_the_named_occurrence_alone(query, spans, tmp_path):
    video = write_video(tmp_path / "a.mp4", ".rr.......rrr.......rr..")
    model = ScriptedModel(find_colour)

    (prediction,) = search(model_set(model), [sample_of(video, query)], 8, ["agreement"])

    assert prediction.above_threshold(None).spans == spans


def test_an_unsure_span_is_not_counted_and_lowers_the_confidence():
    assert searched("the first time x", 0.3, 0.9, 1).scored_spans == [((2, 3), 0.7)]


def test_a_count_that_needs_an_unsure_span_is_unsure():
    assert searched("the second time x", 0.3, 0.9).scored_spans == [((2, 3), 0.3)]


@pytest.mark.parametrize(
    ("query", "status"), [("the first time x", Status.OK), ("the last time x", Status.INCOMPLETE)]
)
def test_a_count_through_unread_footage_is_no_answer(query, status):
    prediction = searched(query, 1, 1, unread=[Span(60, 60)])

    assert prediction.above_threshold(None).status == status


@pytest.mark.parametrize(
    ("query", "confidences"),
    [
        ("he jumps again", [1, 1]),
        ("he sits down after the door opens", [1, 1]),
        ("he sits down after the door opens", []),
        ("he scores the second goal", [1, 1]),
        ("the first time he jumps after the whistle", [1]),
        ("the first two times he jumps", [1, 1, 1]),
        ("he waves at the end of the video", [1]),
        ("他第一次跳", [1, 1]),
    ],
)
def test_what_windows_cannot_decide_is_not_a_sure_answer(query, confidences):
    prediction = searched(query, *confidences).above_threshold(None)

    assert prediction.spans == []
    assert prediction.confidence < 0.5
    assert "is about order" in prediction.remarks[0]


def test_an_event_that_is_found_once_needs_no_choice():
    assert searched("he sits down after the door opens", 1).confidences == [1]
