"""A run that cannot succeed stops early, with a message that names the cause or the remedy."""

import shutil
from unittest.mock import Mock

import helpers
import pytest
import tiny
import torch
from training.runs import train_in, without_labels

from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError
from video_opd.utils.files import lock_dir


@pytest.fixture
def run(opd_job, tmp_path):
    """Return a function that trains in the folder `run`, with some settings changed."""
    return lambda **changes: train_in(tmp_path / "run", opd_job, **changes)


class TestBeforeWeightsLoad:
    @pytest.fixture(autouse=True)
    def forbid_loading(self, monkeypatch):
        monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("Weights loaded."))

    @pytest.fixture
    def unlabelled(self, demo, tmp_path):
        rows = without_labels(helpers.read_rows(demo.train))
        return helpers.write_rows(tmp_path / "unlabelled.jsonl", rows)

    def test_missing_videos_are_counted(self, run, demo, tmp_path):
        with pytest.raises(UserError, match="6 of 6 videos were not found"):
            run(data=shutil.copy(demo.train, tmp_path), videos=None)

    def test_data_with_no_readable_video_is_refused(self, run, tmp_path):
        (tmp_path / "broken.mp4").touch()
        data = helpers.write_rows(tmp_path / "rows.jsonl", [{"video": "broken.mp4", "query": "x"}])
        with pytest.raises(UserError, match="cannot be read"):
            run(data=data)

    def test_missing_validation_data_is_named(self, run, tmp_path):
        with pytest.raises(UserError, match=r"absent\.jsonl"):
            run(val_data=tmp_path / "absent.jsonl")

    def test_validation_by_miou_needs_labels(self, run, unlabelled, demo):
        with pytest.raises(UserError, match="has no labels"):
            run(data=demo.test, val_data=unlabelled, val_metric="miou")

    def test_sft_needs_labels(self, run, unlabelled):
        with pytest.raises(UserError, match="needs labels"):
            run(data=unlabelled, method="sft", teacher=None)

    def test_a_missing_teacher_is_named(self, run, tmp_path):
        with pytest.raises(UserError, match="no model folder"):
            run(teacher=tmp_path / "absent")

    @pytest.mark.parametrize("names", [["notes.txt"], ["config.yaml", "metrics.jsonl"]], ids=str)
    def test_a_folder_with_other_files_is_left_alone(self, names, run, tmp_path):
        (tmp_path / "run").mkdir()
        paths = [tmp_path / "run" / name for name in names]
        for path in paths:
            path.write_text("mine")

        with pytest.raises(UserError, match="already holds files"):
            run()
        assert {path.read_text() for path in paths} == {"mine"}

    def test_a_running_jobs_folder_is_refused(self, run, tmp_path):
        with lock_dir(tmp_path / "run"), pytest.raises(UserError, match="Another job"):
            run()


def test_a_loss_that_is_not_finite_names_the_video_and_leaves_the_folder_usable(run, demo, copy):
    teacher = copy(demo.teacher)
    tiny.edit_network(teacher, lambda network: network.get_decoder().norm.weight.fill_(torch.nan))
    with pytest.raises(UserError, match=r"loss on videos/train-\d+\.mp4 in step 1 is not finite"):
        run(teacher=teacher)

    assert run(steps=1).model.is_dir()


def test_a_student_that_diverges_names_the_learning_rate(run):
    with pytest.raises(UserError, match=r"not finite.*--learning-rate"):
        run(learning_rate=1e20, steps=4)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        ("models.files.ModelFiles.load_weights", "smaller model"),
        ("backends.local.prefill", "Lower --video-tokens"),
        ("training.optimizer.Optimizer.step", "--lora-rank"),
    ],
)
def test_running_out_of_memory_names_the_remedy(function, remedy, run, monkeypatch):
    monkeypatch.setattr(f"video_opd.{function}", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UserError, match=remedy):
        run()
