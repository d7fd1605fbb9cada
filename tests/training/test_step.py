"""One step's gradient is that of its method's formula, however the work is divided."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import kl_div, nll_loss
from torch.optim.optimizer import register_optimizer_step_pre_hook

from video_opd import load_samples
from video_opd.backends.local import LocalBackend
from video_opd.data.samples import SourceLocation, group_by_video
from video_opd.engine.session import Completion, LocalSession
from video_opd.engine.shared import SharedSession
from video_opd.grounding.spans import Span
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.models.tuning import make_trainable
from video_opd.objectives.method import Method
from video_opd.training.config import RunConfig
from video_opd.training.optimizer import Optimizer
from video_opd.training.step import train_step


class Step(NamedTuple):
    """A step's metrics, and the gradient that AdamW was given, if it was called."""

    metrics: dict
    gradient: torch.Tensor | None  # of all the weights, flattened

    @property
    def summed_loss(self):
        return self.metrics["loss"] * self.metrics["answers"]

    @property
    def summed_gradient(self):
        return self.gradient * self.metrics["answers"]


def config_of(**settings):
    job = {"student": "s", "teacher": "t", "data": "d", "out": "o", "max_grad_norm": 0}
    return RunConfig.from_flat(**job | settings)


def take_step(pair, batch, custom_method=None, **settings):
    """Take one step with a (student, teacher), in which the teacher is the reference too."""
    student, teacher = pair
    teacher_backend = LocalBackend(teacher) if teacher else None
    models = ModelSet(LocalBackend(student), teacher_backend, reference=teacher_backend)

    config = config_of(**settings)
    method = custom_method or config.resolved_method
    make_trainable(student, 0, 0, checkpointing=False)
    optimizer = Optimizer(student, config.optimizer)

    gradients = []

    def record_gradients(*_):
        gradients.extend(weight.grad.flatten().clone() for weight in optimizer.masters)

    loaded = ((samples, load_video(models, samples, train=True)) for samples in batch)
    with register_optimizer_step_pre_hook(record_gradients):
        metrics = train_step(loaded, optimizer, method, seed=0, step=1, lr=0.0)
    return Step(metrics, torch.cat(gradients) if gradients else None)


@pytest.fixture(scope="module")
def videos(demo):
    """Return the four samples of each of six videos."""
    return group_by_video(load_samples(demo.train))


@pytest.fixture
def load_pair(demo, load):
    """Return a function that loads the demo's student and teacher."""
    return lambda **options: load(demo.student, demo.teacher, **options)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_teacher_that_is_the_student_gives_no_loss_and_no_gradient(
    estimator, dtype, demo, load, videos
):
    twins = load(demo.student, demo.student, dtype=dtype)
    step = take_step(twins, videos[:1], estimator=estimator)

    assert step.metrics["loss"] == 0
    assert step.gradient.abs().max() < 1e-5


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_the_gradient_is_the_same_however_the_batch_is_divided(
    estimator, load_pair, videos, monkeypatch
):
    settings = {"estimator": estimator, "rollouts": 2}
    batch = [videos[0], videos[1][:1]]
    whole = take_step(load_pair(), batch, **settings)
    assert whole.metrics["answers"] == 10
    assert whole.gradient.norm().item() == pytest.approx(whole.metrics["grad_norm"], rel=1e-3)

    single_samples = [[sample] for sample in batch[1] + batch[0]]
    one_by_one = take_step(load_pair(), single_samples, **settings)
    without_shared_prefix = take_step(load_pair(engine="plain"), batch, **settings)
    monkeypatch.setattr(SharedSession, "scored_at_once", 3)
    in_small_chunks = take_step(load_pair(), batch, **settings)

    for step in (one_by_one, without_shared_prefix, in_small_chunks):
        assert step.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-4)
        torch.testing.assert_close(step.gradient, whole.gradient, atol=1e-4, rtol=1e-4)


def test_many_sampled_rollouts_approach_the_exact_gradient(load_pair, videos, monkeypatch):
    monkeypatch.setattr(SharedSession, "scored_at_once", 64)

    def gradient(estimator, rollouts):
        settings = {"estimator": estimator, "rollouts": rollouts, "temperature": 1.5}
        return take_step(load_pair(), [videos[0][1:2]], **settings).gradient

    exact = gradient("exact", 2000)
    error_of_few = (gradient("sampled", 5) - exact).norm() / exact.norm()
    error_of_many = (gradient("sampled", 2000) - exact).norm() / exact.norm()
    assert error_of_many < 0.15 < error_of_few


def test_a_smoothed_label_gives_the_mean_gradient_of_noisy_labels(load_pair, videos):
    def gradient(spans, **settings):
        # Each row of a file has draws of its own.
        batch = []
        for line, span in enumerate(spans):
            batch.append(replace(videos[0][0], spans=(span,), location=SourceLocation(line=line)))
        return take_step(load_pair(), [batch], method="sft", **settings).gradient

    rng = Random(0)
    noisy = gradient([Span(rng.gauss(2, 0.5), rng.gauss(6, 0.5)) for _ in range(600)])
    smoothed = gradient([Span(2, 6)] * 60, time_smoothing=0.5)
    exact = gradient([Span(2, 6)])

    assert (smoothed - noisy).norm() < 0.3 * (exact - noisy).norm()


def test_the_gradient_is_clipped_to_its_limit(load_pair, videos):
    step = take_step(load_pair(), videos[:1], max_grad_norm=0.01)
    assert step.metrics["grad_norm"] > 0.1
    assert step.gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


# The methods' formulas, in plain torch

REFERENCE_KL = 0.3
SETTINGS_BY_FORMULA = {
    "opd": {"method": "opd"},
    "forward KL": {"method": "opd", "teacher_loss": "forward-kl"},
    "Jensen-Shannon": {"method": "opd", "teacher_loss": "jensen-shannon"},
    "grpo": {"method": "grpo"},
    "grpo and a teacher": {"method": "grpo", "teacher_weight": 2, "teacher_loss": "forward-kl"},
    "sft": {"method": "sft"},
    "op-rkd": {"method": "op-rkd"},
    "op-fkd": {"method": "op-fkd"},
}


def kl(log_p, log_q):
    """Return KL(p || q), summed over the tokens."""
    return kl_div(log_q, log_p, log_target=True, reduction="sum")


def losses_by_formula(student, teacher, tokens, advantage):
    """Return each formula's loss on one answer, from log-probabilities of tokens × vocabulary."""
    student_nll = nll_loss(student, torch.tensor(tokens), reduction="none")
    teacher_nll = nll_loss(teacher, torch.tensor(tokens), reduction="none")
    mixture = ((student.exp() + teacher.exp()) / 2).log()
    grpo = advantage * student_nll.sum() + REFERENCE_KL * kl(student, teacher)

    return {
        "opd": kl(student, teacher),
        "forward KL": kl(teacher, student),
        "Jensen-Shannon": (kl(student, mixture) + kl(teacher, mixture)) / 2,
        "grpo": grpo,
        "grpo and a teacher": grpo + 2 * kl(teacher, student),
        "sft": student_nll.sum(),
        "op-rkd": (student_nll * (student_nll - teacher_nll).detach()).sum(),
        "op-fkd": kl(teacher, student),
    }


def stock_log_probs(model, prefix, completion, temperature):
    """Return the distributions of transformers' own forward pass, over the tokens of answers."""
    inputs = prefix.inputs
    question = model.prompt_builder.question(completion.query)
    text_ids = torch.tensor([[*question, *completion.answer[:-1]]])

    logits = model.network(
        input_ids=torch.cat([inputs["input_ids"], text_ids], 1),
        mm_token_type_ids=torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(text_ids)], 1),
        pixel_values_videos=inputs["pixel_values_videos"],
        video_grid_thw=inputs["video_grid_thw"],
    ).logits
    answer_logits = logits[0, -len(completion.answer) :, : min(model.vocabulary.banned)]
    return (answer_logits / temperature).log_softmax(-1)


@pytest.mark.parametrize("formula", SETTINGS_BY_FORMULA)
def test_each_method_gives_the_gradient_of_its_formula(
    formula, load_pair, prefix, videos, monkeypatch
):
    settings = SETTINGS_BY_FORMULA[formula]
    sample = replace(videos[0][0], spans=(Span(2, 6), Span(7, 8)))  # the first span is the label
    if settings["method"] in ("opd", "grpo"):
        advantage_of_text = {"2-6": 1, "2-4": 0, "never": -1}  # from IoUs of 1, 0.5 and 0
        temperature = 0.9
    else:
        advantage_of_text = {"2-6": 1}
        temperature = 1

    student, teacher = load_pair(engine="plain")
    student_prefix = prefix(student, sample.path)
    teacher_prefix = prefix(teacher, sample.path)
    weights = make_trainable(student, 0, 0, checkpointing=False)

    completions = []
    for text, advantage in advantage_of_text.items():
        tokens = (*student.prompt_builder.answer(text), student.vocabulary.ends[0])
        completion = Completion(sample.query, tokens)
        completions.append(completion)

        student_log_probs = stock_log_probs(student, student_prefix, completion, temperature)
        teacher_log_probs = stock_log_probs(teacher, teacher_prefix, completion, temperature)
        losses = losses_by_formula(student_log_probs, teacher_log_probs, tokens, advantage)
        (losses[formula] / len(advantage_of_text)).backward()
    expected = torch.cat([weight.grad.flatten() for weight in weights])

    monkeypatch.setattr(LocalSession, "answer", lambda *_: completions)
    step = take_step(load_pair(), [[sample]], **settings, rollouts=3, reference_kl=REFERENCE_KL)
    torch.testing.assert_close(step.gradient, expected, atol=1e-4, rtol=1e-3)
    assert step.metrics.get("reward") == (0.5 if settings["method"] == "grpo" else None)


@pytest.mark.parametrize(
    ("settings", "reward", "has_gradient"),
    [
        # Both answers name the same span, so only the reward for the format tells them apart.
        ({}, 0.5, False),
        ({"reward": "aligned-iou"}, 0.5 * (1 - 2 / 8), False),
        ({"reward": "wasserstein"}, 0.7788, False),  # exp(-1 / 4)
        ({"format_reward": 2}, 0.5 + 2 / 2, True),
    ],
)
def test_grpo_earns_the_reward_that_is_set(
    settings, reward, has_gradient, demo, load, videos, monkeypatch
):
    (student,) = load(demo.student)
    sample = replace(videos[0][0], spans=(Span(7, 8), Span(2, 6)))
    completions = []
    for text in ("2-4", "so 2-4"):
        completions.append(Completion(sample.query, tuple(student.prompt_builder.answer(text))))
    monkeypatch.setattr(LocalSession, "answer", lambda *_: completions)

    step = take_step((student, None), [[sample]], method="grpo", rollouts=2, **settings)
    assert step.metrics["reward"] == pytest.approx(reward, abs=1e-3)
    assert (step.gradient is not None) == has_gradient


# Coupling


@pytest.fixture
def step_of_good_student(demo, load):
    """Return a function that takes a step in which the demo's teacher plays the student."""

    def step_of_good_student(batch, *, coupling):
        pair = load(demo.teacher, demo.student)
        return take_step(pair, batch, coupling=coupling, temperature=0.3)

    return step_of_good_student


def test_coupling_skips_good_rollouts_without_asking_the_teacher(step_of_good_student, videos):
    step = step_of_good_student(videos[:1], coupling=True)
    assert step.metrics["answers"] == 4
    assert step.metrics["trained"] == 0
    assert step.metrics["teacher_passes"] == 0
    assert step.gradient is None


def test_coupling_still_divides_by_the_skipped_rollouts(step_of_good_student, videos):
    unsolvable = [replace(videos[1][0], spans=(Span(50, 60),))]
    step = step_of_good_student([videos[0], unsolvable], coupling=True)
    assert step.metrics["answers"] == 5
    assert step.metrics["trained"] == 1
    assert step.metrics["teacher_passes"] == 1

    alone = step_of_good_student([unsolvable], coupling=False)
    torch.testing.assert_close(step.gradient, alone.gradient / 5)


# Several objectives


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_the_samples_of_one_video_can_have_different_objectives(engine, load_pair, videos):
    def step_with(samples, *objectives):
        method = Method(objectives, rollouts=2, temperature=0.7)
        return take_step(load_pair(engine=engine), [samples], method)

    labelled = videos[0][:1]
    unlabelled = [replace(sample, spans=()) for sample in videos[0][1:]]
    (sft,) = config_of(method="sft").resolved_method.objectives
    (opd,) = config_of(method="opd").resolved_method.objectives

    by_label = step_with(labelled, sft)
    by_teacher = step_with(unlabelled, opd)
    both = step_with(labelled + unlabelled, replace(opd, samples="unlabelled", weight=0.25), sft)

    # A label counts twice, since every other query is sampled twice.
    expected_loss = 2 * by_label.summed_loss + 0.25 * by_teacher.summed_loss
    expected_gradient = 2 * by_label.summed_gradient + 0.25 * by_teacher.summed_gradient
    assert both.metrics["answers"] == 1 + 3 * 2
    assert both.summed_loss == pytest.approx(expected_loss, rel=1e-4)
    torch.testing.assert_close(both.summed_gradient, expected_gradient, atol=1e-3, rtol=1e-3)

    if engine == "auto":
        assert both.metrics["student_passes"] == 1
        assert both.metrics["teacher_passes"] == 1
