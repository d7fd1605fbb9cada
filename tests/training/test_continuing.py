"""Runs that are made longer, that stop early, and that start from another."""

import helpers
import pytest
import torch
from helpers import flags, metrics
from tiny import weights

from video_opd import train
from video_opd.utils.errors import UserError


@pytest.fixture
def steady(demo):
    """Its rate does not depend on the number of steps."""
    how = {"method": "sft", "batch_size": 2, "schedule": "constant", "warmup": 0}
    return {"student": demo.student, "data": demo.test, **how}


@pytest.mark.parametrize(
    ("first", "then", "more"),
    [
        ({"steps": 3}, {"steps": 5}, {}),
        ({}, {"steps": 3}, {"lora_rank": 4}),
        ({}, {"epochs": 2}, {"dtype": "bfloat16"}),
    ],
)
def test_a_finished_run_made_longer_is_the_longer_run(first, then, more, steady, tmp_path):
    train(**steady, **more, **first, out=tmp_path / "a")
    longer, whole = (train(**steady, **more, **then, out=tmp_path / name) for name in "ab")
    assert longer["steps"] == whole["steps"] and metrics(tmp_path / "a", "loss") == metrics(
        tmp_path / "b", "loss"
    )
    torch.testing.assert_close(
        weights(tmp_path / "a" / "model"), weights(tmp_path / "b" / "model"), rtol=0, atol=0
    )
    with pytest.raises(UserError, match="differs in"):
        train(**steady, **more, **first, out=tmp_path / "a")


def test_the_last_round_takes_the_added_steps(steady, tmp_path):
    rounds = {"select": 4, "rounds": 2, "trpv": False, "dbtp": False, "out": tmp_path}
    for steps in (2, 5):
        train(**steady, **rounds, steps=steps)
    assert metrics(tmp_path, "round") == [1, 2, 2, 2, 2]


def test_a_new_run_starts_with_the_weights_the_optimizer_and_the_settings(
    steady, demo, cli, tmp_path
):
    steady |= {"data": demo.one, "lora_rank": 4}
    train(**steady, steps=2, out=tmp_path / "first")
    train(**steady, steps=4, out=tmp_path / "whole")
    done = cli(
        "train",
        *flags(continue_from=tmp_path / "first", data=demo.one, steps=2, out=tmp_path / "next"),
    )
    assert done.code == 0, done.err
    torch.testing.assert_close(
        weights(tmp_path / "next" / "model"), weights(tmp_path / "whole" / "model")
    )
    assert (
        train(continue_from=tmp_path / "next", data=demo.train, out=tmp_path / "other")["steps"]
        == 3
    )
    for change, message in [
        ({"lora_rank": 8}, "lora_rank must be"),
        ({"student": demo.teacher}, "student must be"),
    ]:
        with pytest.raises(UserError, match=message):
            train(
                continue_from=tmp_path / "first", data=demo.one, out=tmp_path / "refused", **change
            )


def test_without_its_last_checkpoint_a_run_stays_as_it_is(steady, tmp_path):
    summary = train(**steady, steps=1, out=(run := tmp_path / "run"))
    next((run / "checkpoints").glob("*/state/*.safetensors")).unlink()
    for how in ({"out": run}, {"continue_from": run, "out": tmp_path / "next"}):
        with pytest.raises(UserError, match=r"no whole checkpoint of its last step.* --student"):
            train(**steady, steps=2, **how)
    assert train(**steady, steps=1, out=run) == summary
    with pytest.raises(UserError, match="holds no run"):
        train(**steady, continue_from=tmp_path / "typo", out=tmp_path / "next")


def test_patience_stops_a_run_that_no_longer_gains_and_more_lets_it_go_on(steady, demo, tmp_path):
    held_out = helpers.write_rows(demo.folder / "held-out.jsonl", helpers.read_rows(demo.train)[:4])
    how = steady | {
        "val_data": held_out,
        "val_every": 2,
        "learning_rate": 1e-12,
        "steps": 12,
        "out": tmp_path,
    }
    for patience, steps in ((2, 6), (2, 6), (3, 12)):
        summary = train(**how, patience=patience)
        assert (summary["steps"], summary["best"]["step"], summary["stopped_early"]) == (
            steps,
            0,
            True,
        )
    with pytest.raises(UserError, match="'patience' does nothing without --val-data"):
        train(**steady, patience=2, out=tmp_path)


def test_a_longer_run_that_is_stopped_goes_on_or_ends_sooner(steady, demo, tmp_path):
    def stop(step):
        raise KeyboardInterrupt

    how = steady | {
        "val_data": demo.one,
        "val_every": 1,
        "patience": 1,
        "learning_rate": 1e-12,
        "out": tmp_path,
    }
    assert train(**how, steps=5)["steps"] == 2
    with pytest.raises(KeyboardInterrupt):
        train(**how, steps=1000, on_step=stop)
    with pytest.raises(UserError, match="differs in steps"):
        train(**how, steps=1)
    assert train(**how, steps=9)["steps"] == 3


def test_a_continued_run_has_its_own_videos_and_its_own_scores(demo, tmp_path):
    job = {
        "student": demo.student,
        "teacher": demo.teacher,
        "select": 2,
        "steps": 1,
        "learning_rate": 0.1,
    }
    train(**job, data=demo.one, videos=demo.folder, out=tmp_path / "a")
    train(continue_from=tmp_path / "a", data=demo.one, out=tmp_path / "b")
    first, second = (
        [r["student_iou"] for r in helpers.read_rows(tmp_path / n / "selections/round-1.jsonl")[:2]]
        for n in "ab"
    )
    assert (
        max(second) < max(first) and "videos: null" in (tmp_path / "b" / "config.yaml").read_text()
    )
