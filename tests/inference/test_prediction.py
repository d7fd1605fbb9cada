"""A `Prediction` reads an answer, survives being stored, and drops its unsure spans."""

import json
from dataclasses import replace

import pytest

from video_opd.data.samples import Choice, Sample
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.prediction import Prediction, Status, with_confidences

SAMPLE = Sample("a.mp4", "a dog", (Span(0, 4),))
QUESTION = Sample("a.mp4", "Which way?", choice=Choice(("left", "right"), 1, {}))


def searched(*confidences):
    """Return a search's prediction with spans at 0-1 s, 2-3 s and so on."""
    detections = []
    for index, confidence in enumerate(confidences):
        detections.append(ScoredSpan(Span(2 * index, 2 * index + 1), confidence))
    return Prediction.from_search(SAMPLE, detections, 60)


def stored_and_read(prediction):
    stored = json.loads(json.dumps(prediction.to_json()))
    return Prediction.from_json(prediction.sample, stored)


@pytest.mark.parametrize(
    ("text", "status", "answer_spans"),
    [
        ("0-2", Status.OK, (Span(0, 2),)),
        ("none", Status.ABSENT, ()),
        ("what?", Status.UNPARSED, None),
        ("5-2", Status.REVERSED, None),
    ],
)
def test_a_text_gives_spans_an_absence_or_no_answer(text, status, answer_spans):
    prediction = Prediction.from_text(SAMPLE, text)

    assert prediction.status == status
    assert prediction.answer_spans == answer_spans


@pytest.mark.parametrize(
    "prediction",
    [
        Prediction.from_text(SAMPLE, "0-2", 8),
        Prediction(
            SAMPLE, Status.OK, "0-2", with_confidences([Span(0, 2)], [0.75]), 0.75, duration=8
        ),
        searched(0.9, 0.6),
        searched(),
        Prediction.from_search(SAMPLE, None, 60),
    ],
    ids=["unchecked", "checked", "searched", "absent", "unreadable"],
)
def test_a_stored_prediction_is_read_back_the_same(prediction):
    assert stored_and_read(prediction).to_json() == prediction.to_json()


def test_a_stored_answer_to_a_question_keeps_its_option_beside_a_confidence():
    prediction = replace(Prediction.from_text(QUESTION, "B", 8), confidence=0.0)

    assert stored_and_read(prediction).score == 1


def test_with_no_threshold_only_a_search_drops_unsure_spans():
    search = searched(0.9, 0.2)
    single_pass = replace(search, searched=False)

    assert search.above_threshold(None).spans == [Span(0, 1)]
    assert single_pass.above_threshold(None).spans == [Span(0, 1), Span(2, 3)]


def test_the_surest_dropped_span_is_remembered():
    assert searched(0.9, 0.2, 0.3).above_threshold(0.5).best_dropped == 0.3


@pytest.mark.parametrize(("span_confidence", "confidence"), [(0.48, 0.04), (0.1, 0.8)])
def test_none_is_in_doubt_when_a_span_only_just_fell_short(span_confidence, confidence):
    prediction = searched(span_confidence).above_threshold(None)

    assert prediction.status == Status.ABSENT
    assert prediction.confidence == confidence


def test_a_search_is_ranked_by_confidence_and_a_single_pass_keeps_its_order():
    search = searched(0.6, 0.9)

    assert search.ranked().confidences == [0.9, 0.6]
    assert replace(search, searched=False).ranked().confidences == [0.6, 0.9]
