"""The consistency checks: agreement among sampled answers, and following a shift in time."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from scripted import (
    ScriptedModel,
    as_text,
    in_turn,
    model_set,
    sample_of,
    spans_of_colour,
    write_video,
)

from video_opd import load_samples
from video_opd.backends.local import LocalBackend
from video_opd.engine.session import Completion
from video_opd.inference.consistency import answer_with_confidence
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of
from video_opd.models.tuning import make_trainable
from video_opd.processing.time_shift import TimeShift

BOTH = ["agreement", "shift"]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Return a function that has a model answer queries on a video, with some checks."""
    folder = tmp_path_factory.mktemp("videos")

    def check(model, checks, queries=("red",), seconds="rr...b.."):
        path = folder / f"{seconds}.mp4"
        if not path.exists():
            write_video(path, seconds)
        samples = [sample_of(path, query) for query in queries]
        return answer_with_confidence(load_video(model_set(model), samples), samples, checks)

    return check


def always(text):
    return ScriptedModel(lambda question: text)


def test_with_no_check_there_is_one_answer_and_no_confidence(check):
    model = ScriptedModel()

    (prediction,) = check(model, [])

    assert len(model.questions) == 1
    assert prediction.confidence is None
    assert prediction.confidences == []


def test_right_answers_and_a_right_none_pass_both_checks_on_one_shifted_video(check):
    model = ScriptedModel()

    predictions = check(model, BOTH, ["red", "blue", "green"])

    assert [prediction.text for prediction in predictions] == ["0-2", "5-6", "none"]
    assert [prediction.confidence for prediction in predictions] == [1, 1, 1]
    assert len(model.videos_read) == 2


def test_agreement_takes_eight_sampled_answers_and_no_further_pass(check):
    model = ScriptedModel()

    check(model, ["agreement"])

    sampled_seeds = [f"red again {draw}" for draw in range(1, 9)]
    assert [question.seed for question in model.questions] == [None, *sampled_seeds]
    assert len(model.videos_read) == 1


def test_agreement_is_the_sampled_answers_mean_iou_with_the_greedy_one(check):
    # The sampled answers mostly agree with each other, which does not count.
    sampled = ["0-4", "0-2", "0-2", "6-8", "6-8", "6-8", "6-8", "what?"]

    (prediction,) = check(ScriptedModel(in_turn("0-4", *sampled)), ["agreement"])

    assert prediction.checks.agreement == (1 + 0.5 + 0.5) / 8


def test_nothing_agrees_with_an_unreadable_greedy_answer(check):
    (prediction,) = check(ScriptedModel(in_turn("what?", *["none"] * 8)), ["agreement"])

    assert prediction.checks.agreement == 0
    assert prediction.confidence == 0


def test_each_span_is_as_sure_as_the_sampled_answers_are_of_it(check):
    sampled = ["0-2, 4-6"] * 4 + ["0-2, 4-5"] * 2 + ["none", "what?"]

    (prediction,) = check(ScriptedModel(in_turn("0-2, 4-6", *sampled)), ["agreement"])

    assert prediction.confidences == [0.75, 0.625]


@pytest.mark.parametrize("checks", [["agreement"], ["shift"]])
def test_a_span_beyond_the_video_discredits_the_whole_answer(checks, check):
    (prediction,) = check(always("0-2, 9-10"), checks)

    assert prediction.confidences[1] == 0
    assert prediction.confidence == 0


def test_a_fixed_answer_agrees_with_itself_and_gets_the_lower_score_of_the_shift(check):
    (prediction,) = check(always("0-3"), BOTH)

    assert prediction.checks.agreement == 1
    assert prediction.checks.shift < 0.5
    assert prediction.confidence == round(prediction.checks.shift, 3)


@pytest.mark.parametrize("text", ["0-8", "1-7", "0-6", "2-8", "0-100", "0-3, 3-8", "0-8, 9-10"])
def test_a_fixed_long_answer_has_no_confidence(text, check):
    (prediction,) = check(always(text), BOTH)

    assert set(prediction.confidences) == {0}


def test_an_unreadable_answer_fails_the_shift_check_and_costs_no_pass(check):
    model = always("what?")

    (prediction,) = check(model, ["shift"])

    assert prediction.confidence == 0
    assert len(model.videos_read) == 1


@pytest.mark.parametrize(
    "seconds", ["rrrrrrrr", ".rrrrrr.", "rrrrrrr", "r.rr.r.r", "rr....rr", "rr", "r"]
)
def test_a_right_answer_passes_however_much_of_the_video_it_covers(seconds, check):
    (prediction,) = check(ScriptedModel(), BOTH, seconds=seconds)

    assert set(prediction.confidences) == {1}


@pytest.mark.parametrize(("model", "confidence"), [(ScriptedModel(fps=1), 1), (always("0-1"), 0)])
def test_even_a_video_of_one_second_is_checked(model, confidence, check):
    (prediction,) = check(model, BOTH, seconds="r")

    assert prediction.confidence == confidence


def test_a_long_event_passes_although_the_model_ends_each_span_early(check):
    def end_early(question):
        return as_text([(start, end - 0.5) for start, end in spans_of_colour(question)])

    (prediction,) = check(ScriptedModel(end_early), BOTH, seconds="rrrrrrrr")

    assert prediction.confidence > 0.9


def test_a_model_that_names_only_the_first_of_two_occurrences_passes(check):
    model = ScriptedModel(lambda question: as_text(spans_of_colour(question)[:1]))

    (prediction,) = check(model, BOTH, seconds="rr..r...")

    assert prediction.confidence == 1


@pytest.mark.parametrize(("ordinal", "span"), [("first", (0, 1)), ("third", (5, 6))])
def test_a_right_answer_about_order_passes(ordinal, span, check):
    def count_occurrences(question):
        spans = spans_of_colour(replace(question, query="red"))
        if question.query == "red":
            return as_text(spans)
        return as_text(spans[2:3] if "third" in question.query else spans[:1])

    queries = [f"the {ordinal} time red"]
    (prediction,) = check(ScriptedModel(count_occurrences), BOTH, queries, seconds="r.r..r.r")

    assert prediction.scored_spans == [(span, 1)]


def test_any_number_of_answers_costs_four_further_passes_at_most(check):
    model = ScriptedModel(lambda question: question.query)
    queries = [f"{start}-{end}" for start, end in combinations(range(9), 2)]

    predictions = check(model, ["shift"], queries)

    assert max(prediction.confidence for prediction in predictions) < 0.5
    assert len(model.videos_read) == 1 + 4


@pytest.mark.parametrize(("text", "passes"), [("0-3", 1), ("0-8", 3)])
def test_the_check_for_long_answers_leaves_short_ones_alone(text, passes, check):
    model = always(text)

    check(model, ["agreement", "shift if long"])

    assert len(model.videos_read) == passes


def test_the_demo_teachers_right_answers_pass_both_checks_on_the_cyclic_shifts(demo, load):
    (model,) = load(demo.teacher)
    samples = load_samples(demo.one)
    video = load_video(ModelSet(LocalBackend(model)), samples, keep_features=True)

    predictions = answer_with_confidence(video, samples, BOTH, sets=False)

    for prediction in predictions:
        assert prediction.answer_spans == prediction.sample.spans
        assert prediction.checks.shift == 1
        assert prediction.checks.agreement > 0.8
    assert video.close().student <= 3


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "smolvlm"])
def test_a_shifted_video_reuses_the_vision_features_and_equals_the_plain_path(
    family, random_model, demo, load, monkeypatch
):
    sample = replace(load_samples(demo.one)[0], spans=())
    completions = [Completion("x", (5, 6))]

    results = {}
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine)
        make_trainable(model, 0, 0, checkpointing=False)
        video = load_video(ModelSet(LocalBackend(model)), [sample], train=True, keep_features=True)
        unshifted_log_probs = video.student_session().log_probs(completions)

        model_family = family_of(model.files.config)
        monkeypatch.setattr(model_family, "encode", lambda *_: pytest.fail("encoded again"))
        session = video.shifted(TimeShift(5, 6, 8)).student_session()
        session.backward(lambda _, log_probs: log_probs[:, 5].sum(), completions)

        gradients = [weight.grad.to_dense() for weight in model.trainable]
        results[engine] = [session.log_probs(completions), *gradients]

    # The shift must matter to the model, or the comparison would prove nothing.
    assert (unshifted_log_probs - results["plain"][0]).abs().max() > 1e-3
    torch.testing.assert_close(results["auto"], results["plain"], atol=1e-4, rtol=1e-4)
