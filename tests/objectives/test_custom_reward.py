import sys

import helpers
import pytest
from helpers import flags, metrics
from video_opd.objectives.own_reward import _load

from video_opd.models.files import ModelFiles

REWARDS = """
def overlap(spans, labels, spare=1):
    (a, b), (c, d) = spans[0] if spans else (0, 0), labels[0]
    return max(0, min(b, d) - max(a, c)) / (max(b, d) - min(a, c))
def everything(**given): return len(given) + given["duration"] + ("square" in given["query"])
def strange(completions): return 1
def nothing(answer): return None
def broken(answer): return 1 / 0
"""


@pytest.fixture
def run(cli, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    job = flags(student=demo.student, method="grpo", videos=demo.folder)
    yield lambda reward, data=demo.one: cli(
        "train", *job, "--data", data, "--reward", reward, "--out", reward[-3:]
    )
    sys.modules.pop("my_rewards", None)
    _load.cache_clear()


def test_a_plain_function_gets_what_it_names_and_needs_no_labels(run, demo, tmp_path):
    assert (run("iou").code, run("my_rewards:overlap").code) == (0, 0)
    for name in ("reward", "grad_norm"):
        assert metrics(tmp_path / "lap", name) == pytest.approx(metrics(tmp_path / "iou", name))
    run(
        "my_rewards:everything",
        helpers.write_rows(tmp_path / "a.jsonl", [{"video": str(demo.video), "query": "square"}]),
    )
    assert metrics(tmp_path / "ing", "reward") == [7 + 8 + 1]


def test_a_reward_that_knows_its_video_gets_no_moved_times(run, cli, demo):
    job = flags(student=demo.student, method="grpo", data=demo.one, random_windows=1, out="o")
    assert "how far --random-windows" in cli("train", *job, "--reward", "my_rewards:everything").err


@pytest.mark.parametrize(
    ("reward", "message", "early"),
    [
        ("overlap", "package.module:function", True),
        ("absent:overlap", "cannot be loaded: No module named 'absent'", True),
        ("my_rewards:strange", "asks for 'completions'", True),
        ("my_rewards:nothing", "gave None for the answer", False),
        ("my_rewards:broken", "raised ZeroDivisionError", False),
    ],
)
def test_a_faulty_reward_is_named(reward, message, early, run, monkeypatch):
    if early:
        monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    done = run(reward)
    assert done.code == 2 and message in done.err.splitlines()[-1]
