"""A run carries out its plan and keeps it, and the trained model is scored as it was trained."""

import json

import helpers
import pytest
import yaml

from video_opd import dry_run, evaluate, score, train
from video_opd.demo.videos import make_footage
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def occurrences(tmp_path_factory):
    """A video of over two minutes, with a row for each time that red is shown."""
    folder = tmp_path_factory.mktemp("occurrences")
    red = make_footage(folder, "a.mp4", 130, {"red": 2}, seed=0, longest=4)[0]
    rows = [
        {"video": "a.mp4", "query": red["query"], "start": start, "end": end}
        for start, end in red["spans"]
    ]
    return helpers.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def job(demo, occurrences, tmp_path):
    return {
        "student": demo.teacher,
        "method": "sft",
        "data": occurrences,
        "out": tmp_path / "run",
        "steps": 1,
    }


def stored_spec(job):
    return json.loads((job["out"] / "model" / "video_opd.json").read_text())


def test_the_model_stores_the_planned_window_and_sets(job):
    train(**job)
    assert stored_spec(job)["window"] == 8
    assert stored_spec(job)["sets"]


def test_train_prints_the_plan(job, cli):
    assert "windows of 8 s" in cli("train", *helpers.flags(**job)).err


def test_the_dry_run_prints_the_plan(job, cli):
    assert "windows of 8 s" in cli("train", *helpers.flags(**job), "--dry-run").out


def test_a_resumed_run_keeps_its_own_plan(job):
    train(**job, window=16)
    assert dry_run(**job | {"steps": 2})["plan"]["window"] == 16
    train(**job | {"steps": 2})
    assert stored_spec(job)["window"] == 16


def test_a_resumed_run_refuses_another_window(job):
    train(**job)
    with pytest.raises(UserError, match="differs in window"):
        train(**job | {"steps": 2}, window=16)


def test_a_run_from_before_partial_labels_resumes_with_its_negatives(job):
    train(**job, exhaustive_labels=True, join_rows=False, sets=True, window=8)
    config = job["out"] / "config.yaml"
    settings = yaml.safe_load(config.read_text())
    del settings["exhaustive_labels"]
    config.write_text(yaml.safe_dump(settings))

    train(**job | {"steps": 2})
    first, second = helpers.read_rows(job["out"] / "metrics.jsonl")
    assert second["answers"] == first["answers"]
    assert "label_check" not in second


def test_eval_searches_with_the_models_window_and_joins_the_rows(footage, occurrences):
    scores = evaluate(footage.model, occurrences)
    assert scores["protocol"]["window"] == 8
    assert scores["samples"] == 1
    assert scores["events"]["recall"] == 100


def test_a_perfect_model_scores_100_on_a_row_for_each_occurrence(occurrences, tmp_path):
    rows = helpers.read_rows(occurrences)
    answer = {
        "video": "a.mp4",
        "query": rows[0]["query"],
        "spans": [[row["start"], row["end"]] for row in rows],
    }
    scores = score(helpers.write_rows(tmp_path / "predictions.jsonl", [answer]), data=occurrences)
    assert scores["miou"] == scores["set_iou"] == 100


@pytest.mark.parametrize("steps", [[1], [1, 2]], ids=["new", "resumed"])
def test_a_trained_teacher_keeps_its_frame_rate(steps, demo, tmp_path):
    rows = [
        row | {"video": str(demo.video), "end": row["start"] + 0.3}
        for row in helpers.read_rows(demo.one)
    ]
    job = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": helpers.write_rows(tmp_path / "a.jsonl", rows),
    }
    for count in steps:
        train(**job, steps=count, out=tmp_path / "run")

    resolved = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["resolved"]
    assert resolved["student"]["fps"] == 8
    assert resolved["teachers"][str(demo.teacher)]["fps"] == 2


def test_an_evaluation_resumes_with_its_own_window_and_rows(footage, occurrences, tmp_path):
    first = evaluate(
        footage.model, occurrences, out=tmp_path, window=0, join_rows=False, max_frames=4
    )
    assert evaluate(footage.model, occurrences, out=tmp_path, max_frames=4) == first
