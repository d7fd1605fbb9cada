"""Where the teacher fails its check, the student's own answers supervise it."""

import json
from signal import SIGKILL

import helpers
import pytest
from processes import finish, launch
from training.runs import Run, train_in

from video_opd import Grounder, load_samples


@pytest.fixture(scope="module")
def unlabelled(train_stuck, tmp_path_factory):
    """Return a run with no labels, whose poor student is checked before each of its two steps."""
    return train_stuck(tmp_path_factory.mktemp("unlabelled") / "run", steps=2)


def test_with_no_labels_the_students_first_answers_cover_what_the_teacher_fails(
    unlabelled, three_videos
):
    failed_count = 12 - unlabelled.teacher_check["passed"]
    assert failed_count >= three_videos.stuck_count
    assert unlabelled.metric("student_check")[0]["passed"] == failed_count
    assert unlabelled.metric("answers")[0] == 12


def test_the_students_first_answers_train_as_labels_do(unlabelled, mixed_job, demo, tmp_path):
    verdicts = json.loads((unlabelled.out / "teacher-check.json").read_text())["verdicts"]
    student = Grounder(demo.student)

    rows = []
    for sample in load_samples(mixed_job["data"], demo.folder):
        passed, _, spans = verdicts[sample.key]
        if not passed:
            spans = student.ground(sample.path, sample.query)[0].spans
        rows.append({"video": sample.video, "query": sample.query, "spans": spans})

    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    sft = train_in(tmp_path / "run", mixed_job, method="sft", teacher=None, data=data)
    assert unlabelled.metric("loss")[0] == pytest.approx(sft.metric("loss")[0])


def test_later_only_the_answers_that_pass_the_students_own_check_are_trained_on(
    unlabelled, three_videos
):
    student_passed = unlabelled.metric("student_check")[1]["passed"]
    assert student_passed < three_videos.stuck_count
    assert unlabelled.metric("answers")[1] == unlabelled.teacher_check["passed"] + student_passed


def test_with_labels_the_students_answers_wait_for_its_first_check(
    train_stuck, three_videos, demo, copy, tmp_path
):
    # A copy of the teacher is a good student, and is not stuck.
    settings = {"student": copy(demo.teacher), "data": three_videos.partly_labelled}
    run = train_stuck(tmp_path / "run", **settings, steps=2, label_share=0)

    answers_before, answers_after = run.metric("answers")
    student_passed = run.metric("student_check")[1]["passed"]
    assert answers_before == 4 + run.teacher_check["passed"]
    assert student_passed > 0
    assert answers_after == answers_before + student_passed


def test_the_students_answers_are_the_same_after_kills_and_on_two_ranks(mixed_job, demo, tmp_path):
    job = mixed_job | {"teacher": demo.student, "check_threshold": 0.4}
    job |= {"steps": 4, "batch_size": 2, "save_every": 1}
    unbroken = train_in(tmp_path / "unbroken", job)
    is_checked = [report is not None for report in unbroken.metric("student_check")]
    assert is_checked == [True, False, True, False]

    resumed = Run(tmp_path / "resumed")
    command = ["train", *helpers.flags(**job, out=resumed.out)]
    train_step = "training.trainer.train_step"
    assert launch(*command, fault=(train_step, 2, SIGKILL)).codes == [-9]
    assert launch(*command, ranks=2, fault=(train_step, 3, SIGKILL)).codes == [2, -9]
    assert "after step 3" in finish(*command).err

    assert resumed.metric("loss") == pytest.approx(unbroken.metric("loss"), rel=1e-3)
