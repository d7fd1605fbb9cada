"""One step's gradient, and what it costs."""

from collections import Counter

import pytest
import torch

from video_opd import TrainConfig, evaluate, load_samples, train
from video_opd.data.container import Container
from video_opd.data.samples import by_video
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.engine import load_video
from video_opd.models.families import family_of
from video_opd.models.shared import SharedViewing
from video_opd.models.tuning import make_trainable
from video_opd.training.loop import train_step
from video_opd.training.optimizer import Optimizer


def settings(**changes):
    basics = {"student": "s", "teacher": "t", "data": "d", "out": "o", "steps": 1, "learning_rate": 1e-3}
    return TrainConfig(**basics | {"max_grad_norm": 0} | changes)


def gradient(models, groups, config):
    """The step's record, and the gradient that AdamW is given."""
    optimizer = Optimizer(make_trainable(models[0], 0, 0, False), config)
    seen = []
    optimizer._adam.register_step_pre_hook(lambda *_: seen.extend(m.grad.flatten().clone() for m in optimizer.masters))
    record = train_step(models, optimizer, ((g, load_video(models, g[0].footage)) for g in groups), config, 1)
    return record, torch.cat(seen)


@pytest.fixture
def groups(demo):
    return by_video(load_samples(demo.train))


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a12_a_teacher_that_is_the_student(estimator, dtype, demo, load, groups):
    models = load(demo.student, demo.student, dtype=dtype)
    record, grad = gradient(models, groups[:1], settings(estimator=estimator))
    assert record["loss"] == 0
    assert grad.abs().max() < 1e-5


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_a15_the_same_batch_divided_in_other_ways(estimator, demo, load, groups, monkeypatch):
    config, batch = settings(estimator=estimator, rollouts=2), [groups[0], groups[1][:1]]
    whole, expected = gradient(load(demo.student, demo.teacher), batch, config)
    one_by_one = [[sample] for group in reversed(batch) for sample in group]
    ways = [gradient(load(demo.student, demo.teacher), one_by_one, config)]
    ways.append(gradient(load(demo.student, demo.teacher, engine="plain"), batch, config))
    monkeypatch.setattr(SharedViewing, "scored_at_once", 3)
    ways.append(gradient(load(demo.student, demo.teacher), batch, config))
    assert whole["answers"] == 10
    assert expected.norm().item() == pytest.approx(whole["grad_norm"], rel=1e-3)
    for record, grad in ways:
        assert record["loss"] == pytest.approx(whole["loss"], rel=1e-4)
        torch.testing.assert_close(grad, expected, atol=1e-4, rtol=1e-4)


def test_many_sampled_rollouts_approach_the_exact_gradient(demo, load, groups):
    def grad(estimator, rollouts):
        config = settings(estimator=estimator, rollouts=rollouts, temperature=1.5)
        return gradient(load(demo.student, demo.teacher), [groups[0][1:2]], config)[1]

    exact = grad("exact", 2000)
    few, many = ((grad("sampled", rollouts) - exact).norm() / exact.norm() for rollouts in (5, 2000))
    assert many < 0.15 < few


def test_clipping(demo, load, groups):
    record, grad = gradient(load(demo.student, demo.teacher), groups[:1], settings(max_grad_norm=0.01))
    assert record["grad_norm"] > 0.1
    assert grad.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.fixture
def counts(monkeypatch):
    """Counts decodes, and each model's passes through its vision tower and over a video's tokens."""
    counts, frames_at, load_weights = Counter(), Container.frames_at, Checkpoint.load_weights

    def counted(self, *arguments):
        network = load_weights(self, *arguments)
        tower = family_of(self.config).vision(network)[0]
        tower.register_forward_hook(lambda *_: counts.update([("vision", self.name)]))
        network.get_decoder().register_forward_hook(
            lambda _, __, kwargs, ___: counts.update(
                [("prefix", self.name)] * (kwargs.get("inputs_embeds") is not None)
            ),
            with_kwargs=True,
        )
        return network

    monkeypatch.setattr(Checkpoint, "load_weights", counted)
    monkeypatch.setattr(Container, "frames_at", lambda *given: counts.update(["decode"]) or frames_at(*given))
    return counts


@pytest.mark.parametrize("rollouts", [1, 20])
@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_each_video_is_paid_for_once(family, rollouts, random_model, demo, counts, tmp_path):
    student, teacher = str(random_model(family)), str(random_model(family, 1))
    view = {"prompt": "{query}", "max_new_tokens": 3, "workers": 0}
    pair = {"student": student, "teacher": teacher, "activation_checkpointing": True}
    train(**pair, **view, data=demo.test, out=tmp_path, rollouts=rollouts)
    assert counts == {"decode": 4} | {(part, name): 4 for part in ("vision", "prefix") for name in (student, teacher)}
    counts.clear()
    evaluate(student, demo.test, **view)
    assert counts == {"decode": 4, ("vision", student): 4, ("prefix", student): 4}
