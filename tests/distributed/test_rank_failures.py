"""A failure on one rank ends all of them soon, with its cause. A bad video is no such failure."""

import json
import time
from signal import SIGSEGV

import helpers
import pytest
import torch
from helpers import flags
from processes import finish, launch

from video_opd.distributed import world
from video_opd.training import step


def test_one_ranks_error_ends_all_with_one_message(run_settings, tmp_path):
    settings = flags(**run_settings, shard_student=True, shard_teacher=True, out=tmp_path)
    out_of_memory = ("training.step.forward_backward", 1, torch.OutOfMemoryError())

    failed = launch("train", *settings, ranks=2, fault=out_of_memory)

    assert failed.codes == [2, 2]
    assert failed.err.count("ran out of memory") == 1
    assert "Traceback" not in failed.err


def test_an_error_in_the_first_ranks_own_work_ends_all_with_one_message(run_settings, tmp_path):
    not_a_folder = tmp_path / "run"
    not_a_folder.touch()

    failed = launch("train", *flags(**run_settings, out=not_a_folder), ranks=2)

    assert failed.codes == [2, 2]
    assert failed.err.count("Error") == 1
    assert str(not_a_folder) in failed.err


@pytest.fixture
def busy_first_rank(monkeypatch):
    """Make the first rank take hours over its first video. The forked ranks inherit this."""
    forward_backward = step.forward_backward

    def slow_forward_backward(*arguments):
        if world.rank() == 0:
            time.sleep(7200)
        return forward_backward(*arguments)

    monkeypatch.setattr(step, "forward_backward", slow_forward_backward)


def test_a_bug_ends_a_rank_that_would_be_busy_for_hours(busy_first_rank, run_settings, tmp_path):
    bug = ("training.step.forward_backward", 1, KeyError("a bug"))

    failed = launch("train", *flags(**run_settings, out=tmp_path), ranks=2, fault=bug)

    assert failed.codes == [1, 1]
    assert "Error on rank 0: Rank 1 failed with KeyError: 'a bug'" in failed.err


def test_a_bug_ends_a_rank_that_waits_in_a_collective(run_settings, tmp_path):
    bug = ("training.optimizer.sum_gradients", 1, ValueError("in an exchange"))

    failed = launch("train", *flags(**run_settings, out=tmp_path), ranks=2, fault=bug)

    assert failed.codes == [1, 1]
    assert "Error on rank 0: Rank 1 failed with ValueError" in failed.err


def test_a_decoders_crash_ends_a_rank_that_would_be_busy_for_hours(
    busy_first_rank, run_settings, tmp_path
):
    crash = ("inference.loaded_video.decode", 1, SIGSEGV)

    failed = launch("train", *flags(**run_settings, out=tmp_path), ranks=2, fault=crash)

    assert failed.codes == [2, -SIGSEGV]
    assert "Segmentation fault" in failed.err
    assert "Error on rank 0" in failed.err


def test_bad_videos_that_all_fall_to_one_rank_do_not_stop_the_run(demo, tmp_path):
    # 24 readable clips: four of each of six videos.
    rows = []
    for clip_end in (8, 7, 6, 5):
        for row in helpers.read_rows(demo.train)[::4]:
            video = str(demo.folder / row["video"])
            rows.append(row | {"video": video, "clip_start": 0, "clip_end": clip_end})

    # 23 unreadable videos lie between them, so over all ranks just under half are bad.
    for index in range(23):
        (tmp_path / f"{index}.mp4").write_text("not a video")
        rows.insert(1 + 2 * index, rows[0] | {"video": f"{index}.mp4"})

    settings = flags(
        student=demo.student,
        method="sft",
        data=helpers.write_rows(tmp_path / "a.jsonl", rows),
        batch_size=len(rows),
        out=tmp_path / "run",
    )
    summary = json.loads(finish("train", *settings, "--json", ranks=3).out)

    assert len(summary["bad_videos"]) == 23
