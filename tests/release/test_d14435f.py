"""Today's code finishes the jobs that the second release left, and sets its answers aside."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
from release import record, record_d14435f
from release.record_d14435f import JOBS
from release.releases import (
    C135E01,
    D14435F,
    RESULTS,
    assert_same_outcome,
    contents,
)

from video_opd.video.fingerprints import fingerprint

pytestmark = pytest.mark.slow

UNBROKEN = RESULTS["d14435f"]["unbroken"]


@pytest.fixture(autouse=True)
def stored_folders(tmp_path):
    """Make a copy of what the release stored the current folder."""
    with record_d14435f.enter(shutil.copytree(D14435F, tmp_path / "work")):
        yield


@pytest.fixture
def run_job(cli):
    """Return a function that runs one of JOBS with --json, which must succeed."""

    def run_job(name):
        result = cli(*JOBS[name].split(), "--json")
        assert result.code == 0, result.err
        return result

    return run_job


def test_a_stopped_run_of_mixed_ends_as_the_releases_unbroken_one(run_job):
    assert "Resuming after step 2." in run_job("mixed").err
    assert_same_outcome(record.outcome("mixed"), UNBROKEN["mixed"])


def test_a_resumed_run_knows_its_videos_by_their_whole_content(run_job):
    run_job("mixed")
    videos = json.loads(Path("mixed/inputs.json").read_text())["videos"]
    assert videos["videos/train-0000.mp4"] == fingerprint(Path("videos/train-0000.mp4"))


def test_a_stopped_run_still_notices_a_replaced_video(cli):
    shutil.copy("videos/train-0001.mp4", "videos/train-0000.mp4")
    assert "differs in the videos ('videos/train-0000.mp4')" in cli(*JOBS["mixed"].split()).err


def test_a_finished_run_still_knows_its_model(run_job):
    # This is the hash that the release made of these weights.
    shutil.copy(C135E01 / "finished/model/model.safetensors", "mixed/model")
    summary = {"format_version": 1, "steps": 4, "model_hash": "3767b321542f9f76"}
    Path("mixed/summary.json").write_text(json.dumps(summary))

    assert "has already finished" in run_job("mixed").err


def test_a_new_run_continues_from_a_stored_one():
    summary = record.run("train --continue-from mixed --data train.jsonl --steps 1 --out further")
    assert summary["steps"] == 1


def test_a_copy_of_a_stored_runs_video_cannot_validate_a_new_run(cli):
    shutil.copy("videos/train-0000.mp4", "videos/copy.mp4")
    row = {"video": "videos/copy.mp4", "query": "x", "start": 1, "end": 2}
    helpers.write_rows(Path("copy.jsonl"), [row])

    command = "train --continue-from mixed --data test.jsonl --val-data copy.jsonl --out further"
    assert "trained this student on 'videos/copy.mp4'" in cli(*command.split()).err


def test_a_stopped_evaluation_is_answered_again_and_its_files_stay(run_job):
    stored = contents("evaluation")
    result = run_job("evaluation")

    assert "stored already" not in result.err
    assert json.loads(result.out)["miou"] == UNBROKEN["evaluation"]
    assert stored < contents("evaluation")


def test_a_stopped_search_is_made_again_and_finds_the_same_spans(run_job):
    result = run_job("search")

    assert "stored already" not in result.err
    for entry, recorded in zip(json.loads(result.out), UNBROKEN["search"], strict=True):
        assert entry["spans"] == recorded["spans"]


def queries_in(labels):
    return {(row["video"], row["query"]) for row in helpers.read_rows(Path(labels))}


def test_labels_are_written_again_over_the_releases_own(run_job):
    recorded_queries = queries_in("labels.jsonl")

    assert "stored already" not in run_job("labels").err
    assert queries_in("labels.jsonl") == recorded_queries


def test_labels_are_trained_on():
    command = "train --student searcher --method sft --data labels.jsonl --videos long --steps 1"
    assert record.run(f"{command} --device cpu --out labelled")["steps"] == 1


def test_a_selection_is_made_again_without_the_stored_scores(run_job):
    stored_scores = contents("video-opd-scores")

    # The release compared sampled answers with each other, which gave one right answer only 0.71.
    expected = queries_in("selection.jsonl") - {("videos/train-0003.mp4", "the red square")}
    expected.add(("videos/train-0001.mp4", "the yellow square"))

    report = json.loads(run_job("selection").out)

    assert report["student_passes"] > 0
    assert report["teacher_check"]["teacher_passes"] > 0
    assert queries_in("selection.jsonl") == expected
    assert stored_scores < contents("video-opd-scores")
