from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from video_opd import load_samples
from video_opd.engine.session import Completion
from video_opd.grounding.spans import Span, iou
from video_opd.inference import consistency
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of
from video_opd.models.tuning import make_trainable
from video_opd.processing.time_shift import TimeShift

WINDOWS = [TimeShift(start, 8, 8) for start in range(1, 8)]


@pytest.fixture
def video(demo, load):
    return ModelSet(*load(demo.teacher)).load(load_samples(demo.one), windows=True)


def test_right_answers_survive_both_looks_on_one_moved_window(video):
    spans = consistency.greedy(video, video.samples, "student", False)
    assert spans == [sample.spans for sample in video.samples]
    assert consistency.shift(video, video.samples, spans, "student", False) == [1] * 4
    assert min(consistency.agreement(video, video.samples, "student", False)) > 0.8
    assert video.close()["student_passes"] == 2


def test_one_fixed_answer_agrees_with_itself_and_does_not_move(video, monkeypatch):
    monkeypatch.setattr("video_opd.processing.prompt_builder.PromptBuilder.text", lambda *_: "0-3")
    assert consistency.agreement(video, video.samples[:1], "student", False) == [1]
    spans = [(Span(0, 3),), None, (Span(9, 10),), (Span(0, 8),), (Span(1, 7),)]
    scores = consistency.shift(video, video.samples * 2, spans, "student", False)
    assert scores[0] < 0.5 and scores[1:] == [0, 0, None, None]


def test_agreement_is_the_best_answers_mean_iou_with_the_rest(video, monkeypatch):
    texts = iter(["0-4"] * 4 + ["0-2", "0-2", "6-8", "never"])
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text", lambda *_: next(texts)
    )
    assert consistency.agreement(video, video.samples[:1], "student", False) == [
        pytest.approx((3 + 2 * 0.5) / 7)
    ]


def test_each_span_is_as_sure_as_the_further_answers_are_of_it(video, monkeypatch):
    texts = iter(["0-2, 4-6, 9-10"] + ["0-2, 4-6, 9-10"] * 4 + ["0-2, 4-5"] * 2 + ["none", "what?"])
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text", lambda *_: next(texts)
    )
    (sure,) = consistency.with_confidence(video, video.samples[:1], ["agreement"])
    assert (sure.confidences, sure.confidence) == ([0.75, 0.625, 0], 0)


@pytest.mark.parametrize(
    ("looks", "passes"), [([], 1), (["agreement"], 1), (["agreement", "shift"], 2)]
)
def test_a_confidence_leaves_the_answer_as_it_is_and_agreement_reads_no_video(looks, passes, video):
    sure = consistency.with_confidence(video, video.samples, looks)
    assert [each.text for each in sure] == [
        "{:g}-{:g}".format(*sample.spans[0]) for sample in video.samples
    ]
    assert all(each.confidence > 0.7 if looks else each.confidence is None for each in sure)
    assert video.close()["student_passes"] == passes


@given(
    st.lists(st.sets(st.integers(0, 8), min_size=2, max_size=2).map(sorted), min_size=1, max_size=6)
)
def test_every_span_that_can_move_is_tested_once_in_one_piece(ends):
    spans = {place: Span(*each) for place, each in enumerate(ends)}
    chosen = consistency.cover(WINDOWS, {place: (span,) for place, span in spans.items()})
    tested = [place for _, places in chosen for place in places]
    assert len(set(tested)) == len(tested) and all(
        p in tested for p, s in spans.items() if s.end - s.start <= 4
    )
    assert all(
        iou(window.to_local_time(spans[p]), spans[p]) < 0.5
        for window, places in chosen
        for p in places
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "smolvlm"])
def test_a_window_reuses_the_vision_features_and_equals_the_plain_path(
    family, random_model, demo, load, monkeypatch
):
    sample, branches, seen = (
        replace(load_samples(demo.one)[0], spans=()),
        [Completion("x", (5, 6))],
        [],
    )
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine)
        make_trainable(model, 0, 0, checkpointing=False)
        video = ModelSet(model).load([sample], train=True, windows=True)
        whole = video.student.log_probs(branches)
        monkeypatch.setattr(
            family_of(model.files.config), "encode", lambda *_: pytest.fail("encoded again")
        )
        session = video.window(TimeShift(5, 6, 8)).student
        session.backward(lambda _, log_probs: log_probs[:, 5].sum(), branches)
        seen.append(
            [session.log_probs(branches), *(weight.grad.to_dense() for weight in model.trainable)]
        )
    assert (whole - seen[1][0]).abs().max() > 1e-3
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)
