"""Training on a folder of videos alone: the teacher labels them first, and only once."""

import json
import shutil

import helpers
import pytest
from training.runs import train_in

from video_opd import load_samples
from video_opd.utils.files import lock_dir


@pytest.fixture
def videos(demo, tmp_path):
    """Return a folder with one video."""
    folder = tmp_path / "videos"
    folder.mkdir()
    shutil.copy(demo.video, folder)
    return folder


@pytest.fixture(params=["opd", "sft"])
def job(request, videos, demo, footage):
    return {
        "student": demo.student,
        "teacher": footage.model,
        "videos": videos,
        "method": request.param,
        "sets": True,
    }


@pytest.fixture
def train(job, cli):
    """Return a function that runs the job on the command line, with some settings changed."""
    return lambda **changes: cli("train", *helpers.flags(**job | changes))


def forbid_labelling(monkeypatch):
    target = "video_opd.training.pseudo_labelling.run_labelling"
    monkeypatch.setattr(target, lambda *_: pytest.fail("The videos were labelled."))


def labels_in(data):
    return {(sample.query, sample.spans) for sample in load_samples(data)}


def test_the_videos_are_labelled_once_and_trained_on(train, job, demo, tmp_path, monkeypatch):
    out = tmp_path / "run"
    result = train(out=out)
    assert result.code == 0, result.err
    assert labels_in(out / "labels.jsonl") == labels_in(demo.one)
    assert helpers.metrics(out, "answers") == [4]

    # Only sft has reason to warn, since it has neither a label nor a teacher that says none.
    warning_count = 1 if job["method"] == "sft" else 0
    assert result.err.count("Warning") == warning_count
    assert result.err.count("--negatives") == warning_count

    forbid_labelling(monkeypatch)
    assert "already finished" in train(out=out).err


def test_mixed_selects_in_rounds_from_the_generated_labels(videos, demo, footage, tmp_path):
    job = {"student": demo.student, "teacher": footage.model, "method": "mixed", "videos": videos}
    run = train_in(tmp_path / "run", job, select=2, rounds=2, steps=2)
    assert run.metric("round") == [1, 2]


class TestBeforeLabelling:
    @pytest.fixture(autouse=True)
    def without_labelling(self, monkeypatch):
        forbid_labelling(monkeypatch)

    def test_the_dry_run_counts_the_steps(self, train):
        assert json.loads(train(dry_run=True, json=True).out)["steps"] == 1

    def test_the_dry_run_can_select_more_samples_than_it_has_stand_ins(self, train):
        result = train(method="mixed", select=3, rounds=2, sets=None, dry_run=True, json=True)
        assert json.loads(result.out)["steps"] == 2

    def test_missing_validation_data_is_named(self, train, tmp_path):
        assert "absent.csv" in train(out=tmp_path / "run", val_data="absent.csv").err

    def test_a_folder_with_other_files_is_refused(self, train, videos):
        assert "already holds files" in train(out=videos).err

    def test_a_teacher_is_asked_for(self, train, tmp_path):
        assert "--teacher" in train(out=tmp_path / "run", teacher=None).err

    def test_a_folder_that_another_job_is_writing_to_is_refused(self, train, tmp_path):
        with lock_dir(tmp_path / "run"):
            assert "Another job" in train(out=tmp_path / "run").err
