"""The scripts in examples/ run as their docstrings say, on the demo's models."""

import ast
import re
import runpy
import sys
from pathlib import Path

import helpers
import pytest

import video_opd

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs a script for two steps into run/, and returns what it printed."""

    def run_example(name, *arguments, **settings):
        flags = helpers.flags(**settings, out=tmp_path / "run", steps=2)
        monkeypatch.setattr(sys, "argv", [name, *flags, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_what_the_package_exports(script):
    source = script.read_text()

    assert "from video_opd" not in source
    assert set(re.findall(r"\bvideo_opd\.(\w+)", source)) <= set(video_opd.__all__)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_says_how_to_run_it(script):
    assert f"python examples/{script.name}" in ast.get_docstring(ast.parse(script.read_text()))


def test_the_span_aware_loss_is_the_reverse_kl_with_less_weight_on_right_answers(
    run_example, demo, tmp_path
):
    settings = {"student": demo.student, "teacher": demo.teacher, "data": demo.test}

    run_example("span_aware_loss.py", **settings)
    video_opd.train(**settings, out=tmp_path / "plain", steps=1)

    # Both runs sample the same answers in their first step.
    weighted_losses = helpers.metrics(tmp_path / "run", "loss")
    (plain_loss,) = helpers.metrics(tmp_path / "plain", "loss")
    assert len(weighted_losses) == 2
    assert 0.1 * plain_loss < weighted_losses[0] < 0.99 * plain_loss


def test_the_sampler_trains_on_one_query_from_each_video(run_example, demo, tmp_path):
    settings = {"student": demo.student, "teacher": demo.teacher, "data": demo.test}

    run_example("one_query_per_video.py", **settings, count=6)

    rows = helpers.read_rows(tmp_path / "run" / "selections" / "round-1.jsonl")
    all_videos = {row["video"] for row in helpers.read_rows(demo.test)}
    assert sorted(row["video"] for row in rows) == sorted(all_videos)
    assert helpers.metrics(tmp_path / "run", "answers") == [4, 4]


def test_the_api_example_trains_evaluates_and_searches(run_example, footage, demo, tmp_path):
    settings = {"student": footage.model, "data": demo.test, "test_data": demo.one}

    printed = run_example(
        "train_and_search.py", "the red square", "the white square", **settings, video=footage.a
    )

    assert "step 2: loss" in printed
    assert "mIoU: " in printed
    assert (tmp_path / "run" / "report.html").exists()
    assert len(re.findall(r"the red square: [\d.]+ to", printed)) == len(footage.truth["a", "red"])
    assert "the white square: not found" in printed
