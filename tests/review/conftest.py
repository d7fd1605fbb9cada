"""The videos and labels that the tests of a review share."""

import helpers
import pytest
from review_files import make_videos, model_row


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    return make_videos(tmp_path_factory.mktemp("videos"))


@pytest.fixture
def labels(tmp_path, videos):
    """Return a file with a row of each kind. Its videos lie elsewhere, under their full paths."""
    a, b = str(videos / "a.mp4"), str(videos / "b.mp4")
    rows = [
        {"video": a, "query": "by hand", "start": 1, "end": 3},
        model_row(a, "twice", [[10, 14], [50, 54]], 0.9, camera="north"),
        model_row(b, "unsure", [[26, 28]], 0.2, shown_from=24, shown_to=32),
        model_row(b, "never", [], 0.6),
        {"video": b, "query": "unlabelled"},
        {"video": b, "query": "reversed", "start": 9, "end": 2},
    ]
    return helpers.write_rows(tmp_path / "labels.jsonl", rows)
