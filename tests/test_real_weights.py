"""The engine on a published checkpoint, with its real tokenizer and chat template."""

import helpers
import pytest
import torch
from huggingface_hub import snapshot_download

from video_opd.models.tuning import make_trainable

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture
def smolvlm2():
    try:
        return snapshot_download(
            NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"], etag_timeout=10
        )
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def test_smolvlm2_sees_the_video_and_both_paths_agree(smolvlm2, load, watch, tmp_path):
    def blue(_, size):
        frame = helpers.numbered(0, size)
        frame[:] = (20, 40, 230)
        return frame

    video = helpers.steady(tmp_path / "blue.mp4", 1, 5, draw=blue)
    seen, chances = [], []

    def loss(_, log_probs):
        chances.append(log_probs.detach().exp())
        return log_probs.exp().square().sum()

    for engine in ("auto", "plain"):
        (model,) = load(smolvlm2, engine=engine, max_frames=1, prompt="{query}", max_new_tokens=12)
        torch.manual_seed(0)
        parameters = make_trainable(model, 2, 4, checkpointing=False)
        session = watch(model, video, train=True)
        branches = session.answer(["What color fills the frame? Answer in one word."])
        session.backward(loss, branches)
        seen.append((branches, chances.pop(), [parameter.grad for parameter in parameters]))
    assert "blue" in model.prompt_builder.text(list(branches[0].answer)).lower()
    assert seen[0][0] == seen[1][0]
    torch.testing.assert_close(seen[0][1:], seen[1][1:], atol=1e-4, rtol=1e-3)
