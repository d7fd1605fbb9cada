"""The consistency checks: agreement among sampled answers, and following a shift in time."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import ScriptedModel, in_turn, model_set, sample_of, write_video

from video_opd import load_samples
from video_opd.backends.local import LocalBackend
from video_opd.engine.session import Completion
from video_opd.grounding.spans import Span, iou
from video_opd.inference.consistency import answer_with_confidence, choose_shifts
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of
from video_opd.models.tuning import make_trainable
from video_opd.processing.time_shift import TimeShift

BOTH = ["agreement", "shift"]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Return a function that has a model answer queries on a video of 8 s, with some checks."""
    path = write_video(tmp_path_factory.mktemp("video") / "a.mp4", "rr...b..")

    def check(model, checks, queries=("red",)):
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


@pytest.mark.parametrize("text", ["0-8", "1-7", "what?"])
def test_an_answer_that_no_shift_can_test_gets_no_confidence_and_costs_no_pass(text, check):
    model = always(text)

    (prediction,) = check(model, ["shift"])

    assert prediction.checks.shift is None
    assert prediction.confidence == 0
    assert len(model.videos_read) == 1


EDGE_PAIRS = st.sets(st.integers(0, 8), min_size=2, max_size=2).map(sorted)


@given(st.lists(EDGE_PAIRS, min_size=1, max_size=6))
def test_every_span_that_can_move_is_tested_once_in_one_piece(edge_pairs):
    spans = [Span(*edges) for edges in edge_pairs]
    shifts = [TimeShift(start, 8, 8) for start in range(1, 8)]

    chosen = choose_shifts(shifts, {index: (span,) for index, span in enumerate(spans)})

    tested = []
    for shift, indices in chosen.items():
        tested += indices
        for index in indices:
            assert iou(shift.to_local_time(spans[index]), spans[index]) < 0.5

    short_spans = {index for index, span in enumerate(spans) if span.length <= 4}
    assert short_spans <= set(tested)
    assert len(tested) == len(set(tested))


def test_the_demo_teachers_right_answers_pass_both_checks_in_two_passes(demo, load):
    (model,) = load(demo.teacher)
    samples = load_samples(demo.one)
    video = load_video(ModelSet(LocalBackend(model)), samples, keep_features=True)

    predictions = answer_with_confidence(video, samples, BOTH, sets=False)

    for prediction in predictions:
        assert prediction.answer_spans == prediction.sample.spans
        assert prediction.checks.shift == 1
        assert prediction.checks.agreement > 0.8
    assert video.close().student == 2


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
