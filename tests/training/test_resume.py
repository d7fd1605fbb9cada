"""Real processes, really killed, and then the same command again."""

import errno
import json
import re
import shutil
from signal import SIGINT, SIGKILL, SIGTERM

import helpers
import pytest
import tiny
import torch
from helpers import flags, metrics
from processes import finish, launch
from tiny import weights

from video_opd import Grounder, train
from video_opd.utils.errors import UserError
from video_opd.utils.files import atomic, lock_dir, remove_temp_files


@pytest.fixture(scope="module")
def settings(demo):
    """Two rounds of two epochs of two steps, with validation."""
    basics = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.test,
        "val_data": demo.one,
        "device": "cpu",
    }
    choice = {"select": 12, "rounds": 2, "teacher_predictions": 1}
    return (
        basics
        | choice
        | {"steps": 8, "batch_size": 2, "val_every": 3, "save_every": 2, "workers": 1}
    )


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    train(**settings, out=out)
    return out


def assert_same_run(out, unbroken):
    for folder in ("model", "checkpoints/step-8"):
        torch.testing.assert_close(
            weights(out / folder), weights(unbroken / folder), atol=0, rtol=0
        )
    for name in ("step", "loss", "learning_rate", "val_miou", "round"):
        assert metrics(out, name) == metrics(unbroken, name)
    for file in ("round-1.jsonl", "round-2.jsonl"):
        assert (out / "selections" / file).read_text() == (
            unbroken / "selections" / file
        ).read_text()
    assert (
        len(
            {
                json.dumps(json.loads((run / "summary.json").read_text())["best"])
                for run in (out, unbroken)
            }
        )
        == 1
    )
    assert not [*out.rglob("*.part"), *out.rglob("*.old")]


def goes_on_after(done):
    return int(step[1]) if (step := re.search(r"Going on after step (\d+)", done.err)) else None


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(settings, unbroken, tmp_path):
    job = ["train", *flags(**settings, out=tmp_path / "run")]
    for moment, function, call, start, selects in [
        ("in the first selection", "curriculum.scoring.Scorer._measure", 3, None, False),
        ("before any checkpoint", "training.loop.learn", 3, None, True),
        ("at an epoch's end", "training.loop.learn", 5, None, True),
        ("in mid step", "training.loop.learn", 4, 2, False),
        ("at a round's end", "training.rounds.choose", 1, 2, False),
        ("in mid save", "formats.TRAIN_STATE.write", 2, 4, True),
        (
            "in validation",
            "training.validation.Validation._sums",
            1,
            4,
            False,
        ),  # a finished selection is kept
        ("before the summary", "formats.RUN_SUMMARY.write", 1, 6, False),
    ]:
        killed = launch(*job, fault=(function, call, SIGKILL))
        assert (killed.codes, goes_on_after(killed), "Chose" in killed.err) == (
            [-9],
            start,
            selects,
        ), moment
    assert goes_on_after(finish(*job)) == 8
    assert_same_run(tmp_path / "run", unbroken)


def test_a_signal_saves_the_last_whole_step_and_loses_no_validation(
    settings, unbroken, tmp_path, demo
):
    out = tmp_path / "run"
    for fault, code, saved, logged in [
        (("training.loop.learn", 3, SIGTERM), 143, 1, [1]),
        (("training.loop.train_step", 2, SIGINT), 130, 2, [1, 2]),
        (("training.validation.Validation.measure", 1, SIGTERM), 143, 3, [1, 2]),
    ]:
        stopped = launch("train", *flags(**settings | {"save_every": None}, out=out), fault=fault)
        assert (
            stopped.codes == [code]
            and "Traceback" not in stopped.err
            and "after this video" in stopped.err
        )
        checkpoint = max((out / "checkpoints").iterdir())
        assert (checkpoint.name, metrics(out, "step")) == (f"step-{saved}", logged)
    assert Grounder(checkpoint).ground(demo.video, "the red square")[0].spans
    during_the_last_save = launch(
        "train", *flags(**settings, out=out), fault=("training.loop.Loop._finish", 1, SIGTERM)
    )
    assert during_the_last_save.codes == [143]
    assert_same_run(out, unbroken)


def test_the_summary_names_the_model_that_is_there(settings, unbroken, tmp_path):
    """As on a GPU, the steps that are done again turn out worse than they first did."""
    out = shutil.copytree(
        unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json", "step-8")
    )
    best, sums = (
        {"step": 7, "miou": 100.0, "kl": 0.0},
        {"videos/test-0000.mp4": {"iou": 4, "kl": 0, "answers": 4}},
    )
    helpers.edit_json(out / "validation" / "best.json", **best, videos=sums)
    assert train(**settings, out=out)["best"] == best


def test_another_tools_folder_is_left_alone(settings, tmp_path):
    for name in ("config.yaml", "metrics.jsonl"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="already holds files"):
        train(**settings, out=tmp_path)


def test_bf16_and_lora_go_on_from_their_master_weights(demo, tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.distributed.tensors._BYTES_A_FILE", 10_000)
    settings = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.test,
        "device": "cpu",
    }
    settings |= {"dtype": "bfloat16", "lora_rank": 2, "steps": 4, "batch_size": 1, "save_every": 2}
    train(**settings, out=tmp_path / "a")
    shutil.copytree(
        tmp_path / "a",
        tmp_path / "b",
        ignore=shutil.ignore_patterns("summary.json", "step-4", "model"),
    )
    train(**settings, out=tmp_path / "b")
    torch.testing.assert_close(
        *(weights(tmp_path / name / "model") for name in "ab"), atol=0, rtol=0
    )
    assert {path.suffix for path in (tmp_path / "b").glob("checkpoints/*/state/*")} == {
        ".safetensors",
        ".json",
    }


def test_a_killed_evaluation_and_selection_go_on(demo, tmp_path, cli):
    evaluation = ["eval", "--model", demo.student, "--data", demo.test, "--json", "--out"]
    assert launch(
        *evaluation, tmp_path / "a", fault=("inference.consistency.answer", 3, SIGKILL)
    ).codes == [-9]
    again = cli(*evaluation, tmp_path / "a")
    assert "8 of 16 answers" in again.err and again.out == cli(*evaluation, tmp_path / "b").out
    selection = [
        "select",
        *flags(student=demo.student, teacher=demo.teacher, data=demo.test, count=3),
        "--json",
        "--out",
    ]
    assert launch(
        *selection, tmp_path / "c" / "x", fault=("curriculum.scoring.Scorer._measure", 3, SIGKILL)
    ).codes == [-9]
    reports = [json.loads(cli(*selection, tmp_path / name / "x").out) for name in "cd"]
    assert [report["student_passes"] for report in reports] == [2, 4]
    assert (tmp_path / "c" / "x").read_text() == (tmp_path / "d" / "x").read_text()


def test_the_last_good_checkpoint_survives_a_full_disk_no_memory_and_a_nan(
    settings, unbroken, tmp_path
):
    for fault, message in [
        (
            ("formats.TRAIN_STATE.write", 2, OSError(errno.ENOSPC, "No space left on device")),
            "Make room",
        ),
        (("training.loop.learn", 3, torch.OutOfMemoryError()), ".mp4. Lower --video-tokens"),
        (("training.loop.learn", 3, {"loss": float("nan")}), ".mp4 in step 4 is not finite"),
    ]:
        failed = launch(
            "train", *flags(**settings, keep_checkpoints=1, out=tmp_path / "run"), fault=fault
        )
        assert failed.codes == [2] and message in failed.err.splitlines()[-1]
        assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
    train(**settings, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken)


def test_a_folder_is_refused_to_a_second_process_and_to_other_runs(
    settings, unbroken, demo, copy, tmp_path
):
    with lock_dir(tmp_path / "busy"):
        second = launch("train", *flags(**settings, out=tmp_path / "busy"), ranks=2)
    assert second.codes == [2, 2] and second.err.count("Another job") == 1
    teacher, data = copy(demo.teacher), shutil.copy(demo.test, tmp_path)
    own = settings | {
        "teacher": teacher,
        "data": data,
        "videos": demo.folder,
        "out": tmp_path / "run",
    }
    launch("train", *flags(**own), fault=("training.loop.learn", 5, SIGKILL))
    before = {path: path.read_bytes() for path in own["out"].rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"differs in learning_rate, temperature \(there: 0.9\)"):
        train(**own, learning_rate=1, temperature=1)
    tiny.edit_network(teacher, lambda network: network.get_decoder().norm.weight.mul_(2))
    with pytest.raises(UserError, match="differs in the teacher's weights"):
        train(**own)
    helpers.write_rows(tmp_path / "test.jsonl", helpers.read_rows(demo.test)[1:])
    with pytest.raises(UserError, match="weights, the samples"):
        train(**own)
    assert before == {path: path.read_bytes() for path in own["out"].rglob("*") if path.is_file()}


def test_a_finished_run_is_only_reported(settings, unbroken):
    before = (unbroken / "metrics.jsonl").stat().st_mtime_ns
    again = finish("train", *flags(**settings, out=unbroken), "--json")
    assert json.loads(again.out) == json.loads((unbroken / "summary.json").read_text())
    assert (
        "already finished" in again.err
        and (unbroken / "metrics.jsonl").stat().st_mtime_ns == before
    )


@pytest.mark.parametrize(("keep", "left"), [(2, [2, 3]), (0, [1, 2, 3])])
def test_checkpoints_come_with_time_and_old_ones_go(keep, left, demo, tmp_path, monkeypatch):
    monkeypatch.setattr("video_opd.training.trainer._SECONDS_BETWEEN_CHECKPOINTS", 0)
    train(
        student=demo.student,
        method="sft",
        data=demo.test,
        out=tmp_path,
        steps=3,
        batch_size=1,
        keep_checkpoints=keep,
    )
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"step-{step}" for step in left
    ]


def test_a_damaged_checkpoint_is_named_and_passed_over(settings, unbroken, tmp_path, caplog):
    out = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    (file,) = out.glob("checkpoints/step-8/state/*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    train(**settings, out=out)
    assert re.search(r"step-8, which is incomplete: state/shard.* has not the", caplog.text)
    assert_same_run(out, unbroken)


def test_a_kill_between_two_renames_loses_no_model(tmp_path):
    with atomic(tmp_path / "model") as scratch:
        scratch.mkdir()
        (scratch / "weights").write_text("old")
    (tmp_path / "model").rename(scratch.with_suffix(".old"))
    scratch.mkdir()
    remove_temp_files(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.rglob("*"))] == [
        "model",
        "model/weights",
    ]
