"""A run carries out its plan and keeps it, and the trained model is scored as it was trained."""

import helpers
import pytest
import yaml
from training.runs import train_in

from video_opd import dry_run, evaluate, score
from video_opd.demo.videos import make_footage
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def occurrences(tmp_path_factory):
    """Return a file with a row for each time that red is shown in a video of over two minutes."""
    folder = tmp_path_factory.mktemp("occurrences")
    red = make_footage(folder, "a.mp4", 130, {"red": 2}, seed=0, longest=4)[0]

    rows = []
    for start, end in red["spans"]:
        rows.append({"video": "a.mp4", "query": red["query"], "start": start, "end": end})
    return helpers.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def job(demo, occurrences):
    return {"student": demo.teacher, "method": "sft", "data": occurrences, "steps": 1}


@pytest.fixture(scope="module")
def planned(job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("planned") / "run", job)


def test_the_model_stores_the_planned_window_and_sets(planned):
    assert planned.input_spec["window"] == 8
    assert planned.input_spec["sets"]


def test_train_logs_the_plan(planned):
    assert "windows of 8 s" in planned.log


def test_the_dry_run_prints_the_plan(job, cli):
    assert "windows of 8 s" in cli("train", *helpers.flags(**job), "--dry-run").out


def test_a_resumed_run_keeps_its_own_plan(job, tmp_path):
    out = tmp_path / "run"
    train_in(out, job, window=16)

    longer_job = job | {"steps": 2}
    assert dry_run(**longer_job, out=out)["plan"]["window"] == 16
    assert train_in(out, longer_job).input_spec["window"] == 16


def test_a_resumed_run_refuses_another_window(planned, job):
    with pytest.raises(UserError, match="differs in window"):
        train_in(planned.out, job, steps=2, window=16)


def test_a_run_of_format_version_1_resumes_with_its_negatives(job, tmp_path):
    as_in_version_1 = {"exhaustive_labels": True, "join_rows": False, "sets": True, "window": 8}
    run = train_in(tmp_path / "run", job, **as_in_version_1)
    settings = run.config | {"format_version": 1}
    del settings["exhaustive_labels"]
    (run.out / "config.yaml").write_text(yaml.safe_dump(settings))

    resumed = train_in(run.out, job, steps=2)
    answers_before, answers_after = resumed.metric("answers")
    assert answers_after == answers_before
    assert resumed.metric("label_check") == [None, None]


def test_a_trained_teacher_keeps_its_frame_rate_in_a_new_run_and_a_resumed_one(demo, tmp_path):
    # Events this brief make the plan raise the student's frame rate.
    rows = [row | {"end": row["start"] + 0.3} for row in helpers.read_rows(demo.one)]
    data = helpers.write_rows(tmp_path / "brief.jsonl", rows)
    job = {"student": demo.student, "teacher": demo.teacher, "data": data, "videos": demo.folder}

    for steps in (1, 2):
        resolved = train_in(tmp_path / "run", job, steps=steps).config["resolved"]
        assert resolved["student"]["fps"] == 8
        assert resolved["teachers"][str(demo.teacher)]["fps"] == 2


def test_eval_searches_with_the_models_window_and_joins_the_rows(footage, occurrences):
    scores = evaluate(footage.model, occurrences)
    assert scores["protocol"]["window"] == 8
    assert scores["samples"] == 1
    assert scores["events"]["recall"] == 100


def test_an_evaluation_resumes_with_its_own_window_and_rows(footage, occurrences, tmp_path):
    settings = {"out": tmp_path, "max_frames": 4}
    scores = evaluate(footage.model, occurrences, **settings, window=0, join_rows=False)
    assert evaluate(footage.model, occurrences, **settings) == scores


def test_a_perfect_model_scores_100_on_a_row_for_each_occurrence(occurrences, tmp_path):
    rows = helpers.read_rows(occurrences)
    spans = [[row["start"], row["end"]] for row in rows]
    prediction = {"video": "a.mp4", "query": rows[0]["query"], "spans": spans}

    scores = score(helpers.write_rows(tmp_path / "answers.jsonl", [prediction]), data=occurrences)
    assert scores["miou"] == 100
    assert scores["set_iou"] == 100
