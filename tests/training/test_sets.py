"""Training on sets of spans, and on long videos that are cut into windows."""

import shutil
from unittest import mock

import helpers
import pytest
from training.runs import recorded_answers, train_in

from video_opd import load_samples
from video_opd.inference.loaded_video import LoadedVideo


@pytest.fixture
def train_sft(demo, tmp_path):
    """Return a function that takes a step on some rows, and gives the run and its answers."""

    def train_sft(rows, **settings):
        data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
        job = {"student": demo.student, "method": "sft", "data": data, "steps": 1}
        with recorded_answers() as answers:
            run = train_in(tmp_path / "run", job, **settings)
        return run, sorted(answer.text for answer in answers)

    return train_sft


@pytest.fixture
def rows_of_sets(demo):
    return [
        {"video": str(demo.video), "query": "x", "spans": [[5, 6], [1, 2]]},
        {"video": str(demo.video), "query": "y", "spans": []},
        {"video": str(demo.video), "query": "z", "spans": [[3, 4]]},
    ]


@pytest.fixture
def rows_of_occurrences(demo):
    return [
        {"video": str(demo.video), "query": "x", "start": 1, "end": 2},
        {"video": str(demo.video), "query": "x", "start": 5, "end": 6},
        {"video": str(demo.other_video), "query": "y", "start": 3, "end": 4},
    ]


def test_labels_that_are_sets_are_trained_on_as_sets(train_sft, rows_of_sets):
    run, answers = train_sft(rows_of_sets)
    assert answers == ["1-2, 5-6", "3-4", "none"]
    assert run.input_spec["sets"]


def test_without_sets_only_a_labels_first_span_is_trained_on(train_sft, rows_of_sets):
    run, answers = train_sft(rows_of_sets, sets=False)
    assert answers == ["3-4", "5-6"]
    assert "Give --sets" in run.log
    assert "sets" not in run.input_spec


def test_a_teacher_that_answers_with_sets_teaches_its_none_by_default(demo, footage, tmp_path):
    rows = [{"video": str(footage.a), "query": "the white square", "clip_start": 0, "clip_end": 8}]
    job = {"student": demo.student, "teacher": footage.model, "method": "mixed", "data": rows}

    with recorded_answers() as answers:
        train_in(tmp_path / "run", job, steps=1)

    assert [answer.text for answer in answers] == ["none"]


def test_with_a_single_span_windows_learn_their_parts_of_a_teachers_search(demo, footage, tmp_path):
    row = {"video": str(footage.a), "query": "the red square", "clip_start": 0, "clip_end": 16}
    job = {"student": demo.student, "teacher": footage.model, "method": "mixed", "data": [row]}
    windows = {"window": 8, "window_stride": 2, "single_span": True}

    with recorded_answers() as answers:
        run = train_in(tmp_path / "run", job, **windows, steps=1, batch_size=5)

    in_order = sorted(answers, key=lambda answer: answer.sample.clip)
    # The square is shown from 0.3 to 3.7 s, and this teacher answers in whole seconds.
    assert [answer.text for answer in in_order] == ["0-4", "0-2", "none", "none", "none"]
    assert run.teacher_check["samples"] == 1


@pytest.mark.parametrize(("stride", "starts"), [(0.01, [0, 0.5, 1, 1.5, 2]), (100, [0, 2])])
def test_a_training_stride_lies_between_one_frame_and_half_a_window(stride, starts, demo, tmp_path):
    row = {"video": str(demo.video), "query": "x", "start": 2, "end": 4}
    row |= {"clip_start": 0, "clip_end": 6}
    job = {"student": demo.student, "method": "sft", "data": [row], "steps": 1, "batch_size": 9}

    with recorded_answers() as answers:
        train_in(tmp_path / "run", job, window=4, window_stride=stride, fps=2)

    assert sorted(answer.sample.clip.start for answer in answers) == starts


def test_rows_are_kept_apart_on_request(train_sft, rows_of_occurrences):
    run, answers = train_sft(rows_of_occurrences, sets=True, join_rows=False)
    assert answers == ["1-2", "3-4", "5-6"]
    assert "will not learn to say none" in run.log


def test_negatives_are_guessed_on_request(train_sft, rows_of_occurrences):
    _, answers = train_sft(rows_of_occurrences, negatives=1)
    assert answers == ["1-2, 5-6", "3-4", "none", "none"]


@pytest.mark.parametrize(
    ("settings", "has_teacher"),
    [
        ({"method": "grpo", "reward": "wasserstein"}, False),
        ({"method": "op-fkd"}, True),
        ({"method": "opd", "teacher_check": "label", "select": 2}, True),
    ],
    ids=["grpo", "op-fkd", "opd"],
)
def test_long_videos_are_cut_into_windows_and_validated_as_sets(
    settings, has_teacher, footage, tmp_path
):
    rows = helpers.read_rows(footage.data)
    job = {"student": footage.model, "videos": footage.data.parent, "steps": 1}
    job |= {"data": rows[:2], "val_data": rows[6:8]}
    if has_teacher:
        job["teacher"] = footage.model

    loaded_samples = []
    prepare = LoadedVideo.prepare

    def record_and_prepare(video):
        loaded_samples.extend(video.samples)
        return prepare(video)

    with mock.patch.object(LoadedVideo, "prepare", record_and_prepare):
        run = train_in(tmp_path / "run", job, **settings)

    assert {sample.clip.length for sample in loaded_samples} == {8}
    assert {sample.absent for sample in loaded_samples} == {True, False}
    assert run.summary["start"]["miou"] > 80
    assert run.input_spec["window"] == 8


def test_a_run_on_windows_keeps_its_steps_when_it_resumes_without_a_video(footage, copy, tmp_path):
    folder = copy(footage.data.parent)
    shutil.copy(folder / "videos" / "a.mp4", folder / "videos" / "c.mp4")
    rows = helpers.read_rows(footage.data)
    one_row_a_video = [rows[0], rows[6], rows[0] | {"video": "videos/c.mp4"}]
    data = helpers.write_rows(folder / "three.jsonl", one_row_a_video)

    job = {"student": footage.model, "method": "sft", "data": data, "batch_size": 4}
    run = train_in(tmp_path / "run", job, save_every=1)
    steps = run.summary["steps"]
    assert steps > 2

    (run.out / "summary.json").unlink()
    (run.checkpoint(steps) / "state" / "progress.json").unlink()
    (folder / "videos" / "day 2" / "b.mp4").unlink()
    assert train_in(run.out, job).summary["steps"] == steps


def test_select_cuts_videos_as_train_does(footage, cli, tmp_path):
    out = tmp_path / "chosen.jsonl"
    flags = helpers.flags(student=footage.model, data=footage.data, count=20, out=out)
    assert cli("select", *flags, "--no-trpv", "--no-dbtp", "--exhaustive-labels").code == 0

    samples = load_samples(out)
    assert {sample.clip.length for sample in samples} == {8}
    assert all(sample.labelled for sample in samples)
