"""Today's code resumes the jobs that the second release left stopped, and reuses its answers."""

import json
import shutil

import pytest
from release import record, record_d14435f
from release.record_d14435f import JOBS
from release.releases import (
    D14435F,
    RESULTS,
    assert_same_outcome,
    rows_without_paths,
    use_installed_libraries,
)

from video_opd.models.files import ModelFiles
from video_opd.video.stream import WindowStream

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


def test_a_stopped_evaluation_resumes(run_job):
    use_installed_libraries("evaluation")
    result = run_job("evaluation")

    assert "4 of 8 answers" in result.err
    assert json.loads(result.out)["miou"] == UNBROKEN["evaluation"]


def test_a_stopped_search_resumes_after_its_finished_video_and_windows(run_job, monkeypatch):
    window_starts = []
    read_window = WindowStream.window

    def record_and_read(stream, grid, start):
        window_starts.append(grid.span(start).start)
        return read_window(stream, grid, start)

    monkeypatch.setattr(WindowStream, "window", record_and_read)
    result = run_job("search")

    # The first video is finished, and so are the second's windows from 0 s and from 4 s.
    assert "3 of 6 answers" in result.err
    assert min(window_starts) == 8

    for entry, recorded in zip(json.loads(result.out), UNBROKEN["search"], strict=True):
        assert {key: entry[key] for key in recorded} == recorded


def test_labelling_is_repeated_without_loading_a_model(run_job, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("Weights loaded."))
    recorded_labels = rows_without_paths("labels.jsonl")

    run_job("labels")
    assert rows_without_paths("labels.jsonl") == recorded_labels


def test_the_score_cache_spares_all_scoring_and_checking(run_job):
    recorded_selection = rows_without_paths("selection.jsonl")
    report = json.loads(run_job("selection").out)

    assert report["student_passes"] == 0
    assert report["teacher_passes"] == 0
    assert report["teacher_check"]["teacher_passes"] == 0
    assert rows_without_paths("selection.jsonl") == recorded_selection
