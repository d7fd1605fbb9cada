"""Training on whatever there is: some labels, a teacher that is not always right, or both."""

import shutil
from signal import SIGKILL
from unittest import mock

import helpers
import pytest
from processes import finish, launch
from training.runs import Run, assert_same_weights, stuck_teacher, train_in

from video_opd import dry_run, load_samples, write_report
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

SFT = {"method": "sft", "teacher": None}


# With no teacher, or with no need for one


@pytest.fixture(scope="module")
def sft_on_all_labels(mixed_job, three_videos, tmp_path_factory):
    out = tmp_path_factory.mktemp("sft") / "run"
    return train_in(out, mixed_job, **SFT, data=three_videos.labelled)


@pytest.fixture(scope="module")
def without_teacher(mixed_job, three_videos, tmp_path_factory):
    out = tmp_path_factory.mktemp("without-teacher") / "run"
    return train_in(out, mixed_job, teacher=None, data=three_videos.partly_labelled)


def test_with_no_teacher_it_is_sft(without_teacher, mixed_job, three_videos, tmp_path):
    sft = train_in(tmp_path / "run", mixed_job, **SFT, data=three_videos.partly_labelled)
    assert_same_weights(without_teacher.model, sft.model)


def test_with_all_labels_it_is_sft_and_loads_no_teacher(
    sft_on_all_labels, mixed_job, three_videos, tmp_path
):
    load_weights = ModelFiles.load_weights
    with mock.patch.object(ModelFiles, "load_weights", autospec=True) as spy:
        spy.side_effect = load_weights
        run = train_in(tmp_path / "run", mixed_job, data=three_videos.labelled)

    assert_same_weights(run.model, sft_on_all_labels.model)
    assert spy.call_count == 1


# A teacher's spans


def test_a_teachers_right_spans_train_as_labels_do(sft_on_all_labels, mixed_job, tmp_path):
    run = train_in(tmp_path / "run", mixed_job, teacher_check="none")
    assert_same_weights(run.model, sft_on_all_labels.model)


@pytest.fixture(scope="module")
def foreign_job(mixed_job, random_model):
    """Return a job whose student and teacher have different tokenizers."""
    student = random_model("smolvlm")
    return mixed_job | {"student": student, "max_frames": 16, "answer_format": "{start}-{end}"}


def test_spans_train_a_student_of_another_family(foreign_job, tmp_path):
    run = train_in(tmp_path / "run", foreign_job)
    assert run.metric("answers")[0] > 8
    assert run.metric("teacher_passes") == [0]


def test_opd_across_families_is_refused_in_favour_of_spans(foreign_job, tmp_path):
    with pytest.raises(UserError, match=r"different tokenizers.*--teacher-loss spans"):
        train_in(tmp_path / "run", foreign_job, method="opd")


# With no labels


@pytest.fixture(scope="module")
def checked(train_stuck, tmp_path_factory):
    """Return a checked distillation with no labels. A run beside it reuses its score cache."""
    out = tmp_path_factory.mktemp("checked") / "run"
    return train_stuck(out, teacher_loss="reverse-kl", self_teaching=False)


@pytest.fixture(scope="module")
def checked_opd(checked, train_stuck):
    return train_stuck(checked.out.with_name("opd"), method="opd", teacher_check="both")


def test_with_no_labels_it_is_opd_with_the_teacher_check(checked, checked_opd):
    assert_same_weights(checked.model, checked_opd.model)


def test_a_second_run_reuses_the_teachers_checked_answers(checked, checked_opd):
    assert checked.teacher_check["teacher_passes"] >= 6
    assert checked_opd.teacher_check["teacher_passes"] == 0


def test_the_shift_check_fails_an_answer_that_stays_put(checked, three_videos):
    report = checked.teacher_check
    assert report["failed"]["shift"] >= three_videos.stuck_count
    assert 3 < report["passed"] <= 12 - three_videos.stuck_count
    assert report["by_source"]["first"]["share"] == 0


def test_only_the_queries_that_passed_are_trained_on(checked):
    assert checked.metric("answers") == [checked.teacher_check["passed"]]


def test_agreement_alone_passes_an_answer_that_stays_put(checked, train_stuck):
    run = train_stuck(checked.out.with_name("agreement"), teacher_check="agreement")
    assert run.teacher_check["by_source"]["first"]["share"] == 1


def test_a_check_threshold_of_zero_passes_every_answer(checked, train_stuck):
    run = train_stuck(checked.out.with_name("lenient"), check_threshold=0)
    assert run.teacher_check["passed"] == 12


def test_with_no_check_every_answer_is_trained_on(checked, train_stuck):
    run = train_stuck(checked.out.with_name("unchecked"), teacher_check="none")
    assert run.metric("answers") == [12]


def test_a_check_by_labels_leaves_nothing_of_unlabelled_data(checked, train_stuck):
    message = r"0 of 12 queries.*no label to check it by.*Nothing is left"
    with pytest.raises(UserError, match=message):
        train_stuck(checked.out.with_name("by-labels"), teacher_check="label")


# With some labels


@pytest.fixture(scope="module")
def partly_labelled(train_stuck, three_videos, tmp_path_factory):
    out = tmp_path_factory.mktemp("partly-labelled") / "run"
    return train_stuck(out, data=three_videos.partly_labelled, teacher_loss="reverse-kl")


def test_labels_supervise_their_samples_and_the_teacher_the_rest(partly_labelled):
    report = partly_labelled.teacher_check
    assert report["samples"] == 8
    assert partly_labelled.metric("answers") == [4 + report["passed"]]


def test_the_teacher_does_not_read_a_labelled_video_in_training(partly_labelled):
    assert partly_labelled.metric("student_passes") == [3]
    assert partly_labelled.metric("teacher_passes") == [2]


def test_the_labels_show_how_well_the_check_works(partly_labelled):
    on_labels = partly_labelled.teacher_check["on_labels"]
    assert on_labels["wrong"] > 0
    assert on_labels["caught"] == on_labels["wrong"]
    assert on_labels["auc"] == 1


def test_the_report_explains_the_check(partly_labelled):
    page = write_report([partly_labelled.out]).read_text()
    for text in ("teacher trusted?", "ROC curve is 1.00", "does not follow", "5 - 7 s"):
        assert text in page


def test_the_teacher_weight_scales_only_the_teachers_term(
    partly_labelled, without_teacher, train_stuck, three_videos
):
    def summed_loss(run):
        return run.metric("loss")[0] * run.metric("answers")[0]

    settings = {"data": three_videos.partly_labelled, "teacher_loss": "reverse-kl"}
    halved = train_stuck(partly_labelled.out.with_name("halved"), **settings, teacher_weight=0.5)

    label_term = summed_loss(without_teacher)
    teacher_term = summed_loss(partly_labelled) - label_term
    assert summed_loss(halved) == pytest.approx(label_term + teacher_term / 2, rel=1e-3)


def test_a_label_in_one_file_replaces_an_unlabelled_row_in_another(
    mixed_job, three_videos, tmp_path
):
    files = [three_videos.unlabelled, three_videos.partly_labelled]
    run = train_in(tmp_path / "run", mixed_job, data=files, teacher_check="none")
    assert run.metric("answers") == [4 + 8]


def test_labelled_samples_need_no_expert(mixed_job, three_videos, demo, tmp_path):
    rows = helpers.read_rows(three_videos.partly_labelled)
    for row in rows:
        row["source"] = "own" if "start" in row else "web"
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    teachers = {"teacher": None, "experts": {"web": demo.teacher}}
    run = train_in(tmp_path / "run", mixed_job, **teachers, data=data)

    assert run.metric("answers") == [4 + run.teacher_check["passed"]]
    assert run.teacher_check["on_labels"] is None


# A check by labels, in opd


@pytest.fixture(scope="module")
def by_labels(three_videos):
    return {"method": "opd", "teacher_check": "label", "data": three_videos.labelled}


@pytest.fixture(scope="module")
def checked_by_labels(by_labels, train_stuck, tmp_path_factory):
    return train_stuck(tmp_path_factory.mktemp("by-labels") / "run", **by_labels)


def test_opd_leaves_out_the_queries_on_which_the_teacher_contradicts_a_label(checked_by_labels):
    (answers,) = checked_by_labels.metric("answers")
    assert checked_by_labels.teacher_check["failed"] == {"label": 12 - answers}


def test_labels_that_check_the_teacher_are_not_called_unused(checked_by_labels):
    assert "unused" not in checked_by_labels.log


def test_a_teacher_threshold_of_zero_passes_every_answer(checked_by_labels, by_labels, train_stuck):
    run = train_stuck(checked_by_labels.out.with_name("lenient"), **by_labels, teacher_threshold=0)
    assert run.teacher_check["passed"] == 12


# Selection


@pytest.fixture
def select_command(demo, three_videos, tmp_path):
    models = helpers.flags(student=demo.student, teacher=demo.teacher)
    data = helpers.flags(data=three_videos.unlabelled, videos=demo.folder)
    return ["select", *models, *data, "--count", 3, "--out", tmp_path / "chosen.jsonl"]


def test_select_asks_for_the_teacher_check_where_there_is_no_label(select_command, cli):
    assert "--teacher-check both" in cli(*select_command).err


def test_select_takes_the_teachers_checked_spans_for_labels(
    select_command, cli, demo, three_videos, tmp_path
):
    with stuck_teacher(demo.teacher, three_videos.stuck_queries):
        assert "passed its check" in cli(*select_command, "--teacher-check", "both").out

    true_spans = {}
    for sample in load_samples(three_videos.labelled):
        true_spans[sample.video, sample.query] = sample.spans[0]

    chosen = helpers.read_rows(tmp_path / "chosen.jsonl")
    assert any(row["student_iou"] for row in chosen)
    for row in chosen:
        assert tuple(row["teacher_span"]) == true_spans[row["video"], row["query"]]
        assert "start" not in row
        assert row["disagreement"] == row["teacher_iou"] - row["student_iou"]
        assert row["disagreement"] > 0


def test_a_run_that_selects_keeps_all_the_labelled_samples(
    partly_labelled, train_stuck, three_videos
):
    out = partly_labelled.out.with_name("selected")
    run = train_stuck(out, data=three_videos.partly_labelled, select=2, other_queries=False)
    assert run.metric("answers") == [4 + 2]


def test_the_dry_run_counts_the_labelled_samples_that_selection_keeps(mixed_job, three_videos):
    changes = {"data": three_videos.partly_labelled, "select": 1, "batch_size": 1, "steps": None}
    estimate = dry_run(**mixed_job | changes)
    assert estimate["steps"] == 2
    assert estimate["checked_videos"] == 3


def test_labelled_samples_can_be_selected_without_being_audited(
    mixed_job, three_videos, tmp_path, monkeypatch
):
    monkeypatch.setattr("video_opd.curriculum.teacher_check._MAX_AUDITED_VIDEOS", 1)
    selection = {"select": 11, "other_queries": False}
    run = train_in(tmp_path / "run", mixed_job, **selection, data=three_videos.labelled)
    assert run.metric("answers") == [11]


# Random windows, kills and ranks


@pytest.fixture(scope="module")
def augmented_job(mixed_job, three_videos):
    return mixed_job | {
        "data": three_videos.partly_labelled,
        "teacher_loss": "reverse-kl",
        "steps": 4,
        "batch_size": 2,
        "random_windows": 0.7,
        "label_share": 0.5,
        "save_every": 2,
    }


@pytest.fixture(scope="module")
def augmented(augmented_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("augmented") / "run", augmented_job)


def test_random_windows_change_the_losses(augmented, augmented_job):
    unshifted = train_in(augmented.out.with_name("unshifted"), augmented_job, random_windows=0)
    assert unshifted.metric("loss") != augmented.metric("loss")


def test_the_losses_are_the_same_after_kills_and_on_two_ranks(augmented, augmented_job, tmp_path):
    resumed = Run(tmp_path / "run")
    command = ["train", *helpers.flags(**augmented_job, out=resumed.out)]

    in_the_check = ("curriculum.teacher_check.TeacherCheck.run", 2, SIGKILL)
    assert launch(*command, fault=in_the_check).codes == [-9]
    in_step_3 = ("training.trainer.train_step", 3, SIGKILL)
    assert launch(*command, "--shard-teacher", ranks=2, fault=in_step_3).codes == [2, -9]

    shutil.rmtree(tmp_path / "video-opd-scores")  # the run has its own record of the verdicts
    assert "after step 2" in finish(*command).err

    assert resumed.metric("loss") == pytest.approx(augmented.metric("loss"), rel=1e-3)
    assert 0 < resumed.teacher_check["teacher_passes"] < augmented.teacher_check["teacher_passes"]
