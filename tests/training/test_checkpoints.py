"""When checkpoints are written, what they hold, and what happens to one that is damaged."""

import helpers
import pytest
import torch
from processes import finish
from tiny import weights
from training.runs import Run, assert_same_weights, train_in

from video_opd.utils.files import atomic, remove_temp_files


@pytest.fixture(scope="module")
def job(opd_job):
    return opd_job | {"steps": 4, "batch_size": 1, "save_every": 2}


@pytest.mark.parametrize(
    ("keep", "names"), [(2, ["step-2", "step-3"]), (0, ["step-1", "step-2", "step-3"])]
)
def test_checkpoints_come_with_time_and_old_ones_go(keep, names, demo, tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.training.trainer._SECONDS_BETWEEN_CHECKPOINTS", 0)
    job = {"student": demo.student, "method": "sft", "data": demo.one, "steps": 3}
    assert train_in(tmp_path / "run", job, keep_checkpoints=keep).checkpoint_names() == names


@pytest.fixture(scope="module")
def bf16_lora_job(job):
    return job | {"dtype": "bfloat16", "lora_rank": 2}


@pytest.fixture(scope="module")
def bf16_lora(bf16_lora_job, tmp_path_factory):
    """Return a run whose checkpoints spread their tensors over several files."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("video_opd.distributed.tensors._BYTES_A_FILE", 10_000)
        return train_in(tmp_path_factory.mktemp("bf16-lora") / "run", bf16_lora_job)


def test_a_bf16_lora_resumes_from_its_master_weights(bf16_lora, bf16_lora_job, tmp_path):
    stopped = bf16_lora.copy_to(tmp_path / "run", without=["summary.json", "step-4", "model"])
    resumed = train_in(stopped.out, bf16_lora_job)

    assert "Resuming after step 2." in resumed.log
    assert_same_weights(resumed.model, bf16_lora.model)


def test_a_checkpoint_holds_no_pickle(bf16_lora):
    suffixes = {path.suffix for path in bf16_lora.out.glob("checkpoints/*/state/*")}
    assert suffixes == {".safetensors", ".json"}


@pytest.mark.parametrize("name", ["files.json", "progress.json"])
def test_a_checkpoint_whose_records_are_damaged_is_passed_over(
    name, bf16_lora, bf16_lora_job, tmp_path
):
    stopped = bf16_lora.copy_to(tmp_path / "run", without=["summary.json", "model"])
    (stopped.checkpoint(4) / "state" / name).write_text("")

    resumed = train_in(stopped.out, bf16_lora_job)
    assert f"incomplete: state/{name} is" in resumed.log
    assert resumed.summary["steps"] == 4


@pytest.fixture(scope="module")
def sharded_job(job):
    return job | {"batch_size": 2, "shard_student": True, "workers": 0}


@pytest.fixture(scope="module")
def sharded(sharded_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded") / "run"
    finish("train", *helpers.flags(**sharded_job, out=out), ranks=2)
    return Run(out)


@pytest.mark.parametrize("has_file_list", [True, False])
def test_a_checkpoint_that_lost_a_shard_is_passed_over(
    has_file_list, sharded, sharded_job, tmp_path
):
    lost_files = ["summary.json", "model"]
    if not has_file_list:
        lost_files.append("files.json")
    stopped = sharded.copy_to(tmp_path / "run", without=lost_files)
    min(stopped.checkpoint(4).glob("state/shard*")).unlink()

    resumed = train_in(stopped.out, sharded_job)
    assert "step-4, which is incomplete" in resumed.log
    assert ("shard-00001" in resumed.log) == has_file_list
    assert "Resuming after step 2" in resumed.log
    assert "incomplete-step-4" in resumed.checkpoint_names()
    torch.testing.assert_close(weights(resumed.model), weights(sharded.model), atol=1e-4, rtol=0)


def test_a_kill_between_two_renames_loses_no_model(tmp_path):
    model = tmp_path / "model"
    with atomic(model) as scratch:
        scratch.mkdir()
        (scratch / "weights").write_text("old")

    # The old model has been moved aside, and the new one has not yet taken its place.
    model.rename(scratch.with_suffix(".old"))
    scratch.mkdir()

    remove_temp_files(tmp_path)
    assert sorted(tmp_path.rglob("*")) == [model, model / "weights"]
