"""--frame-size for every family, and SmolVLM2's times in fractions of a second."""

import helpers
import pytest
import torch

from video_opd.config.model import ModelOptions
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "smolvlm"]


def planned_size(folder, **settings):
    return (
        ModelFiles(str(folder), ModelOptions.from_flat(**settings))
        .prompt_builder.plan(4, (640, 360))
        .size
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_longer_side_is_the_nearest_that_the_model_can_take(family, random_model):
    assert max(planned_size(random_model(family), frame_size=224)) == 224


@pytest.mark.parametrize("family", FAMILIES)
def test_the_teacher_has_a_size_of_its_own(family, random_model, pair):
    models = pair(
        random_model(family), str(random_model(family)), frame_size=64, teacher_frame_size=128
    )
    tokens = [
        model.prompt_builder.geometry.frame_tokens(model.prompt_builder.plan(4, (256, 256)))
        for model in (models.student, models.teacher)
    ]
    assert tokens[1] > 3 * tokens[0]


def test_smolvlm_is_told_each_frames_time_in_tenths(random_model, load, prefix, tmp_path):
    (model,) = load(random_model("smolvlm"), fps=5, subsecond_times=True)
    ids = prefix(model, helpers.steady(tmp_path / "a.mp4", 1, 10)).inputs["input_ids"][0]
    text = model.files.tokenizer.decode(ids)
    assert [time for time in ("0.0s", "0.2s", "0.4s", "0.6s", "0.8s") if time not in text] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_path_equals_the_plain_one_at_a_chosen_size(
    family, random_model, demo, load, watch
):
    log_probs = {}
    for engine in ("auto", "plain"):
        (model,) = load(
            random_model(family), engine=engine, frame_size=96, subsecond_times=True, max_frames=4
        )
        log_probs[engine] = watch(model, demo.video).log_probs(
            [Completion("the red square", (5, 6, 7))]
        )
    torch.testing.assert_close(log_probs["auto"], log_probs["plain"], atol=1e-4, rtol=1e-4)
