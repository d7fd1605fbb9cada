"""Training on sets of spans, on long videos and on bare ones."""

import json
import shutil

import helpers
import pytest

from video_opd import load_samples, train
from video_opd.inference.model_set import ModelSet
from video_opd.training import step
from video_opd.utils.errors import UserError


def spec(run):
    return json.loads((run / "model" / "video_opd.json").read_text())


@pytest.fixture
def taught(monkeypatch):
    """The answers that are written for the student to learn."""
    texts, written = [], step._written

    def record(*arguments):
        reply = written(*arguments)
        texts.append(reply.text)
        return reply

    monkeypatch.setattr(step, "_written", record)
    return texts


@pytest.fixture
def sets(demo, tmp_path):
    rows = [
        {"query": "x", "spans": [[5, 6], [1, 2]]},
        {"query": "y", "spans": []},
        {"query": "z", "spans": [[3, 4]]},
    ]
    return helpers.write_rows(
        tmp_path / "sets.jsonl", [row | {"video": str(demo.video)} for row in rows]
    )


def test_labels_that_are_sets_are_taught_as_sets(demo, sets, taught, tmp_path):
    train(student=demo.student, method="sft", data=sets, out=tmp_path / "run", steps=1)
    assert set(taught) == {"1-2, 5-6", "none", "3-4"}
    assert spec(tmp_path / "run")["sets"]


def test_with_no_sets_only_a_first_span_teaches(demo, sets, taught, tmp_path, caplog):
    train(student=demo.student, method="sft", data=sets, sets=False, out=tmp_path / "run", steps=1)
    assert set(taught) == {"5-6", "3-4"}
    assert "Give --sets" in caplog.text
    assert "sets" not in spec(tmp_path / "run")


def test_rows_are_kept_apart_and_negatives_guessed_on_request(demo, taught, tmp_path, caplog):
    rows = [(demo.video, "x", 1, 2), (demo.video, "x", 5, 6), (demo.other_video, "y", 3, 4)]
    (data := tmp_path / "a.csv").write_text(
        "video,query,start,end\n" + "".join("{},{},{},{}\n".format(*r) for r in rows)
    )
    job = {"student": demo.student, "method": "sft", "data": data, "steps": 1}
    train(**job, sets=True, join_rows=False, out=tmp_path / "a")
    assert "--join-rows" in caplog.text and "will not learn to say none" in caplog.text
    taught.clear()
    train(**job, negatives=1, out=tmp_path / "b")
    assert sorted(taught) == ["1-2, 5-6", "3-4", "none", "none"]
    with pytest.raises(UserError, match="Add --sets"):
        train(**job, sets=False, negatives=1, out=tmp_path / "c")


@pytest.mark.parametrize(
    "method",
    [
        {"method": "grpo", "reward": "wasserstein"},
        {"method": "op-fkd"},
        {"method": "opd", "teacher_check": "label", "select": 2},
    ],
    ids=lambda each: each["method"],
)
def test_long_videos_are_cut_and_validated_as_sets(method, footage, tmp_path, monkeypatch):
    seen, load = [], ModelSet.load
    monkeypatch.setattr(
        ModelSet,
        "load",
        lambda self, samples, **how: seen.extend(samples) or load(self, samples, **how),
    )
    rows = [row | {"video": str(footage.a)} for row in helpers.read_rows(footage.data)[:2]]
    data, teacher = (
        helpers.write_rows(tmp_path / "a.jsonl", rows),
        {} if "reward" in method else {"teacher": footage.model},
    )
    summary = train(
        student=footage.model,
        **teacher,
        **method,
        data=data,
        val_data=data,
        out=tmp_path / "run",
        steps=1,
    )
    assert {sample.clip.length for sample in seen} == {8} and {
        sample.absent for sample in seen
    } == {True, False}
    assert summary["start"]["miou"] > 80 and spec(tmp_path / "run")["window"] == 8


def test_a_stopped_run_on_windows_goes_on_without_a_lost_video(
    footage, copy, tmp_path, monkeypatch
):
    folder, run = copy(footage.data.parent), tmp_path / "run"
    shutil.copy(folder / "videos" / "a.mp4", folder / "videos" / "c.mp4")
    rows = helpers.read_rows(footage.data)
    data = helpers.write_rows(
        folder / "three.jsonl", [rows[0], rows[6], rows[0] | {"video": "videos/c.mp4"}]
    )
    job = {
        "student": footage.model,
        "method": "sft",
        "data": data,
        "out": run,
        "batch_size": 4,
        "save_every": 1,
    }
    steps = train(**job)["steps"]
    for name in ("summary.json", f"checkpoints/step-{steps}/state/progress.json"):
        (run / name).unlink()
    (folder / "videos" / "day 2" / "b.mp4").unlink()
    assert train(**job)["steps"] == steps > 2


def test_select_cuts_as_train_does(footage, cli, tmp_path):
    job = [
        "--student",
        footage.model,
        "--data",
        footage.data,
        "--no-trpv",
        "--no-dbtp",
        "--count",
        20,
    ]
    job.append("--exhaustive-labels")
    assert cli("select", *job, "--out", tmp_path / "s.jsonl").code == 0
    assert {(s.clip.length, s.labelled) for s in load_samples(tmp_path / "s.jsonl")} == {(8, True)}


@pytest.mark.parametrize("method", ["opd", "sft"])
def test_bare_videos_are_labelled_once_and_trained_on(
    method, demo, footage, cli, tmp_path, monkeypatch
):
    (videos := tmp_path / "videos").mkdir()
    shutil.copy(demo.video, videos)
    run = tmp_path / "run"
    job = [
        "train",
        "--student",
        demo.student,
        "--teacher",
        footage.model,
        "--videos",
        videos,
        "--method",
        method,
    ]
    assert json.loads(cli(*job, "--dry-run", "--json").out)["steps"] == 1
    done = cli(*job, "--out", run, "--sets")
    assert done.code == 0 and done.err.count("Warning") == done.err.count("--negatives") == (
        method == "sft"
    )
    assert {(s.query, s.spans) for s in load_samples(run / "labels.jsonl")} == {
        (s.query, s.spans) for s in load_samples(demo.one)
    }
    assert helpers.read_rows(run / "metrics.jsonl")[0]["answers"] == 4
    monkeypatch.setattr(
        "video_opd.training.pseudo_labelling.label", lambda *_: pytest.fail("labelled again")
    )
    assert "nope.csv" in cli(*job, "--out", tmp_path / "early", "--val-data", "nope.csv").err
    assert "already finished" in cli(*job, "--out", run, "--sets").err
    assert "already holds files" in cli(*job, "--out", videos).err
    assert "--teacher" in cli(*job[:3], *job[5:], "--out", tmp_path / "other").err


def test_unsure_model_labels_are_left_out(demo, taught, tmp_path, caplog):
    marks = [("model:m", 0.9), ("model:m", 0.3), (None, 0.1), ("model:m", None)]
    rows = [
        {
            "video": str(demo.video),
            "query": f"q{at}",
            "start": at,
            "end": 8,
            "labelled_by": by,
            "confidence": sure,
        }
        for at, (by, sure) in enumerate(marks)
    ]
    job = {
        "student": demo.student,
        "method": "sft",
        "data": helpers.write_rows(tmp_path / "a.jsonl", rows),
    }
    train(**job, out=tmp_path / "a")
    assert sorted(taught) == ["0-8", "2-8", "3-8"] and "Leaving out 1 model-labelled" in caplog.text
    train(**job, out=tmp_path / "b", min_confidence=0)
    assert "1-8" in taught
