"""Runs on long videos in which only some of the events are labelled."""

from pathlib import Path

import helpers
import pytest
from training.runs import recorded_answers, train_in

EMPTY_MP4_BOX = b"\0\0\0\x08free"


@pytest.fixture(scope="module")
def job(footage, tmp_path_factory):
    """Return a job in which only the first event of each colour in each video is labelled."""
    rows = []
    for row in helpers.read_rows(footage.data):
        if row["spans"]:
            rows.append(row | {"spans": row["spans"][:1]})

    return {
        "student": footage.model,
        "method": "sft",
        "data": helpers.write_rows(tmp_path_factory.mktemp("partial") / "rows.jsonl", rows),
        "videos": footage.data.parent,
        "steps": 1,
        "batch_size": 16,
    }


def train_and_list_nones(out, job, **changes):
    """Return the run, and the windows on which it trained the answer none."""
    with recorded_answers() as answers:
        run = train_in(out, job, **changes)
    return run, [answer.sample for answer in answers if answer.text == "none"]


@pytest.fixture(scope="module")
def val_data(job, tmp_path_factory):
    """Return the job's labels, on videos that look the same and yet are no copies."""
    folder = tmp_path_factory.mktemp("validation")
    rows = []
    for row in helpers.read_rows(job["data"]):
        video = folder / Path(row["video"]).name
        video.write_bytes((job["videos"] / row["video"]).read_bytes() + EMPTY_MP4_BOX)
        rows.append(row | {"video": str(video)})
    return helpers.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def partial(job, val_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("partial") / "run"
    return train_and_list_nones(out, job, val_data=val_data)


@pytest.fixture(scope="module")
def exhaustive(job, val_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("exhaustive") / "run"
    return train_and_list_nones(out, job, val_data=val_data, exhaustive_labels=True)


def windows_with_an_event(windows, footage):
    """Return the windows that show over a second of their query's colour."""
    occupied = []
    for window in windows:
        colour = window.query.split()[1]
        for start, end in footage.truth[Path(window.video).stem, colour]:
            if min(end, window.clip.end) - max(start, window.clip.start) > 1:
                occupied.append(window)
    return occupied


def validated_as_absent(run):
    rows = helpers.read_rows(run.out / "validation" / "before.jsonl")
    return [row for row in rows if row.get("absent")]


def test_sft_trains_none_only_where_nothing_happens(partial, footage):
    _, nones = partial
    assert nones
    assert not windows_with_an_event(nones, footage)


def test_mixed_trains_none_only_where_nothing_happens(job, footage, tmp_path):
    _, nones = train_and_list_nones(tmp_path / "run", job, method="mixed", teacher=footage.model)
    assert nones
    assert not windows_with_an_event(nones, footage)


def test_exhaustive_labels_train_none_on_all_other_footage(exhaustive, footage):
    _, nones = exhaustive
    assert windows_with_an_event(nones, footage)


def test_a_model_that_finds_nothing_is_never_trained_on_none(job, random_model, tmp_path):
    untrained = {"student": random_model("qwen3_vl"), "window": 8, "max_new_tokens": 2}
    run, nones = train_and_list_nones(tmp_path / "run", job, **untrained)
    assert not nones
    assert "has not learned to say none" in run.log


def test_with_exhaustive_labels_an_unlabelled_event_is_a_false_alarm_in_validation(exhaustive):
    run, _ = exhaustive
    assert any(row["spans"] for row in validated_as_absent(run))


def test_validation_does_not_punish_finding_an_unlabelled_event(partial, exhaustive):
    run, _ = partial
    exhaustive_run, _ = exhaustive
    assert not validated_as_absent(run)
    assert run.summary["start"]["miou"] > exhaustive_run.summary["start"]["balanced_iou"]
