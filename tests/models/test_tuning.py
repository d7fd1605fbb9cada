"""Which of a mixture's experts train."""

import pytest

from video_opd.models.tuning import make_trainable


@pytest.fixture
def mixture(load, random_model):
    (model,) = load(random_model("qwen3_vl_moe"))
    return model


def whether_experts_train(model):
    """Return the set of the expert weights' `requires_grad`."""
    weights = model.network.named_parameters()
    return {weight.requires_grad for name, weight in weights if ".experts." in name}


def test_without_a_lora_all_experts_train(mixture, caplog):
    make_trainable(mixture, 0, 8, checkpointing=False)

    assert whether_experts_train(mixture) == {True}
    assert "leaves its experts" not in caplog.text


def test_a_lora_leaves_the_experts_frozen_and_says_so(mixture, caplog):
    make_trainable(mixture, 4, 8, checkpointing=False)

    assert whether_experts_train(mixture) == {False}
    assert "leaves its experts" in caplog.text
