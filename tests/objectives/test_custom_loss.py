"""`--teacher-loss` takes a user's own function, which gives a loss for each token."""

import pytest
import torch
from helpers import flags, metrics
from transformers import AutoTokenizer

from video_opd import load_samples, parse_spans, train
from video_opd.config.inputs import InputSpec
from video_opd.data.samples import Sample, TeacherVerdict
from video_opd.grounding.spans import Span, iou
from video_opd.objectives.method import Answer
from video_opd.utils.errors import UserError

FORWARD_KL = """
def forward_kl(inputs):
    teacher = inputs.teacher_log_probs
    return (teacher.exp() * (teacher - inputs.student_log_probs)).sum(-1)
"""


@pytest.fixture(scope="module")
def settings(demo):
    return {"student": demo.student, "teacher": demo.teacher, "data": demo.one}


@pytest.fixture(scope="module")
def inputs(settings, tmp_path_factory):
    """Return what a loss is given for one video, with two answers to each of its four queries."""
    calls = []

    def record(inputs):
        calls.append(inputs)
        return inputs.student_log_probs[:, 0]

    train(**settings, out=tmp_path_factory.mktemp("run"), rollouts=2, teacher_loss=record)
    (inputs,) = calls
    return inputs


def test_a_users_forward_kl_trains_as_the_built_in_one_does(settings, write_plugins, cli, tmp_path):
    write_plugins(FORWARD_KL)
    job = flags(**settings, steps=2)

    cli("train", *job, "--teacher-loss", "forward-kl", "--out", "built-in")
    cli("train", *job, "--teacher-loss", "my_plugins:forward_kl", "--out", "custom")

    for name in ("loss", "grad_norm"):
        assert metrics(tmp_path / "custom", name) == metrics(tmp_path / "built-in", name)
    assert min(metrics(tmp_path / "custom", "loss")) > 0


def test_both_models_give_a_whole_distribution_for_each_token(inputs):
    token_count = len(inputs.token_ids)

    assert inputs.teacher_log_probs.shape == inputs.student_log_probs.shape
    for log_probs in (inputs.student_log_probs, inputs.teacher_log_probs):
        torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(token_count))


def test_only_the_students_scores_have_a_gradient(inputs):
    assert inputs.student_log_probs.requires_grad
    assert not inputs.teacher_log_probs.requires_grad


def test_the_tokens_with_an_answers_index_spell_its_text(inputs, demo):
    tokenizer = AutoTokenizer.from_pretrained(demo.student)

    assert set(inputs.answer_indices.tolist()) == set(range(8))
    for index, answer in enumerate(inputs.answers):
        token_ids = inputs.token_ids[inputs.answer_indices == index]
        assert tokenizer.decode(token_ids, skip_special_tokens=True) == answer.text


def test_each_answer_has_its_sample(inputs, demo):
    expected = [(sample.query, sample.spans) for sample in load_samples(demo.one)]

    samples = [(answer.sample.query, answer.sample.spans) for answer in inputs.answers]

    assert sorted(samples) == sorted(expected * 2)


def test_each_answer_has_its_iou_with_the_label(inputs):
    assert any(answer.iou for answer in inputs.answers)
    for answer in inputs.answers:
        spans = parse_spans(answer.text)
        assert answer.iou == (iou(spans[0], answer.sample.spans[0]) if spans else 0)


@pytest.mark.parametrize(
    ("sample", "text", "expected"),
    [
        (Sample("a", "x"), "0-2", None),
        (Sample("a", "x", verdict=TeacherVerdict(spans=(Span(0, 4),))), "0-2", 0.5),
        (Sample("a", "x", pseudo_label=()), "none", 1),
    ],
)
def test_without_a_label_the_iou_is_with_a_checked_answer_if_there_is_one(sample, text, expected):
    assert Answer(text, sample, 8, InputSpec(sets=True)).iou == expected


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda inputs: inputs.logits, "raised AttributeError"),
        (lambda student, teacher: student, "raised TypeError"),
        (lambda inputs: 0.5, "returned a float. It must return a tensor"),
        (lambda inputs: inputs.student_log_probs.mean(), r"returned the shape \(\) for \d+ tokens"),
        (lambda inputs: inputs.student_log_probs[:, :1], r"returned the shape \(\d+, 1\)"),
        (lambda inputs: inputs.teacher_log_probs[:, 0], "returned a loss with no gradient"),
        (lambda inputs: inputs.student_log_probs[:, 0] / 0, "returned a loss that is not finite"),
        (lambda inputs: inputs.student_log_probs.mul_(2)[:, 0], "changed student_log_probs"),
    ],
)
def test_a_loss_that_misbehaves_is_named(loss, message, settings, tmp_path):
    with pytest.raises(UserError, match=f"--teacher-loss .*<lambda> {message}"):
        train(**settings, out=tmp_path, teacher_loss=loss)


def test_a_module_that_fails_to_import_is_named_before_the_run_begins(
    settings, write_plugins, cli, tmp_path
):
    write_plugins("def forward_kl(:")

    result = cli("train", *flags(**settings, out="run", teacher_loss="my_plugins:forward_kl"))

    assert result.code == 2
    assert "--teacher-loss my_plugins:forward_kl cannot be loaded" in result.err
    assert not (tmp_path / "run").exists()
