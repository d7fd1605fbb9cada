"""If no step beats the start, the run says so and its model is the start."""

import json
from dataclasses import replace

import helpers
import pytest
import tiny
import torch

from video_opd import TrainConfig, train, write_report
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.training.validation import Validation


@pytest.fixture(scope="module")
def harmful(demo, tmp_path_factory):
    """Settings that teach the demo's teacher one span for every query."""
    rows = [row | {"start": 0, "end": 8} for row in helpers.read_rows(demo.train)]
    data = helpers.write_rows(tmp_path_factory.mktemp("harmful") / "rows.jsonl", rows)
    job = {
        "student": demo.teacher,
        "method": "sft",
        "data": data,
        "videos": demo.folder,
        "val_data": demo.test,
    }
    return job | {"steps": 4, "val_every": 4, "batch_size": 2, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def ruined(harmful, tmp_path_factory):
    out = tmp_path_factory.mktemp("ruined")
    train(**harmful, out=out)
    return out


def assert_same_weights(first, second):
    torch.testing.assert_close(
        tiny.weights(first), tiny.weights(second), atol=0, rtol=0, check_dtype=False
    )


def validation_of(samples, demo, sets):
    samples = [replace(sample, path=demo.video) for sample in samples]
    return Validation(samples, TrainConfig(student="s", method="sft", data="d", out="o"), sets)


def test_the_model_has_the_starting_weights(ruined, demo):
    assert_same_weights(ruined / "model", demo.teacher)


def test_the_summary_names_the_start_as_the_best(ruined):
    summary = json.loads((ruined / "summary.json").read_text())
    assert summary["best"] == summary["start"]


def test_the_command_says_so_beside_both_baselines(ruined, harmful, cli):
    printed = cli("train", *helpers.flags(**harmful, out=ruined)).out
    assert "so the model is the start" in printed
    assert "always none" in printed
    assert "always the same span" in printed


def test_the_report_says_so_beside_both_baselines(ruined):
    page = write_report(ruined).read_text()
    assert "No. No step beat both the start and the baselines" in page
    assert page.count("(baseline)") == 2


def test_a_lora_run_keeps_the_start_with_no_adapter(harmful, demo, tmp_path):
    train(**harmful, lora_rank=4, out=tmp_path)
    assert_same_weights(tmp_path / "model", demo.teacher)
    assert not (tmp_path / "model" / "adapter").exists()


def test_a_continued_run_keeps_the_checkpoint_that_it_started_from(harmful, demo, tmp_path):
    train(student=demo.teacher, method="sft", data=demo.train, steps=1, out=tmp_path / "first")
    train(**harmful, continue_from=tmp_path / "first", out=tmp_path / "second")
    assert_same_weights(tmp_path / "second" / "model", tmp_path / "first" / "model")


def test_always_none_does_not_beat_a_model_with_a_lower_mean(demo):
    samples = [
        Sample("a.mp4", "x", (Span(1, 2),)),
        *(Sample("a.mp4", query, absent=True) for query in "abcde"),
    ]
    validation = validation_of(samples, demo, sets=True)
    always_none = validation.scores({"a.mp4": {"iou": 5, "nones": 5}})
    looking = validation.scores({"a.mp4": {"iou": 2.9, "nones": 2}})

    assert always_none["miou"] > looking["miou"]
    assert not validation.beats(always_none, looking)


def test_always_the_same_span_does_not_beat_even_a_model_that_scores_nothing(demo):
    validation = validation_of(
        [Sample("a.mp4", "x", (Span(start, 8),)) for start in range(4)], demo, sets=False
    )
    assert not validation.beats(validation.baselines["same_span"], {"miou": 0.0})


def test_a_model_that_never_says_none_is_judged_by_its_events(demo):
    samples = [
        Sample("a.mp4", "x", (Span(1, 2),)),
        *(Sample("a.mp4", query, absent=True) for query in "abcde"),
    ]
    validation = validation_of(samples, demo, sets=True)
    good, poor = (validation.scores({"a.mp4": {"iou": iou, "nones": 0}}) for iou in (0.9, 0.1))
    assert validation.beats(good, poor)


def test_the_start_is_measured_and_kept_at_its_own_frame_rate(harmful, ruined, demo, tmp_path):
    brief = helpers.write_rows(
        tmp_path / "brief.jsonl",
        [row | {"end": row["start"] + 0.3} for row in helpers.read_rows(demo.one)],
    )
    summary = train(**harmful | {"data": brief, "steps": 1}, out=tmp_path / "run")

    assert "fps: 8.0" in (tmp_path / "run" / "config.yaml").read_text()
    assert summary["start"] == json.loads((ruined / "summary.json").read_text())["start"]
    assert json.loads((tmp_path / "run" / "model" / "video_opd.json").read_text())["fps"] == 2
