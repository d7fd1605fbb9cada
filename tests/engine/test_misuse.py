"""A session gives the right gradient or raises, however it is misused."""

import pytest
import torch

from video_opd import load_samples
from video_opd.backends.local import LocalBackend
from video_opd.config.training import OptimizerOptions
from video_opd.engine.session import Completion
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.models.tuning import make_trainable
from video_opd.training.optimizer import Optimizer

COMPLETIONS = [Completion("the red square", (5, 6))]
NEEDS_TRAINING_SESSION = r"prefill\(train=True\)"


def loss(_slice, log_probs):
    return -log_probs[:, 5].sum()


@pytest.fixture(params=["auto", "plain"])
def model(request, demo, load):
    (model,) = load(demo.student, engine=request.param)
    make_trainable(model, 0, 0, checkpointing=False)
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_mode_does_not_change_the_gradient(mode, model, demo, flat_gradient):
    models = ModelSet(LocalBackend(model))
    samples = load_samples(demo.test)[:1]

    def take_gradient():
        gradient = flat_gradient(model.trainable)
        model.network.zero_grad()
        return gradient

    # A video's session opens when it is first asked for, and so in the mode of that moment.
    usual, opened_in_mode, all_in_mode = [load_video(models, samples, train=True) for _ in range(3)]

    usual.student_session().backward(loss, COMPLETIONS)
    expected = take_gradient()

    with mode():
        opened_in_mode.student_session().answer(["x"])
    opened_in_mode.student_session().backward(loss, COMPLETIONS)
    assert torch.equal(take_gradient(), expected)

    with mode():
        all_in_mode.student_session().backward(loss, COMPLETIONS)
    assert torch.equal(take_gradient(), expected)


def test_only_backward_gives_a_gradient(model, demo, watch, flat_gradient):
    session = watch(model, demo.video, train=True)

    assert not session.log_probs(COMPLETIONS).requires_grad
    total = session.total(loss, COMPLETIONS)
    assert not total.requires_grad
    assert session.total(loss, COMPLETIONS) == total

    assert session.backward(loss, COMPLETIONS) == total
    assert flat_gradient(model.trainable).any()


def test_a_second_backward_is_refused_and_adds_no_gradient(model, demo, watch):
    session = watch(model, demo.video, train=True)
    session.backward(loss, COMPLETIONS)
    model.network.zero_grad()

    with pytest.raises(RuntimeError, match=NEEDS_TRAINING_SESSION):
        session.backward(loss, COMPLETIONS)
    assert all(weight.grad is None for weight in model.trainable)


def test_backward_is_refused_in_a_session_that_was_not_opened_to_train(model, demo, watch):
    session = watch(model, demo.video)

    with pytest.raises(RuntimeError, match=NEEDS_TRAINING_SESSION):
        session.backward(loss, COMPLETIONS)
    assert all(weight.grad is None for weight in model.trainable)


def test_a_session_cannot_be_used_after_an_optimizer_step(model, demo, watch):
    used = watch(model, demo.video, train=True)
    unused = watch(model, demo.video, train=True)
    used.backward(loss, COMPLETIONS)
    Optimizer(model, OptimizerOptions()).step(1e-3, answers=1)

    with pytest.raises(RuntimeError, match="weights have changed"):
        unused.backward(loss, COMPLETIONS)
    with pytest.raises(RuntimeError, match="weights have changed"):
        used.answer(["x"])
    with pytest.raises(RuntimeError, match="weights have changed"):
        used.log_probs(COMPLETIONS)


def test_a_frozen_model_has_no_gradient(demo, load, watch):
    (model,) = load(demo.student)
    session = watch(model, demo.video, train=True)

    with pytest.raises(RuntimeError, match="does not require grad"):
        session.backward(loss, COMPLETIONS)


def test_a_model_must_be_made_trainable_before_it_reads_the_video(demo, load, watch):
    (model,) = load(demo.student)
    session = watch(model, demo.video, train=True)
    make_trainable(model, 0, 0, checkpointing=False)

    with pytest.raises(RuntimeError, match="weights have changed"):
        session.backward(loss, COMPLETIONS)


def test_sampling_needs_a_seed_for_each_query(demo, load, watch):
    (model,) = load(demo.student)

    with pytest.raises(ValueError, match="as many seeds"):
        watch(model, demo.video).answer(["x", "y"], 1.0, ["only one"])
