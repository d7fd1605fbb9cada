"""What `train` refuses before it loads a model, and what it lets pass."""

from pathlib import Path

import pytest
from data.small_videos import labelled_row, write_videos

import video_opd
from video_opd import train
from video_opd.training.config import RunConfig
from video_opd.training.request import make_train_request
from video_opd.utils.errors import UserError

MODELS = Path(video_opd.__file__).parent / "demo" / "models"
UNLABELLED = {"video": "v1.mp4", "query": "x"}


@pytest.fixture
def job(tmp_path):
    write_videos(tmp_path / "videos", 2)
    return {"student": MODELS / "student", "videos": tmp_path / "videos", "out": tmp_path / "run"}


@pytest.fixture
def request_without_teacher(job, tmp_path):
    """Return a function that makes a request whose teacher's folder is missing."""

    def make_request(**settings):
        config = RunConfig.from_flat(**job, teacher=tmp_path / "absent", **settings)
        return make_train_request(config)

    return make_request


@pytest.mark.parametrize("method", ["mixed", "sft"])
def test_a_missing_teacher_passes_if_labels_make_it_needless(method, request_without_teacher):
    assert request_without_teacher(method=method, data=[labelled_row("v0.mp4")]).rows


def test_a_missing_teacher_passes_once_it_has_labelled_the_videos(request_without_teacher, job):
    job["out"].mkdir()
    (job["out"] / "labels.jsonl").touch()

    assert request_without_teacher(method="sft").rows is None


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "mixed", "data": [labelled_row("v0.mp4"), UNLABELLED]},
        {"method": "opd", "data": [labelled_row("v0.mp4")]},
        {"method": "sft"},
    ],
    ids=["an unlabelled row", "opd", "only videos"],
)
def test_a_missing_teacher_is_refused_if_it_is_needed(settings, request_without_teacher):
    with pytest.raises(UserError, match="no model folder"):
        request_without_teacher(**settings)


@pytest.fixture
def mostly_missing():
    """Return one labelled row, and three unlabelled ones whose videos are missing."""
    missing = [{"video": f"absent {number}.mp4", "query": "x"} for number in range(3)]
    return [labelled_row("v0.mp4"), *missing]


@pytest.mark.slow
def test_the_videos_of_rows_that_the_method_drops_may_be_missing(job, mostly_missing):
    assert train(**job, method="sft", data=mostly_missing, steps=1)["steps"] == 1


def test_the_videos_of_rows_that_the_method_takes_may_not(job, mostly_missing):
    with pytest.raises(UserError, match="3 of 4 videos were not found"):
        train(**job, method="mixed", teacher=MODELS / "teacher", data=mostly_missing)
