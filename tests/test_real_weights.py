"""The engine on a published checkpoint, with its real tokenizer and chat template."""

from types import SimpleNamespace

import helpers
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from video_opd.models.tuning import make_trainable

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "What color fills the frame? Answer in one word."
# At the model's own 512 pixels, the vision tower would take most of the time.
SETTINGS = {"max_frames": 1, "frame_size": 128, "prompt": "{query}", "max_new_tokens": 12}


def blue_frame(index, size):
    width, height = size
    return np.full((height, width, 3), (20, 40, 230), np.uint8)


@pytest.fixture(scope="module")
def smolvlm2():
    try:
        return snapshot_download(
            NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"], etag_timeout=10
        )
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.fixture(scope="module")
def outcomes(smolvlm2, load, watch, tmp_path_factory):
    """Return, by engine, the answer about a blue video, its probabilities and a LoRA's gradient."""
    video = helpers.steady(tmp_path_factory.mktemp("real") / "blue.mp4", 1, 5, draw=blue_frame)

    def answer_and_backpropagate(engine):
        (model,) = load(smolvlm2, engine=engine, **SETTINGS)
        torch.manual_seed(0)
        parameters = make_trainable(model, 2, 4, checkpointing=False)
        session = watch(model, video, train=True)
        (completion,) = session.answer([QUESTION])

        probabilities = []

        def loss(chunk, log_probs):
            probabilities.append(log_probs.detach().exp())
            return log_probs.exp().square().sum()

        session.backward(loss, [completion])
        return SimpleNamespace(
            completion=completion,
            text=model.prompt_builder.text(list(completion.answer)),
            probabilities=probabilities,
            gradients=[parameter.grad for parameter in parameters],
        )

    return {engine: answer_and_backpropagate(engine) for engine in ("auto", "plain")}


def test_smolvlm2_sees_the_video(outcomes):
    assert "blue" in outcomes["plain"].text.lower()


def test_both_paths_give_the_same_answer(outcomes):
    assert outcomes["auto"].completion == outcomes["plain"].completion


@pytest.mark.parametrize("name", ["probabilities", "gradients"])
def test_both_paths_give_the_same_numbers(name, outcomes):
    fast = getattr(outcomes["auto"], name)
    plain = getattr(outcomes["plain"], name)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-3)
