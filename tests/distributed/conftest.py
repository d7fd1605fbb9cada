"""The run that the tests of several ranks start from."""

import helpers
import pytest


@pytest.fixture(scope="session")
def run_settings(demo):
    """Return settings for three videos with unequal numbers of queries, and an unreadable one."""
    (demo.folder / "unreadable.mp4").write_text("not a video")
    rows = helpers.read_rows(demo.train)[3:10]
    rows.append({"video": "unreadable.mp4", "query": "x", "start": 1, "end": 2})

    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": helpers.write_rows(demo.folder / "uneven.jsonl", rows),
        "steps": 2,
        "batch_size": 3,
        "device": "cpu",
    }
