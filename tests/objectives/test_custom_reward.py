"""`--reward` takes a user's own function, and gives it the arguments that it names."""

import helpers
import pytest
from helpers import flags, metrics

from video_opd import train
from video_opd.models.files import ModelFiles

REWARDS = """
WEIGHT = 2
built_in = dict


def overlap(spans, labels, spare=1):
    if not spans:
        return 0
    intersection = min(spans[0].end, labels[0].end) - max(spans[0].start, labels[0].start)
    union = max(spans[0].end, labels[0].end) - min(spans[0].start, labels[0].start)
    return max(0, intersection) / union


def everything(**arguments):
    return 1


def unknown_parameter(completions):
    return 1


def nothing(answer):
    return None


def not_a_number(answer):
    return float("nan")


def broken(answer):
    return 1 / 0
"""


@pytest.fixture
def run_grpo(cli, demo, write_plugins):
    """Return a function that trains for a step with a reward, which may be one of the above."""
    write_plugins(REWARDS)

    def run_grpo(reward, out="run", **settings):
        job = flags(student=demo.student, method="grpo", data=demo.one, out=out, **settings)
        return cli("train", *job, "--reward", reward)

    return run_grpo


def test_a_users_iou_trains_as_the_built_in_one_does(run_grpo, tmp_path):
    assert run_grpo("iou", out="built-in").code == 0
    assert run_grpo("my_plugins:overlap", out="custom").code == 0

    for name in ("reward", "grad_norm"):
        expected = metrics(tmp_path / "built-in", name)
        assert metrics(tmp_path / "custom", name) == pytest.approx(expected)


def test_a_lambda_is_a_reward_and_its_run_resumes(demo, tmp_path):
    settings = {"student": demo.student, "method": "grpo", "data": demo.one, "out": tmp_path}

    train(**settings, steps=1, reward=lambda duration: duration / 2)
    train(**settings, steps=2, reward=lambda duration: duration / 2)

    assert metrics(tmp_path, "reward") == [4, 4]


def test_a_reward_can_take_every_argument_and_needs_no_labels(demo, tmp_path):
    calls = []

    def record(**arguments):
        calls.append(arguments)
        return 1

    data = helpers.write_rows(tmp_path / "a.jsonl", [{"video": str(demo.video), "query": "square"}])
    train(student=demo.student, method="grpo", data=data, out=tmp_path / "run", reward=record)

    arguments = calls[0]
    assert len(calls) == 8
    assert isinstance(arguments.pop("answer"), str)
    assert isinstance(arguments.pop("spans"), list)
    assert arguments == {
        "labels": [],
        "absent": False,
        "query": "square",
        "video": str(demo.video),
        "duration": 8,
    }


def test_a_reward_that_takes_the_video_is_refused_with_random_windows(run_grpo):
    assert "how far --random-windows" in run_grpo("my_plugins:everything", random_windows=1).err


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("overlap", "package.module:function"),
        ("absent:overlap", "cannot be loaded: No module named 'absent'"),
        ("my_plugins:absent", "cannot be loaded: module 'my_plugins' has no attribute 'absent'"),
        ("my_plugins:WEIGHT", "is a int. Give a function"),
        ("my_plugins:unknown_parameter", "asks for 'completions'"),
        ("my_plugins:built_in", "does not name its parameters"),
    ],
)
def test_a_reward_that_cannot_be_called_is_named_before_any_weights_load(
    reward, message, run_grpo, monkeypatch
):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    result = run_grpo(reward)

    assert result.code == 2
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("my_plugins:nothing", "gave None for the answer"),
        ("my_plugins:not_a_number", "gave nan for the answer"),
        ("my_plugins:broken", "raised ZeroDivisionError"),
    ],
)
def test_a_reward_that_misbehaves_is_named(reward, message, run_grpo):
    result = run_grpo(reward)

    assert result.code == 2
    assert f"--reward {reward} {message}" in result.err.splitlines()[-1]
