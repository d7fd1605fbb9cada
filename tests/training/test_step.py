"""One step's gradient, and what it costs."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from video_opd import TrainConfig, evaluate, load_samples, train
from video_opd.curriculum.config import SelectConfig
from video_opd.curriculum.select import select
from video_opd.data.samples import group_by_video
from video_opd.engine.attention import PrefixPass
from video_opd.engine.language import LanguageModel
from video_opd.engine.session import Completion, LocalSession
from video_opd.engine.shared import SharedSession
from video_opd.grounding.spans import Span
from video_opd.inference.model_set import ModelSet
from video_opd.models.families import family_of
from video_opd.models.files import ModelFiles
from video_opd.models.tuning import make_trainable
from video_opd.objectives.method import Method
from video_opd.training.optimizer import Optimizer
from video_opd.training.step import train_step
from video_opd.video.container import Container

MORE = {
    "forward": {"method": "opd", "teacher_loss": "forward-kl"},
    "both ways": {"method": "opd", "teacher_loss": "jensen-shannon"},
    "grpo and a teacher": {"method": "grpo", "teacher_weight": 2, "teacher_loss": "forward-kl"},
}


def settings(**changes):
    basics = {
        "student": "s",
        "teacher": "t",
        "data": "d",
        "out": "o",
        "steps": 1,
        "learning_rate": 1e-3,
    }
    return TrainConfig(**basics | {"max_grad_norm": 0} | changes)


def gradient(pair, groups, config, method=None):
    """The step's record, and the gradient that AdamW is given, if it is called. The teacher is the reference too."""
    (student, teacher), method = pair, method or config.learning
    models = ModelSet(student, teacher, {}, teacher)
    make_trainable(student, 0, 0, checkpointing=False)
    optimizer, seen = Optimizer(student, config.optimizer), []
    optimizer._adam.register_step_pre_hook(
        lambda *_: seen.extend(m.grad.flatten().clone() for m in optimizer.masters)
    )
    record = train_step(
        ((group, models.load(group, train=True)) for group in groups), optimizer, method, 0, 1, 0.0
    )
    return record, torch.cat(seen) if seen else None


@pytest.fixture
def groups(demo):
    return group_by_video(load_samples(demo.train))


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_teacher_that_is_the_student_gives_no_loss_and_no_gradient(
    estimator, dtype, demo, load, groups
):
    models = load(demo.student, demo.student, dtype=dtype)
    record, grad = gradient(models, groups[:1], settings(estimator=estimator))
    assert record["loss"] == 0
    assert grad.abs().max() < 1e-5


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_the_gradient_is_the_same_however_the_batch_is_divided(
    estimator, demo, load, groups, monkeypatch
):
    config, batch = settings(estimator=estimator, rollouts=2), [groups[0], groups[1][:1]]
    whole, expected = gradient(load(demo.student, demo.teacher), batch, config)
    one_by_one = [[sample] for group in reversed(batch) for sample in group]
    ways = [gradient(load(demo.student, demo.teacher), one_by_one, config)]
    ways.append(gradient(load(demo.student, demo.teacher, engine="plain"), batch, config))
    monkeypatch.setattr(SharedSession, "scored_at_once", 3)
    ways.append(gradient(load(demo.student, demo.teacher), batch, config))
    assert whole["answers"] == 10
    assert expected.norm().item() == pytest.approx(whole["grad_norm"], rel=1e-3)
    for record, grad in ways:
        assert record["loss"] == pytest.approx(whole["loss"], rel=1e-4)
        torch.testing.assert_close(grad, expected, atol=1e-4, rtol=1e-4)


def test_many_sampled_rollouts_approach_the_exact_gradient(demo, load, groups, monkeypatch):
    monkeypatch.setattr(SharedSession, "scored_at_once", 64)

    def grad(estimator, rollouts):
        config = settings(estimator=estimator, rollouts=rollouts, temperature=1.5)
        return gradient(load(demo.student, demo.teacher), [groups[0][1:2]], config)[1]

    exact = grad("exact", 2000)
    few, many = (
        (grad("sampled", rollouts) - exact).norm() / exact.norm() for rollouts in (5, 2000)
    )
    assert many < 0.15 < few


def stock_logits(model, prefix, query, answer):
    """From transformers' own forward pass, over the tokens that an answer can hold."""
    inputs, more = (
        prefix.inputs,
        torch.tensor([[*model.prompt_builder.question(query), *answer[:-1]]]),
    )
    logits = model.network(
        input_ids=torch.cat([inputs["input_ids"], more], 1),
        mm_token_type_ids=torch.cat([inputs["mm_token_type_ids"], 0 * more], 1),
        pixel_values_videos=inputs["pixel_values_videos"],
        video_grid_thw=inputs["video_grid_thw"],
    ).logits[0, -len(answer) :]
    return logits[:, : min(model.vocabulary.banned)]


@pytest.mark.parametrize("method", ["opd", "sft", "op-rkd", "op-fkd", "grpo", *MORE])
def test_each_method_gives_its_formulas_gradient_in_plain_torch(
    method, demo, load, prefix, groups, monkeypatch
):
    sample = replace(
        groups[0][0], spans=(Span(2, 6), Span(7, 8))
    )  # of several windows, the first is taught
    student, teacher = load(demo.student, demo.teacher, engine="plain")
    parameters, end = make_trainable(student, 0, 0, checkpointing=False), student.vocabulary.ends[0]
    texts = (
        ["2-6", "2-4", "never"] if method in ("opd", "grpo", *MORE) else ["2-6"]
    )  # IoU 1, 0.5 and 0
    answers = [(*student.prompt_builder.answer(text), end) for text in texts]
    monkeypatch.setattr(
        LocalSession, "answer", lambda *_: [Completion(sample.query, answer) for answer in answers]
    )
    for answer, advantage in zip(answers, [1, 0, -1], strict=False):
        ours, theirs = (
            stock_logits(m, prefix(m, sample.path), sample.query, answer)
            for m in (student, teacher)
        )
        ours, theirs = (
            (logits / (0.9 if len(texts) > 1 else 1)).log_softmax(-1) for logits in (ours, theirs)
        )
        surprise, to_teacher = (
            cross_entropy(each, torch.tensor(answer), reduction="none") for each in (ours, theirs)
        )
        reverse = kl_div(theirs, ours, log_target=True, reduction="sum")
        forward, middle = (
            kl_div(ours, theirs, log_target=True, reduction="sum"),
            ((ours.exp() + theirs.exp()) / 2).log(),
        )
        loss = {
            "forward": forward,
            "both ways": sum(
                kl_div(middle, each, log_target=True, reduction="sum") for each in (ours, theirs)
            )
            / 2,
            "grpo and a teacher": advantage * surprise.sum() + 0.3 * reverse + 2 * forward,
            "opd": reverse,
            "sft": surprise.sum(),
            "op-rkd": (surprise * (surprise - to_teacher).detach()).sum(),
            "op-fkd": forward,
            "grpo": advantage * surprise.sum()
            + 0.3 * reverse,  # the teacher stands in for the reference
        }[method]
        (loss / len(answers)).backward()
    config = settings(**MORE.get(method, {"method": method}), rollouts=3, reference_kl=0.3)
    record, grad = gradient(load(demo.student, demo.teacher), [[sample]], config)
    torch.testing.assert_close(
        grad, torch.cat([p.grad.flatten() for p in parameters]), atol=1e-4, rtol=1e-3
    )
    assert record.get("reward") == (0.5 if "grpo" in method else None)


@pytest.mark.parametrize(
    ("changes", "reward"),
    [
        ({}, 0.5),
        ({"reward": "aligned-iou"}, 0.5 * (1 - 2 / 8)),
        ({"reward": "wasserstein"}, 0.7788),  # exp(-1 / 4)
        ({"format_reward": 2}, 0.5 + 2 / 2),
    ],
)
def test_grpo_earns_the_reward_that_is_set(changes, reward, demo, load, groups, monkeypatch):
    (student,), sample = load(demo.student), replace(groups[0][0], spans=(Span(7, 8), Span(2, 6)))
    branches = [
        Completion(sample.query, tuple(student.prompt_builder.answer(text)))
        for text in ("2-4", "so 2-4")
    ]
    monkeypatch.setattr(LocalSession, "answer", lambda *_: branches)
    record, grad = gradient(
        [student, None], [[sample]], settings(method="grpo", rollouts=2, **changes)
    )
    assert record["reward"] == pytest.approx(reward, abs=1e-3)
    assert (grad is None) == ("format_reward" not in changes)  # equal rewards teach nothing


def test_coupling_skips_good_rollouts_and_still_divides_by_all(demo, load, groups):
    def run(batch, coupling):  # the teacher answers rightly, so it plays the student
        return gradient(
            load(demo.teacher, demo.student), batch, settings(coupling=coupling, temperature=0.3)
        )

    solved, failed = groups[0], [replace(groups[1][0], spans=(Span(50, 60),))]
    record, grad = run([solved], True)
    assert (record["answers"], record["trained"], record["teacher_passes"], grad) == (4, 0, 0, None)
    record, grad = run([solved, failed], True)
    assert (record["answers"], record["trained"], record["teacher_passes"]) == (5, 1, 1)
    torch.testing.assert_close(grad, run([failed], False)[1] / 5)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_samples_of_one_video_learn_by_different_objectives_on_one_prefix(
    engine, demo, load, groups
):
    labelled, bare = groups[0][:1], [replace(sample, spans=()) for sample in groups[0][1:]]
    (sft,), (opd,) = (settings(method=name).learning.objectives for name in ("sft", "opd"))

    def summed(samples, *objectives):
        models = load(demo.student, demo.teacher, engine=engine)
        record, grad = gradient(models, [samples], settings(), Method(objectives, 2, 0.7))
        return record, record["loss"] * record["answers"], grad * record["answers"]

    record, loss, grad = summed(
        labelled + bare, replace(opd, samples="unlabelled", weight=0.25), sft
    )
    (_, taught, by_label), (_, distilled, by_teacher) = summed(labelled, sft), summed(bare, opd)
    # A label counts as often as a query is sampled.
    assert record["answers"] == 1 + 3 * 2 and loss == pytest.approx(
        2 * taught + 0.25 * distilled, rel=1e-4
    )
    torch.testing.assert_close(grad, 2 * by_label + 0.25 * by_teacher, atol=1e-3, rtol=1e-3)
    assert engine == "plain" or (record["student_passes"], record["teacher_passes"]) == (1, 1)


def test_the_gradient_is_clipped_to_its_limit(demo, load, groups):
    record, grad = gradient(
        load(demo.student, demo.teacher), groups[:1], settings(max_grad_norm=0.01)
    )
    assert record["grad_norm"] > 0.1
    assert grad.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.fixture
def counts(monkeypatch):
    """Counts decodes, and each model's passes through its vision tower and over a video's tokens."""
    counts, frames_at, load_weights = Counter(), Container.frames_at, ModelFiles.load_weights

    def counted(self, *arguments):
        network = load_weights(self, *arguments)
        tower = family_of(self.config).vision(network)[0]
        tower.register_forward_hook(lambda *_: counts.update([("vision", self.name)]))
        names[network.get_decoder()] = self.name
        return network

    def counted_run(self, hidden, positions, attention, *rest):
        counts.update([("prefix", names[self._decoder])] * isinstance(attention, PrefixPass))
        return run(self, hidden, positions, attention, *rest)

    names, run = {}, LanguageModel.run
    monkeypatch.setattr(LanguageModel, "run", counted_run)
    monkeypatch.setattr(ModelFiles, "load_weights", counted)
    monkeypatch.setattr(
        Container, "frames_at", lambda *given: counts.update(["decode"]) or frames_at(*given)
    )
    return counts


@pytest.mark.parametrize("rollouts", [1, 20])
@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_each_video_is_paid_for_once(family, rollouts, random_model, demo, counts, tmp_path):
    student, teacher = str(random_model(family)), str(random_model(family, 1))
    view = {"prompt": "{query}", "max_new_tokens": 3, "workers": 0}
    pair = {"student": student, "teacher": teacher, "activation_checkpointing": True}
    train(**pair, **view, data=demo.test, out=tmp_path, rollouts=rollouts)
    assert counts == {"decode": 4} | {
        (part, name): 4 for part in ("vision", "prefix") for name in (student, teacher)
    }
    counts.clear()
    evaluate(student, demo.test, **view)
    assert counts == {"decode": 4, ("vision", student): 4, ("prefix", student): 4}


def test_selection_and_grpo_pay_once_too(demo, counts, tmp_path):
    pair = {"student": str(demo.student), "teacher": str(demo.teacher)}
    report = select(
        SelectConfig.from_flat(
            **pair, data=demo.test, out=tmp_path / "a", count=2, sampler="dsus", workers=0
        )
    )
    assert counts == {"decode": 4} | {
        (part, name): 4 for part in ("vision", "prefix") for name in pair.values()
    }
    assert (report["student_passes"], report["teacher_passes"]) == (4, 4)
    counts.clear()
    train(student=pair["student"], method="grpo", data=demo.test, out=tmp_path / "b", workers=0)
    assert counts == {"decode": 4, ("vision", pair["student"]): 4, ("prefix", pair["student"]): 4}
