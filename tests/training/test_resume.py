"""Jobs that are killed, stopped or broken off, and then given the same command again."""

import errno
import json
import pkgutil
import re
from itertools import count
from signal import SIGINT, SIGKILL, SIGTERM
from typing import NamedTuple

import helpers
import pytest
import tiny
import torch
from processes import finish, launch
from training.runs import Run, assert_same_weights, train_in

from video_opd import Grounder, parse_spans
from video_opd.training.step import Totals
from video_opd.utils.errors import UserError
from video_opd.utils.files import lock_dir

# The functions in which a job is stopped.
TRAINING_ON_A_VIDEO = "training.step.forward_backward"
SCORING_A_VIDEO = "curriculum.scoring.Measurement.run"
WRITING_THE_STATE = "storage.schemas.TRAIN_STATE.write"


class Kill(NamedTuple):
    """A kill in one call of a function, and what the process must have done until then."""

    moment: str
    function: str
    call: int
    resumed_after: int | None
    has_selected: bool


# Each process resumes from what the one before it left.
KILLS = [
    Kill("in the first selection", SCORING_A_VIDEO, 3, None, False),
    Kill("before any checkpoint", TRAINING_ON_A_VIDEO, 3, None, True),
    Kill("at an epoch's end", TRAINING_ON_A_VIDEO, 5, None, True),
    Kill("in mid step", TRAINING_ON_A_VIDEO, 4, 2, False),
    Kill("at a round's end", "training.rounds.choose", 1, 2, False),
    Kill("in mid save", WRITING_THE_STATE, 2, 4, True),
    Kill("in validation", "training.validation.ValidationWork.run", 1, 4, False),
    Kill("before the summary", "storage.schemas.RUN_SUMMARY.write", 1, 6, False),
]


@pytest.fixture(scope="module")
def job(demo):
    """Return a job of two rounds of two epochs of two steps, with validation."""
    return {
        "videos_at_once": 1,  # so that a kill can come between the videos of a step
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.test,
        "select": 12,
        "rounds": 2,
        "teacher_predictions": 1,
        "steps": 8,
        "batch_size": 2,
        "val_data": demo.another,
        "val_every": 3,
        "save_every": 2,
        "workers": 1,
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("unbroken") / "run", job)


@pytest.fixture
def stopped(unbroken, tmp_path):
    """Return the run as it was before it saved its last step."""
    return unbroken.copy_to(tmp_path / "run", without=["summary.json", "step-8"])


def train_command(job, out, **changes):
    return ["train", *helpers.flags(**job | changes, out=out)]


def step_resumed_after(process):
    match = re.search(r"Resuming after step (\d+)", process.err)
    return int(match[1]) if match else None


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(run, unbroken):
    assert_same_weights(run.model, unbroken.model)
    assert_same_weights(run.checkpoint(8), unbroken.checkpoint(8))
    assert run.summary["best"] == unbroken.summary["best"]

    for name in ("step", "loss", "learning_rate", "val_miou", "round"):
        assert run.metric(name) == unbroken.metric(name)
    for name in ("selections/round-1.jsonl", "selections/round-2.jsonl"):
        assert (run.out / name).read_text() == (unbroken.out / name).read_text()

    assert not list(run.out.rglob("*.part"))
    assert not list(run.out.rglob("*.old"))


def break_one_call(monkeypatch, function, call, outcome):
    """Make one call of a function of ours raise the outcome, or return it if it is no error."""
    original = pkgutil.resolve_name(f"video_opd.{function}")
    calls = count(1)

    def broken(*arguments):
        if next(calls) != call:
            return original(*arguments)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(f"video_opd.{function}", broken)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(job, unbroken, tmp_path):
    run = Run(tmp_path / "run")
    command = train_command(job, run.out)

    for kill in KILLS:
        killed = launch(*command, fault=(kill.function, kill.call, SIGKILL))
        assert killed.codes == [-9], kill.moment
        assert step_resumed_after(killed) == kill.resumed_after, kill.moment
        assert ("Chose" in killed.err) == kill.has_selected, kill.moment

    assert step_resumed_after(finish(*command)) == 8
    assert_same_run(run, unbroken)


def test_a_signal_saves_the_last_whole_step_and_loses_no_validation(job, unbroken, demo):
    run = Run(unbroken.out.with_name("signalled"))
    signals = [
        # The fault, the exit code, the step that is saved, and the steps that are logged.
        ((TRAINING_ON_A_VIDEO, 3, SIGTERM), 143, 1, [1]),
        (("training.trainer.train_step", 2, SIGINT), 130, 2, [1, 2]),
        (("training.validation.Validation.measure", 1, SIGTERM), 143, 3, [1, 2]),
    ]
    for fault, code, saved_step, logged_steps in signals:
        process = launch(*train_command(job, run.out, save_every=None), fault=fault)
        assert process.codes == [code]
        assert "after this video" in process.err
        assert "Traceback" not in process.err
        assert run.checkpoint_names()[-1] == f"step-{saved_step}"
        assert run.metric("step") == logged_steps

    (grounding,) = Grounder(run.checkpoint(3)).ground(demo.video, "the red square")
    assert parse_spans(grounding.answer)

    in_the_last_save = ("training.trainer.Trainer._finish", 1, SIGTERM)
    assert launch(*train_command(job, run.out), fault=in_the_last_save).codes == [143]
    assert_same_run(run, unbroken)


def test_the_last_good_checkpoint_survives_a_full_disk_no_memory_and_a_nan(job, unbroken, cli):
    run = Run(unbroken.out.with_name("failing"))
    failures = [
        (WRITING_THE_STATE, 2, OSError(errno.ENOSPC, "No space left on device"), "Make room"),
        (TRAINING_ON_A_VIDEO, 3, torch.OutOfMemoryError(), ".mp4'. Lower --video-tokens"),
        (TRAINING_ON_A_VIDEO, 3, [Totals(loss=torch.nan)], ".mp4 in step 4 is not finite"),
    ]
    for function, call, outcome, message in failures:
        with pytest.MonkeyPatch.context() as monkeypatch:
            break_one_call(monkeypatch, function, call, outcome)
            result = cli(*train_command(job, run.out, keep_checkpoints=1))

        assert result.code == 2
        assert message in result.err.splitlines()[-1]
        assert run.checkpoint_names() == ["step-2"]

    assert_same_run(train_in(run.out, job), unbroken)


def test_a_damaged_checkpoint_is_named_and_passed_over(job, unbroken, tmp_path):
    damaged = unbroken.copy_to(tmp_path / "run", without=["summary.json"])
    (tensor_file,) = damaged.checkpoint(8).glob("state/*.safetensors")
    tensor_file.write_bytes(tensor_file.read_bytes()[:-100])

    resumed = train_in(damaged.out, job)
    assert re.search(r"step-8, which is incomplete: state/shard.* has not the", resumed.log)
    assert_same_run(resumed, unbroken)


def test_the_summary_names_the_best_model_from_before_the_stop(job, stopped):
    # As on a GPU, the steps that are taken again turn out worse than they first did.
    best = {"step": 7, "miou": 100.0, "kl": 0.0}
    sums = {"videos/train-0000.mp4": {"iou": 4, "kl": 0, "answers": 4}}
    helpers.edit_json(stopped.out / "validation" / "best.json", **best, videos=sums)

    assert train_in(stopped.out, job).summary["best"] == best


def test_a_finished_run_is_only_reported(job, unbroken, cli):
    metrics_file = unbroken.out / "metrics.jsonl"
    written_at = metrics_file.stat().st_mtime_ns

    result = cli(*train_command(job, unbroken.out), "--json")
    assert json.loads(result.out) == unbroken.summary
    assert "already finished" in result.err
    assert metrics_file.stat().st_mtime_ns == written_at


def test_a_folder_in_use_is_refused_to_every_rank_with_one_message(job, tmp_path):
    with lock_dir(tmp_path / "run"):
        second_job = launch(*train_command(job, tmp_path / "run"), ranks=2)

    assert second_job.codes == [2, 2]
    assert second_job.err.count("Another job") == 1


class TestAStoppedRunIsLeftAsItIs:
    @pytest.fixture
    def assert_refused(self, job, stopped):
        def assert_refused(message, **changes):
            before = contents(stopped.out)
            with pytest.raises(UserError, match=message):
                train_in(stopped.out, job, **changes)
            assert contents(stopped.out) == before

        return assert_refused

    @pytest.fixture
    def other_teacher(self, demo, copy):
        teacher = copy(demo.teacher)
        tiny.edit_network(teacher, lambda network: network.get_decoder().norm.weight.mul_(2))
        return teacher

    def test_with_other_settings(self, assert_refused):
        message = r"differs in learning_rate, temperature \(there: 0.9\)"
        assert_refused(message, learning_rate=1, temperature=1)

    def test_with_another_teacher(self, assert_refused, other_teacher):
        assert_refused("differs in the teacher's weights, and", teacher=other_teacher)

    def test_with_another_teacher_and_other_samples(
        self, assert_refused, other_teacher, demo, tmp_path
    ):
        data = helpers.write_rows(tmp_path / "rows.jsonl", helpers.read_rows(demo.test)[1:])
        assert_refused("weights, the samples", teacher=other_teacher, data=data, videos=demo.folder)


def test_a_killed_evaluation_keeps_its_answers(demo, cli, tmp_path):
    command = ["eval", "--model", demo.student, "--data", demo.test, "--json", "--out"]
    in_the_third_video = ("inference.predictor.Predictor.run", 3, SIGKILL)
    assert launch(*command, tmp_path / "killed", fault=in_the_third_video).codes == [-9]

    resumed = cli(*command, tmp_path / "killed")
    assert "8 of 16 answers" in resumed.err
    assert resumed.out == cli(*command, tmp_path / "unbroken").out


def test_a_killed_selection_keeps_its_scores(demo, cli, tmp_path):
    flags = helpers.flags(student=demo.student, teacher=demo.teacher, data=demo.test, count=3)
    command = ["select", *flags, "--json", "--out"]
    killed_out = tmp_path / "killed" / "chosen.jsonl"
    unbroken_out = tmp_path / "unbroken" / "chosen.jsonl"
    assert launch(*command, killed_out, fault=(SCORING_A_VIDEO, 3, SIGKILL)).codes == [-9]

    assert json.loads(cli(*command, killed_out).out)["student_passes"] == 2
    assert json.loads(cli(*command, unbroken_out).out)["student_passes"] == 4
    assert killed_out.read_text() == unbroken_out.read_text()
