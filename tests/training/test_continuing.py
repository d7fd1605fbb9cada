"""Runs that are made longer, that stop early, and that start from another run."""

import helpers
import pytest
import torch
from tiny import weights
from training.runs import assert_same_weights, train_in

from video_opd.utils.errors import UserError

NO_GAIN = 1e-12  # a learning rate at which no answer changes


@pytest.fixture(scope="module")
def job(demo):
    """Return a job of two steps an epoch, whose rate does not depend on the number of steps."""
    return {
        "student": demo.student,
        "data": demo.test,
        "method": "sft",
        "batch_size": 2,
        "schedule": "constant",
        "warmup": 0,
    }


@pytest.fixture(scope="module")
def lora_job(job, demo):
    return job | {"data": demo.one, "lora_rank": 4}


@pytest.fixture(scope="module")
def earlier(lora_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("earlier") / "run", lora_job, steps=2)


@pytest.fixture
def without_optimizer(earlier, tmp_path):
    """Return the finished run, after its only checkpoint has lost its tensors."""
    return earlier.copy_to(tmp_path / "damaged", without=["shard-*"])


@pytest.mark.parametrize(
    ("settings", "shorter", "longer"),
    [
        pytest.param({}, {"steps": 3}, {"steps": 5}, id="more steps"),
        pytest.param({"lora_rank": 4}, {}, {"steps": 3}, id="steps after an epoch, LoRA"),
        pytest.param({"dtype": "bfloat16"}, {}, {"epochs": 2}, id="more epochs, bf16"),
    ],
)
def test_a_finished_run_made_longer_is_the_longer_run(settings, shorter, longer, job, tmp_path):
    job = job | settings
    train_in(tmp_path / "extended", job, **shorter)
    extended = train_in(tmp_path / "extended", job, **longer)
    unbroken = train_in(tmp_path / "unbroken", job, **longer)

    assert extended.summary["steps"] == unbroken.summary["steps"]
    assert extended.metric("loss") == unbroken.metric("loss")
    assert_same_weights(extended.model, unbroken.model)
    with pytest.raises(UserError, match="differs in"):
        train_in(extended.out, job, **shorter)


def test_the_last_round_takes_the_added_steps(job, tmp_path):
    job = job | {"select": 4, "rounds": 2, "trpv": False, "dbtp": False}
    train_in(tmp_path / "run", job, steps=2)
    assert train_in(tmp_path / "run", job, steps=5).metric("round") == [1, 2, 2, 2, 2]


def test_a_new_run_takes_the_weights_the_optimizer_and_the_settings(
    earlier, lora_job, demo, cli, tmp_path
):
    flags = helpers.flags(continue_from=earlier.out, data=demo.one, steps=2, out=tmp_path / "next")
    result = cli("train", *flags)
    assert result.code == 0, result.err

    unbroken = train_in(tmp_path / "unbroken", lora_job, steps=4)
    torch.testing.assert_close(weights(tmp_path / "next" / "model"), weights(unbroken.model))


def test_a_chain_of_runs_inherits_the_batch_size_but_not_the_steps(earlier, demo, tmp_path):
    second = train_in(tmp_path / "second", {"continue_from": earlier.out}, data=demo.one, steps=1)
    third = train_in(tmp_path / "third", {"continue_from": second.out}, data=demo.train)
    assert third.metric("videos") == [2, 2, 2]


def test_a_new_run_cannot_change_the_lora_rank(earlier, demo, tmp_path):
    with pytest.raises(UserError, match="lora_rank must be"):
        train_in(tmp_path / "run", {"continue_from": earlier.out}, data=demo.one, lora_rank=8)


def test_a_new_run_cannot_change_the_student(earlier, demo, tmp_path):
    job = {"continue_from": earlier.out, "data": demo.one}
    with pytest.raises(UserError, match="student must be"):
        train_in(tmp_path / "run", job, student=demo.teacher)


def test_a_folder_with_no_run_cannot_be_continued(job, tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        train_in(tmp_path / "run", job, continue_from=tmp_path / "typo")


def test_without_its_last_checkpoint_a_run_is_not_made_longer(without_optimizer, lora_job):
    summary = without_optimizer.summary
    with pytest.raises(UserError, match=r"no whole checkpoint of its last step.* --student"):
        train_in(without_optimizer.out, lora_job, steps=3)

    run = train_in(without_optimizer.out, lora_job, steps=2)
    assert "already finished" in run.log
    assert run.summary == summary


def test_without_its_last_checkpoint_a_run_is_not_continued(without_optimizer, lora_job, tmp_path):
    with pytest.raises(UserError, match=r"no whole checkpoint of its last step.* --student"):
        train_in(tmp_path / "next", lora_job, continue_from=without_optimizer.out)


def test_a_new_run_has_its_own_videos_and_its_own_scores(demo, tmp_path):
    def student_ious(run):
        chosen = helpers.read_rows(run.out / "selections" / "round-1.jsonl")[:2]
        return [row["student_iou"] for row in chosen]

    # This rate ruins the student, so scores that were cached for its start would be too high.
    job = {"student": demo.student, "teacher": demo.teacher, "select": 2, "learning_rate": 0.1}
    first = train_in(tmp_path / "first", job, data=demo.one, videos=demo.folder, steps=1)
    second = train_in(tmp_path / "second", {"continue_from": first.out}, data=demo.one)

    assert max(student_ious(second)) < max(student_ious(first))
    assert second.config["videos"] is None


@pytest.fixture(scope="module")
def stagnant_job(job, demo, tmp_path_factory):
    rows = helpers.read_rows(demo.train)[:4]
    held_out = helpers.write_rows(tmp_path_factory.mktemp("held-out") / "rows.jsonl", rows)
    validation = {"val_data": held_out, "videos": demo.folder, "val_every": 2, "patience": 2}
    return job | validation | {"learning_rate": NO_GAIN, "steps": 12}


@pytest.fixture(scope="module")
def stopped_early(stagnant_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("stagnant") / "run", stagnant_job)


def test_patience_stops_a_run_that_no_longer_gains(stopped_early):
    assert stopped_early.summary["steps"] == 6
    assert stopped_early.summary["stopped_early"]
    assert stopped_early.summary["best"]["step"] == 0


def test_a_run_that_stopped_early_stays_finished(stopped_early, stagnant_job):
    summary = stopped_early.summary
    assert train_in(stopped_early.out, stagnant_job).summary == summary


def test_more_patience_resumes_a_run_that_stopped_early(stopped_early, stagnant_job, tmp_path):
    out = stopped_early.copy_to(tmp_path / "run").out
    summary = train_in(out, stagnant_job, patience=3).summary

    assert summary["steps"] == 12
    assert summary["stopped_early"]
    assert summary["best"]["step"] == 0


def test_patience_needs_validation(job, tmp_path):
    with pytest.raises(UserError, match="'patience' does nothing without --val-data"):
        train_in(tmp_path / "run", job, patience=2)


def test_a_stopped_run_may_get_fewer_steps_but_not_fewer_than_it_took(job, demo, tmp_path):
    def interrupt(metrics):
        raise KeyboardInterrupt

    out = tmp_path / "run"
    job = job | {"val_data": demo.another, "val_every": 1, "patience": 1, "learning_rate": NO_GAIN}
    assert train_in(out, job, steps=5).summary["steps"] == 2
    with pytest.raises(KeyboardInterrupt):
        train_in(out, job, steps=1000, on_step=interrupt)

    with pytest.raises(UserError, match="differs in steps"):
        train_in(out, job, steps=1)
    assert train_in(out, job, steps=9).summary["steps"] == 3
