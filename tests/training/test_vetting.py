"""Labels overrule the teacher: it is fine-tuned, and used only where it then beats the student."""

import helpers
import pytest
from processes import finish
from training.runs import Run, assert_same_weights, train_in, without_labels

from video_opd import dry_run, write_report


def verdict_of(run):
    (verdict,) = run.teacher_check["vetting"]["teachers"]
    return verdict


@pytest.fixture(scope="module")
def job(demo, tmp_path_factory):
    """Return a job of `mixed` in which four of the six videos have their labels."""
    rows = helpers.read_rows(demo.train)
    rows = rows[:16] + without_labels(rows[16:])
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "method": "mixed",
        "data": helpers.write_rows(tmp_path_factory.mktemp("vetting") / "rows.jsonl", rows),
        "videos": demo.folder,
        "steps": 2,
        "batch_size": 2,
    }


@pytest.fixture(scope="module")
def late_teacher(demo, tmp_path_factory):
    """Return the demo's teacher, after it has been trained to end every span with the video."""
    folder = tmp_path_factory.mktemp("late")
    rows = [row | {"end": 8} for row in helpers.read_rows(demo.train)]
    job = {
        "student": demo.teacher,
        "method": "sft",
        "data": helpers.write_rows(folder / "rows.jsonl", rows),
        "videos": demo.folder,
        "steps": 8,
        "batch_size": 2,
        "lora_rank": 16,
        "learning_rate": 3e-3,
    }
    return train_in(folder / "run", job).model


@pytest.fixture(scope="module")
def useless_teacher(random_model):
    return {"teacher": random_model("qwen3_vl"), "max_new_tokens": 4}


@pytest.mark.parametrize("bits", [None, 4])
def test_a_teacher_with_another_convention_learns_that_of_the_labels(
    bits, job, late_teacher, demo, tmp_path
):
    job = job | {"teacher": late_teacher, "teacher_bits": bits, "self_teaching": False}
    job |= {"steps": 32, "batch_size": 1, "learning_rate": 1e-3}
    run = train_in(tmp_path / "run", job, val_data=demo.test, val_every=32)

    verdict = verdict_of(run)
    assert verdict["remedy"] == "fine-tuned"
    assert verdict["miou_after"] > verdict["miou_before"] + 5
    assert "Fine-tuned on the other labels" in write_report(run.out).read_text()


def test_fine_tuning_that_does_harm_is_undone(job, tmp_path):
    verdict = verdict_of(train_in(tmp_path / "run", job, learning_rate=0.05))
    assert verdict["remedy"] is None
    assert verdict["miou_after"] == verdict["miou_before"]


def test_a_useless_teacher_supervises_nothing(job, useless_teacher, tmp_path):
    run = train_in(tmp_path / "run", job, **useless_teacher)
    assert not verdict_of(run)["helps"]
    assert run.teacher_check["failed"] == {"no help": 8}
    assert run.teacher_check["teacher_passes"] == 0


def test_a_run_that_was_to_select_trains_without_a_useless_teacher(job, useless_teacher, tmp_path):
    run = train_in(tmp_path / "run", job, **useless_teacher, select=2)
    assert "nothing to select by" in run.log
    assert run.summary["steps"] == 2


def test_opd_leaves_its_teacher_as_it_is(job, tmp_path):
    run = train_in(tmp_path / "run", job, method="opd", teacher_check="both", steps=1)
    assert "vetting" not in run.teacher_check


def test_the_first_validation_is_of_the_student_as_it_was_given(job, demo, tmp_path):
    vetted = train_in(tmp_path / "mixed", job, val_data=demo.one)
    unvetted = train_in(tmp_path / "sft", job, val_data=demo.one, method="sft", steps=1)
    assert vetted.summary["start"] == unvetted.summary["start"]


def test_the_dry_run_counts_the_fine_tuning(job):
    estimate = dry_run(**job | {"steps": 40}, gpu="H100")
    assert estimate["teacher_tuning_steps"] == 10
    assert "fine-tuning the teacher" in estimate["gb"]


def test_a_models_labels_do_not_overrule_the_teacher(job, tmp_path):
    rows = helpers.read_rows(job["data"])
    for row in rows[:16]:
        row["labelled_by"] = "model:m"

    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    assert dry_run(**job | {"data": data})["warm_up_steps"] == 0


@pytest.fixture(scope="module")
def scoring_job(job):
    """Return a job that needs its fine-tuned teacher in every step."""
    return job | {"teacher_loss": "reverse-kl", "batch_size": 6, "save_every": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def unbroken(scoring_job, tmp_path_factory):
    run = train_in(tmp_path_factory.mktemp("unbroken") / "run", scoring_job)
    assert verdict_of(run)["remedy"] == "fine-tuned"
    return run


def test_the_first_step_logs_the_cost_of_the_check_and_the_vetting(unbroken):
    report = unbroken.teacher_check
    assert report["vetting"]["seconds"] > 0

    cost = {
        "seconds": report["seconds"] + report["vetting"]["seconds"],
        "teacher_passes": report["teacher_passes"],
    }
    assert unbroken.metric("teacher_check") == [cost, None]


@pytest.mark.parametrize(
    "lost_checkpoints", [["step-2"], ["step-1", "step-2"]], ids=["after a checkpoint", "before any"]
)
def test_a_resumed_run_has_the_same_fine_tuned_teacher_and_warm_student(
    lost_checkpoints, unbroken, scoring_job, tmp_path
):
    lost_files = ["summary.json", "model", *lost_checkpoints]
    stopped = unbroken.copy_to(tmp_path / "run", without=lost_files)
    assert_same_weights(train_in(stopped.out, scoring_job).model, unbroken.model)


def test_two_sharded_ranks_vet_as_one_process(unbroken, scoring_job):
    sharded = Run(unbroken.out.with_name("sharded"))
    flags = helpers.flags(**scoring_job, shard_student=True, shard_teacher=True, out=sharded.out)
    finish("train", *flags, ranks=2)

    assert verdict_of(sharded) == verdict_of(unbroken)
    assert sharded.metric("loss") == pytest.approx(unbroken.metric("loss"), rel=1e-2)
