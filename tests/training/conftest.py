"""The data and the jobs that the tests of training share."""

from types import SimpleNamespace

import helpers
import pytest


@pytest.fixture(scope="session")
def opd_job(demo):
    """Return the settings of a two-step distillation on six videos of four queries."""
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.train,
        "videos": demo.folder,
        "steps": 2,
        "batch_size": 2,
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def three_videos(demo, tmp_path_factory):
    """Return three videos of four queries: labelled, unlabelled, and with only the first labelled.

    Each video's first row has the source "first". A stuck teacher fails those rows' queries.
    """
    from training.runs import without_labels  # it imports torch

    rows = helpers.read_rows(demo.test)[:12]
    for index, row in enumerate(rows):
        row["source"] = "later" if index % 4 else "first"
    stuck_queries = {row["query"] for row in rows[::4]}

    folder = tmp_path_factory.mktemp("three-videos")
    partly_labelled = rows[:4] + without_labels(rows[4:])
    return SimpleNamespace(
        labelled=helpers.write_rows(folder / "labelled.jsonl", rows),
        unlabelled=helpers.write_rows(folder / "unlabelled.jsonl", without_labels(rows)),
        partly_labelled=helpers.write_rows(folder / "partly-labelled.jsonl", partly_labelled),
        stuck_queries=stuck_queries,
        stuck_count=sum(row["query"] in stuck_queries for row in rows),
    )


@pytest.fixture(scope="session")
def mixed_job(demo, three_videos):
    """Return the settings of one step of `mixed` on all three videos, with no labels."""
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "method": "mixed",
        "data": three_videos.unlabelled,
        "videos": demo.folder,
        "steps": 1,
        "batch_size": 3,
    }


@pytest.fixture(scope="session")
def train_stuck(demo, mixed_job, three_videos):
    """Return a function that trains `mixed_job` while the demo's teacher is stuck on some queries.

    Its answers go into the score cache beside `out`, which no other run may then use.
    """
    from training.runs import stuck_teacher, train_in

    def train_stuck(out, **changes):
        with stuck_teacher(demo.teacher, three_videos.stuck_queries):
            return train_in(out, mixed_job, **changes)

    return train_stuck
