"""A gradient is right, or there is an error."""

import pytest
import torch

from video_opd import load_samples
from video_opd.config.training import OptimizerOptions
from video_opd.engine.session import Completion
from video_opd.inference.model_set import ModelSet
from video_opd.models.tuning import make_trainable
from video_opd.training.optimizer import Optimizer

BRANCHES = [Completion("the red square", (5, 6))]


def loss(_, log_probs):
    return -log_probs[:, 5].sum()


@pytest.fixture(params=["auto", "plain"])
def model(request, demo, load):
    (model,) = load(demo.student, engine=request.param)
    make_trainable(model, 0, 0, checkpointing=False)
    return model


def take_gradient(model):
    gradient = torch.cat([weight.grad.to_dense().flatten() for weight in model.trainable])
    model.network.zero_grad()
    return gradient


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_mode_does_not_change_the_gradient(mode, model, demo):
    videos = [ModelSet(model).load(load_samples(demo.test)[:1], train=True) for _ in range(3)]
    videos[0].student.backward(loss, BRANCHES)
    expected = take_gradient(model)
    with mode():
        videos[1].student.answer(["x"])
    videos[1].student.backward(loss, BRANCHES)
    assert torch.equal(take_gradient(model), expected)
    with mode():
        videos[2].student.backward(loss, BRANCHES)
    assert torch.equal(take_gradient(model), expected)


def test_only_the_first_backward_of_a_training_session_gives_a_gradient(model, demo, watch):
    spent, reading = watch(model, demo.video, train=True), watch(model, demo.video)
    assert not spent.log_probs(BRANCHES).requires_grad
    assert (
        spent.total(loss, BRANCHES) == spent.total(loss, BRANCHES) == spent.backward(loss, BRANCHES)
    )
    assert take_gradient(model).any()
    for session in (spent, reading):
        with pytest.raises(RuntimeError, match=r"prefill\(train=True\)"):
            session.backward(loss, BRANCHES)
    assert all(weight.grad is None for weight in model.trainable)


def test_a_session_refuses_to_outlive_its_weights(model, demo, watch):
    used, waiting = (watch(model, demo.video, train=True) for _ in range(2))
    used.backward(loss, BRANCHES)
    Optimizer(model, OptimizerOptions()).step(1e-3, answers=1)
    for use in (
        lambda: waiting.backward(loss, BRANCHES),
        lambda: used.answer(["x"]),
        lambda: used.log_probs(BRANCHES),
    ):
        with pytest.raises(RuntimeError, match="weights have changed"):
            use()


def test_a_model_must_be_made_trainable_before_it_reads_the_video(demo, load, watch):
    (model,) = load(demo.student)
    frozen, early = (watch(model, demo.video, train=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="does not require grad"):
        frozen.backward(loss, BRANCHES)
    make_trainable(model, 0, 0, checkpointing=False)
    with pytest.raises(RuntimeError, match="weights have changed"):
        early.backward(loss, BRANCHES)
