"""A model as its own teacher: with a hint of where each event is, or as a moving average."""

from unittest import mock

import helpers
import pytest
import torch
from safetensors.torch import load_file
from training.runs import train_in

from video_opd import load_samples, read_video
from video_opd.backends.local import LocalBackend
from video_opd.inference.loaded_video import load_video
from video_opd.inference.model_set import ModelSet
from video_opd.utils.errors import UserError

MARK_COLOUR = (255, 0, 0)


@pytest.fixture
def hinted_videos(demo, load):
    """Return a function that gives the video that the teacher is shown for each of four samples."""

    def hinted_videos(hint):
        student, teacher = load(demo.teacher, demo.teacher)
        models = ModelSet(LocalBackend(student), LocalBackend(teacher), hint=hint)
        samples = load_samples(demo.one)

        with mock.patch.object(teacher, "prepare", wraps=teacher.prepare) as prepare:
            video = load_video(models, samples, train=True)
            for sample in samples:
                assert video.teacher_session(sample) is video.teacher_session(sample)

        assert prepare.call_count == len(samples)
        return [call.args[0] for call in prepare.call_args_list]

    return hinted_videos


def test_a_zoom_shows_the_teacher_the_frames_near_the_event(hinted_videos, demo):
    last_event = load_samples(demo.one)[-1].spans[0]
    assert 0 < hinted_videos("zoom")[-1].times[0] < last_event.start


def test_marks_show_the_teacher_the_frames_inside_the_event(hinted_videos, demo):
    start, end = load_samples(demo.one)[-1].spans[0]
    is_marked = [tuple(frame[0, 0]) == MARK_COLOUR for frame in hinted_videos("marks")[-1].frames]
    assert is_marked == [start <= time < end for time in read_video(demo.video).times]


@pytest.mark.parametrize("data_name", ["labelled", "unlabelled"])
@pytest.mark.parametrize("hint", ["zoom", "marks"])
def test_a_hint_makes_a_model_its_own_teacher_and_validation_measures_no_kl(
    hint, data_name, mixed_job, three_videos, demo, tmp_path
):
    # With no label, the hint is about the teacher's own first answer.
    job = mixed_job | {"student": demo.teacher, "method": "opd", "teacher_hint": hint}
    job |= {"data": getattr(three_videos, data_name), "val_data": helpers.read_rows(demo.test)[12:]}
    run = train_in(tmp_path / "run", job)

    assert run.metric("loss")[0] > 0.001
    assert run.metric("teacher_passes") == [12]
    assert run.summary["start"].keys() == {"step", "miou"}


def test_a_hinted_teacher_is_checked_with_its_hint(mixed_job, three_videos, demo, tmp_path):
    job = mixed_job | {"teacher": demo.student, "method": "opd", "data": three_videos.labelled}
    job |= {"teacher_check": "label", "teacher_threshold": 0.1}
    unhinted = train_in(tmp_path / "unhinted", job)
    hinted = train_in(tmp_path / "hinted", job, teacher_hint="marks")

    assert unhinted.teacher_check["teacher_passes"] == 3  # one for each video
    assert hinted.teacher_check["teacher_passes"] == 12  # one for each query, and none is cached


def test_a_zoom_is_refused_to_a_teacher_that_is_not_told_times(opd_job, random_model, tmp_path):
    model = random_model("qwen2_5_vl")
    with pytest.raises(UserError, match="told each frame's time"):
        train_in(tmp_path / "run", opd_job, student=model, teacher=model, teacher_hint="zoom")


@pytest.fixture(scope="module", params=[0, 2], ids=["all weights", "LoRA"])
def averaging_job(request, mixed_job, three_videos, demo):
    return mixed_job | {
        "method": "grpo",
        "data": three_videos.labelled,
        "teacher": demo.student,
        "teacher_weight": 1,
        "teacher_average": 0.25,
        "rollouts": 3,
        "lora_rank": request.param,
        "learning_rate": 3e-3,
        "steps": 3,
        "batch_size": 1,
        "save_every": 1,
        "keep_checkpoints": 0,
    }


@pytest.fixture(scope="module")
def averaged(averaging_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("averaged") / "run", averaging_job)


def test_the_average_moves_its_share_towards_the_student(averaged):
    def stored_tensors(step):
        (file,) = averaged.checkpoint(step).glob("state/*.safetensors")
        return load_file(file)

    before = stored_tensors(1)
    after = stored_tensors(2)
    expected = 0.75 * before["1.average"] + 0.25 * after["1.weight"]
    torch.testing.assert_close(after["1.average"], expected)


def test_an_averaged_teacher_stays_nearer_than_a_frozen_one(averaged, averaging_job, tmp_path):
    frozen_job = averaging_job | {"teacher_average": None, "steps": 2, "schedule": "constant"}
    frozen = train_in(tmp_path / "run", frozen_job)
    assert 0 < averaged.metric("loss")[1] < frozen.metric("loss")[1]


def test_a_resumed_run_has_the_same_average(averaged, averaging_job, tmp_path):
    stopped = averaged.copy_to(tmp_path / "run", without=["summary.json"])
    for step in (2, 3):
        (stopped.checkpoint(step) / "state" / "progress.json").unlink()

    resumed = train_in(stopped.out, averaging_job)
    assert "Resuming after step 1." in resumed.log
    assert resumed.metric("loss") == averaged.metric("loss")
