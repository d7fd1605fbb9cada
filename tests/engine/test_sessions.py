"""What sessions share and keep apart, and which path a model takes."""

import helpers
import pytest
import torch
import transformers

from video_opd.backends.local import LocalBackend
from video_opd.data.samples import Sample
from video_opd.engine.session import Completion
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of

QUERIES = ["the red square", "a much longer query about what the blue square does next", "x"]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_earlier_videos_leave_no_state(engine, random_model, demo, load, watch, tmp_path):
    (used_model,) = load(random_model("qwen3_vl"), engine=engine)
    (fresh_model,) = load(random_model("qwen3_vl"), engine=engine)

    wide_video = helpers.steady(tmp_path / "wide.mp4", 2, 10, size=(160, 96))
    earlier = watch(used_model, wide_video)
    earlier_answers = earlier.answer(["x"] * 8, 1.0, list("abcdefgh"))
    earlier.log_probs(earlier_answers[:1])

    used = watch(used_model, demo.video)
    fresh = watch(fresh_model, demo.video)
    completions = [Completion("x", (5, 6, 7))]

    assert torch.equal(used.log_probs(completions), fresh.log_probs(completions))
    assert used.answer(QUERIES) == fresh.answer(QUERIES)


def test_long_answers_are_scored_fewer_at_a_time(demo, load, watch, monkeypatch):
    (model,) = load(demo.student)
    room_for_six_tokens = {"cpu": 6 * model.vocabulary.size}
    monkeypatch.setattr("video_opd.engine.session.MAX_LOGITS", room_for_six_tokens)
    session = watch(model, demo.video)

    lengths = [9, 2, 4, 1, 6]
    lengths_by_slice = []

    def loss_of_one(part, _log_probs):
        lengths_by_slice.append(lengths[part])
        return torch.tensor(1.0)

    total = session.total(loss_of_one, [Completion("x", (5,) * length) for length in lengths])

    assert lengths_by_slice == [[9], [2, 4], [1], [6]]
    assert total == 4


def test_models_share_their_inputs_only_if_they_would_be_the_same(demo, copy, load):
    expert_folder = copy(demo.teacher)
    processor = transformers.AutoProcessor.from_pretrained(expert_folder)
    processor.video_processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained(expert_folder)

    student, teacher, expert = map(LocalBackend, load(demo.student, demo.teacher, expert_folder))
    samples = [Sample("", "", route=route, path=demo.video) for route in "ab"]
    prepared = load_video(ModelSet(student, teacher, {"b": expert}), samples).prepared

    assert prepared[teacher].inputs is prepared[student].inputs
    assert not torch.equal(
        prepared[expert].inputs["pixel_values_videos"],
        prepared[student].inputs["pixel_values_videos"],
    )


def test_a_model_with_sliding_window_attention_takes_the_plain_path(random_model):
    config = transformers.AutoConfig.from_pretrained(random_model("qwen2_5_vl"))
    assert family_of(config)

    config.text_config.layer_types = ["full_attention", "sliding_attention"]
    assert not family_of(config)
