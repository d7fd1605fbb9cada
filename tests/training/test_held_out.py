"""No video that a run validates or tests on is trained on, under any name."""

import json
import shutil

import helpers
import pytest
from data.small_videos import labelled_row, write_videos
from training.runs import train_in, without_labels

from video_opd import compare
from video_opd.data.split_groups import assign_splits
from video_opd.training import preparation
from video_opd.training.config import RunConfig
from video_opd.training.held_out import keep_apart, read_rows
from video_opd.utils.errors import UserError


@pytest.fixture
def videos(tmp_path):
    return tmp_path / "videos"


@pytest.fixture
def rows(videos):
    return [labelled_row(name) for name in write_videos(videos, 12)]


@pytest.fixture
def divide(videos, tmp_path):
    """Return a function that gives the names of a new run's training and validation videos."""

    def divide(data, **settings):
        job = {"student": "s", "method": "sft", "videos": videos, "out": tmp_path / "run"}
        config = RunConfig.from_flat(**job | settings, data=data)
        divided = keep_apart(config, read_rows(config))
        return {row.video for row in divided.train}, {row.video for row in divided.validation}

    return divide


def renamed_copies(rows, videos):
    copies = []
    for row in rows:
        shutil.copy(videos / row["video"], videos / f"copy of {row['video']}")
        copies.append(row | {"video": f"copy of {row['video']}"})
    return copies


# --val-data


def test_a_validation_video_leaves_training(rows, divide):
    train, validation = divide(rows[:3], val_data=rows[2:4])

    assert train == {"v0.mp4", "v1.mp4"}
    assert validation == {"v2.mp4", "v3.mp4"}


def test_a_copy_of_a_validation_video_leaves_training_and_is_named(rows, videos, divide, caplog):
    train, _ = divide(rows[:3], val_data=renamed_copies(rows[:1], videos))

    assert train == {"v1.mp4", "v2.mp4"}
    assert "'v0.mp4'" in caplog.text


def test_another_clip_of_a_validation_video_leaves_training(rows, divide):
    first_half = rows[0] | {"clip_start": 0, "clip_end": 1}
    second_half = rows[0] | {"clip_start": 1, "clip_end": 2}

    train, _ = divide([first_half, rows[1]], val_data=[second_half])

    assert train == {"v1.mp4"}


def test_another_video_of_the_same_name_stays_in_training(rows, videos, divide, tmp_path):
    write_videos(tmp_path / "other", 1, first_number=100)
    data = helpers.write_rows(videos / "train.jsonl", rows[:2])
    val_data = helpers.write_rows(tmp_path / "other" / "val.jsonl", rows[:1])

    train, _ = divide(data, val_data=val_data, videos=None)

    assert train == {"v0.mp4", "v1.mp4"}


def test_validating_on_all_the_training_videos_is_refused(rows, divide):
    with pytest.raises(UserError, match=r"none is left to train on\. Give --val-share"):
        divide(rows, val_data=rows)


# --val-share


def test_a_copy_is_held_out_with_its_original(rows, videos, divide):
    _, validation = divide(rows + without_labels(renamed_copies(rows, videos)), val_share=0.5)

    for row in rows:
        assert (row["video"] in validation) == (f"copy of {row['video']}" in validation)


def test_renamed_videos_are_held_out_as_before(rows, videos, divide):
    _, before = divide(rows, val_share=0.5)
    _, after = divide(renamed_copies(rows, videos), val_share=0.5)

    assert after == {f"copy of {name}" for name in before}


def test_a_misspelt_video_is_never_held_out(rows, divide):
    misspelt = [labelled_row(f"vidoe {number}.mp4") for number in range(10)]

    _, validation = divide(rows + misspelt, val_share=0.5)

    assert validation <= {row["video"] for row in rows}


def test_only_labelled_videos_are_held_out(rows, divide):
    _, validation = divide(rows[:2] + without_labels(rows[2:]), val_share=0.1)

    assert validation in ({"v0.mp4"}, {"v1.mp4"})


# Runs that have begun, and runs that start from another


@pytest.fixture
def job(demo, videos):
    return {"student": demo.student, "method": "sft", "videos": videos, "steps": 1, "batch_size": 1}


def validated_videos(run, role):
    return {row["video"] for row in helpers.read_rows(run.out / "validation" / f"{role}.jsonl")}


def forget_held_out_videos(run):
    """Make the run's inputs.json as the releases wrote it that did not list those."""
    stored = json.loads((run.out / "inputs.json").read_text())
    del stored["held_out_videos"], stored["covers_events"]
    (run.out / "inputs.json").write_text(json.dumps(stored))


def test_a_run_resumes_with_its_held_out_videos_when_others_are_lost(job, rows, videos, tmp_path):
    job |= {"data": rows[:6], "val_share": 0.5}
    run = train_in(tmp_path / "run", job)
    held_out = validated_videos(run, "before")
    trained = sorted({row["video"] for row in rows[:6]} - held_out)
    if len(trained) > 1:
        (videos / trained[0]).unlink()

    assert train_in(run.out, job, steps=2).summary["steps"] == 2
    assert validated_videos(run, "after") == held_out


def test_a_copy_stays_out_of_a_resumed_run_whose_original_is_lost(job, rows, videos, tmp_path):
    job |= {"data": rows[:2] + renamed_copies(rows[2:3], videos), "val_data": rows[2:5]}
    run = train_in(tmp_path / "run", job)
    (videos / "v2.mp4").unlink()

    assert "2 steps on 2 queries of 2 videos" in train_in(run.out, job, steps=2).log


def test_a_run_that_began_with_shared_videos_resumes_with_them(job, rows, tmp_path, monkeypatch):
    job |= {"data": rows[:2], "val_data": rows[1:2]}
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "keep_apart", lambda config, rows: rows)
        run = train_in(tmp_path / "run", job)
    forget_held_out_videos(run)

    log = train_in(run.out, job, steps=2).log

    assert "2 steps on 2 queries of 2 videos" in log
    assert "its scores are too good: 'v1.mp4'" in log


def test_a_run_that_held_videos_out_by_name_resumes_with_those(job, rows, tmp_path, monkeypatch):
    part_of = assign_splits([f"v{number}" for number in range(6)], {"val": 0.5}, seed=0)
    by_name = {f"{name}.mp4" for name, part in part_of.items() if part == "val"}
    job |= {"data": rows[:6], "val_share": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr("video_opd.training.held_out._draw_by_content", lambda *_: by_name)
        run = train_in(tmp_path / "run", job)
    forget_held_out_videos(run)

    train_in(run.out, job, steps=2)

    assert validated_videos(run, "after") == by_name


@pytest.mark.parametrize("setting", ["continue_from", "student"])
def test_what_an_earlier_run_trained_on_validates_no_later_one(
    setting, job, rows, videos, divide, tmp_path
):
    earlier = {setting: train_in(tmp_path / "earlier", job, data=rows[:10]).out}
    copies = renamed_copies(rows, videos)

    _, validation = divide(copies, val_share=0.5, **earlier)
    assert validation <= {"copy of v10.mp4", "copy of v11.mp4"}

    with pytest.raises(UserError, match=r"trained this student on 'copy of v0\.mp4'"):
        divide(rows[10:], val_data=copies[:1], **earlier)


def test_nor_does_what_the_run_before_that_trained_on(job, rows, divide, tmp_path):
    first = train_in(tmp_path / "first", job, data=rows[:1])
    second = train_in(tmp_path / "second", job, data=rows[1:2], student=first.out)

    with pytest.raises(UserError, match=r"first trained this student on 'v0\.mp4'"):
        divide(rows[2:], val_data=rows[:1], student=second.out)


def test_compare_refuses_test_data_with_a_copy_of_a_training_video(job, rows, videos, tmp_path):
    job |= {"data": rows[:3], "val_data": rows[3:4], "out": tmp_path / "out"}
    del job["method"]

    with pytest.raises(UserError, match=r"test data has videos .* 'copy of v0\.mp4'"):
        compare(**job, methods=["sft"], test_data=renamed_copies(rows[:1], videos))
