"""Short videos share the passes of a training step, and give the gradient that they would alone."""

from collections import Counter

import helpers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from video_opd import train
from video_opd.engine.language import LanguageModel
from video_opd.engine.passes import fill
from video_opd.engine.shared import SharedSession
from video_opd.training.optimizer import Optimizer


@pytest.fixture
def run_step(demo, monkeypatch, tmp_path_factory):
    """Return a function that trains one step on six videos, and gives its gradient and passes."""
    gradients = []
    passes = Counter()
    step = Optimizer.step
    rotation = LanguageModel._rotation

    def recording_step(optimizer, *arguments):
        parts = [weight.grad.to_dense().flatten() for weight in optimizer.masters]
        gradients.append(torch.cat(parts))
        return step(optimizer, *arguments)

    def counted_rotation(*arguments):
        passes["all"] += 1  # every pass through a language model computes this once
        return rotation(*arguments)

    monkeypatch.setattr(Optimizer, "step", recording_step)
    monkeypatch.setattr(LanguageModel, "_rotation", counted_rotation)

    def run_step(**changes):
        passes.clear()
        job = {"student": demo.student, "teacher": demo.teacher, "data": demo.train, "val_share": 0}
        out = tmp_path_factory.mktemp("run")
        train(**job | changes, steps=1, batch_size=6, out=out)
        assert helpers.metrics(out, "videos") == [6]
        return gradients[-1], passes["all"]

    return run_step


def assert_same_gradient(gradient, expected):
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("method", ["opd", "grpo", "sft", "op-fkd"])
def test_a_pack_has_the_gradient_of_its_videos_alone(method, run_step):
    packed, _ = run_step(method=method)
    alone, _ = run_step(method=method, videos_at_once=1)

    assert_same_gradient(packed, alone)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "qwen3_5"])
def test_a_pack_has_the_plain_paths_gradient(family, random_model, run_step):
    job = {
        "student": random_model(family),
        "teacher": random_model(family, 1),
        "activation_checkpointing": True,
        "prompt": "{query}",
        "max_frames": 2,
        "max_new_tokens": 2,
    }

    packed, _ = run_step(**job)
    plain, _ = run_step(**job, engine="plain")

    assert_same_gradient(packed, plain)


def test_six_short_videos_take_at_most_a_quarter_of_the_passes(run_step):
    _, packed_passes = run_step()
    _, single_passes = run_step(videos_at_once=1)

    assert packed_passes <= single_passes / 4


def test_a_pack_that_does_not_fit_is_halved_and_gives_the_same_gradient(
    run_step, monkeypatch, caplog
):
    expected, _ = run_step()
    backward = SharedSession._backward_through_prefill

    # By this stage, a part of the pack's gradient has been added up.
    def backward_of_three_at_most(session, sessions):
        if len(sessions) > 3:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        backward(session, sessions)

    monkeypatch.setattr(SharedSession, "_backward_through_prefill", backward_of_three_at_most)

    gradient, _ = run_step()

    assert_same_gradient(gradient, expected)
    assert "continues with 3" in caplog.text


@given(st.lists(st.integers(1, 15)))
def test_packs_keep_the_order_and_only_a_single_item_is_over_the_limit(sizes):
    packs = list(fill(sizes, lambda size: size, limit=10))

    assert [size for pack in packs for size in pack] == sizes
    assert all(sum(pack) <= 10 or len(pack) == 1 for pack in packs)
