"""--frame-size and --min-frame-tokens, and SmolVLM2's times in fractions of a second."""

import helpers
import pytest
import torch

from video_opd import evaluate, train
from video_opd.config.model import ModelOptions
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm"]


def prompt_builder_of(folder, **settings):
    return ModelFiles(str(folder), ModelOptions.from_flat(**settings)).prompt_builder


def planned_frame_tokens(prompt_builder, duration, size):
    return prompt_builder.geometry.frame_tokens(prompt_builder.plan(duration, size))


# --frame-size


@pytest.mark.parametrize("family", FAMILIES)
def test_the_longer_side_is_the_nearest_that_the_model_can_take(family, random_model):
    plan = prompt_builder_of(random_model(family), frame_size=224).plan(4, (640, 360))

    assert max(plan.size) == 224


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_has_a_size_of_its_own(family, random_model, pair):
    folder = random_model(family)
    models = pair(folder, str(folder), frame_size=64, teacher_frame_size=128)

    student_tokens = planned_frame_tokens(models.student.prompt_builder, 4, (256, 256))
    teacher_tokens = planned_frame_tokens(models.teacher.prompt_builder, 4, (256, 256))
    assert teacher_tokens > 3 * student_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_path_equals_the_plain_one_at_a_chosen_size(
    family, random_model, demo, load, watch
):
    settings = {"frame_size": 96, "subsecond_times": True, "max_frames": 4}
    completions = [Completion("the red square", (5, 6, 7))]

    log_probs = {}
    for engine in ("auto", "plain"):
        (model,) = load(random_model(family), engine=engine, **settings)
        log_probs[engine] = watch(model, demo.video).log_probs(completions)

    torch.testing.assert_close(log_probs["auto"], log_probs["plain"], atol=1e-4, rtol=1e-4)


# --subsecond-times


def test_smolvlm_is_told_each_frames_time_in_tenths(random_model, load, prefix, tmp_path):
    (model,) = load(random_model("smolvlm"), fps=5, subsecond_times=True)
    video = helpers.steady(tmp_path / "a.mp4", 1, 10)

    text = model.files.tokenizer.decode(prefix(model, video).inputs["input_ids"][0])

    for time in ("0.0s", "0.2s", "0.4s", "0.6s", "0.8s"):
        assert time in text


# --min-frame-tokens


@pytest.fixture(scope="module")
def trained_on_9_tokens(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    summary = train(
        student=demo.student, method="sft", data=demo.one, steps=1, min_frame_tokens=9, out=out
    )
    return summary["model"]


def test_a_model_keeps_the_minimum_that_it_was_trained_with(trained_on_9_tokens):
    plan = prompt_builder_of(trained_on_9_tokens).plan(8, (64, 64))

    assert plan.size == (96, 96)


def test_a_model_warns_of_frames_below_the_minimum_that_it_was_trained_with(
    trained_on_9_tokens, caplog
):
    prompt_builder_of(trained_on_9_tokens, min_frame_tokens=4).plan(8, (64, 64))

    assert "needs at least 9 tokens" in caplog.text


def test_an_evaluation_is_not_resumed_with_another_minimum(demo, tmp_path):
    settings = {"model": demo.student, "data": demo.one, "out": tmp_path, "confidence": "none"}
    evaluate(**settings)

    with pytest.raises(ValueError, match=r"differs in .*min_frame_tokens"):
        evaluate(**settings, min_frame_tokens=9)
