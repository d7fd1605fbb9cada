"""An answer that reaches the length limit is never read as a time that it had yet to finish."""

import pytest
from scripted import ScriptedModel, model_set, sample_of, write_video

from video_opd import Grounder, parse_spans
from video_opd.curriculum.teacher_check import checked_answers
from video_opd.curriculum.verdicts import CheckConfig
from video_opd.grounding.answers import without_unfinished_time
from video_opd.inference.prediction import Status
from video_opd.inference.predictor import Predictor


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    """Return a sample whose whole answer is "1-3, 10-12"."""
    video = write_video(tmp_path_factory.mktemp("video") / "a.mp4", ".rr.......rr....")
    return sample_of(video, "red")


@pytest.mark.parametrize(
    "answer",
    [
        "The event happens in 1 - 18.25 seconds.",
        "2.5 - 14 and 15 - 180 seconds",
        "From 0:01 to 1:05.5, or 2:00 - 2:30",
        "50 s - 1 min 20 s",
        '[{"start": 1, "end": 25}, {"start": 30, "end": 305}]',
        "[[1, 25], [30, 305]]",
        "It starts at 3 s and lasts 15 s.",
        "从3秒到1分20秒",
    ],
)
def test_wherever_an_answer_is_cut_it_gives_only_its_own_spans(answer):
    assert parse_spans(answer)

    for length in range(len(answer)):
        spans = parse_spans(without_unfinished_time(answer[:length]))
        assert set(spans) <= set(parse_spans(answer)), answer[:length]


def test_a_cut_in_the_words_after_a_span_loses_nothing():
    assert parse_spans(without_unfinished_time("From 3 to 8 seconds, a man wal")) == [(3, 8)]


def test_a_span_that_is_cut_is_no_answer(red):
    model = ScriptedModel(lambda question: "1-12", max_new_tokens=3, sets=False)

    (prediction,) = Predictor(model_set(model)).predict([red])

    assert prediction.status == Status.UNPARSED
    assert prediction.text == "1-…"


def test_a_set_that_is_cut_keeps_its_whole_spans_and_says_so(red):
    model = ScriptedModel(max_new_tokens=9)

    (prediction,) = Predictor(model_set(model), ["agreement"]).predict([red])

    assert prediction.scored_spans == [((1, 3), 1)]
    assert prediction.confidence == 0
    assert "--max-new-tokens" in prediction.remarks[0]


def test_a_set_that_is_cut_fails_the_teacher_check(red):
    models = model_set(teacher=ScriptedModel(max_new_tokens=9))

    (answer,) = checked_answers(models, [red], CheckConfig("agreement", 0.6, 0.5), "teacher")

    assert answer.scores == {"agreement": 0}


def test_a_local_models_answer_is_cut_too(demo):
    model = Grounder(demo.teacher, max_new_tokens=3, confidence="none")

    (grounding,) = model.ground(demo.video, "the red square")

    assert grounding.answer.endswith("-…")
