"""A prediction depends only on its video, its query, the model and the settings.

It does not depend on the other queries, the batch, the thread or the video's path. Neither of the
two models is sure of everything, so their confidences would show any difference in the checks.
"""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import helpers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from video_opd import Grounder, evaluate, ground
from video_opd.demo.videos import COLOURS, make_footage, query_for

QUERIES = [query_for(colour) for colour in list(COLOURS)[:4]]
QUERY_LISTS = st.lists(st.sampled_from(QUERIES), min_size=2, unique=True)

# With no threshold, the guesses and their confidences are compared too.
SETTINGS = {"window": 8, "min_confidence": 0}


@pytest.fixture(scope="module", params=["short", "searched"])
def case(request, demo, tmp_path_factory):
    """Return a model's folder and a video, which it reads in one pass or in three windows."""
    if request.param == "short":
        return demo.student, demo.video

    folder = tmp_path_factory.mktemp("footage")
    make_footage(folder, "long.mp4", 16, {"red": 2, "blue": 1}, seed=0, longest=5)
    return demo.teacher, folder / "long.mp4"


@pytest.fixture(scope="module")
def model(case):
    return Grounder(case[0], **SETTINGS)


@pytest.fixture(scope="module")
def video(case):
    return case[1]


@pytest.fixture(scope="module")
def alone(model, video):
    """Return a function that gives a query's result when nothing else is asked."""
    return functools.cache(lambda query: as_dicts(model.ground(video, query))[0])


def as_dicts(groundings):
    """Return the results in a form that compares their confidences too."""
    return [asdict(grounding) for grounding in groundings]


@settings(max_examples=4)
@given(queries=QUERY_LISTS)
def test_the_other_queries_do_not_matter(queries, model, video, alone):
    assert as_dicts(model.ground(video, queries)) == [alone(query) for query in queries]


def test_the_thread_does_not_matter(model, video, alone):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda query: model.ground(video, query)[0], QUERIES))

    assert as_dicts(results) == [alone(query) for query in QUERIES]


def test_the_batch_and_the_path_do_not_matter(model, video, alone, demo, tmp_path):
    renamed = shutil.copy(video, tmp_path / "renamed.mp4")

    entries = ground(model, [demo.other_video, renamed], QUERIES, videos_at_once=3, **SETTINGS)

    own_entries = [entry for entry in entries if entry["video"].endswith("renamed.mp4")]
    for query, entry in zip(QUERIES, own_entries, strict=True):
        assert entry["spans"] == alone(query)["spans"]
        assert entry["confidences"] == alone(query)["confidences"]


def test_in_an_evaluation_the_other_labels_do_not_matter(model, video, tmp_path):
    rows = [{"video": str(video), "query": query, "spans": [[1, 2]]} for query in QUERIES[:3]]
    absent_row = {"video": str(video), "query": QUERIES[3], "spans": []}

    def answers(rows, out):
        evaluate(model, rows, out=out, min_confidence=0.5)
        written = helpers.read_rows(out / "predictions.jsonl")
        return [(row["spans"], row["confidence"]) for row in written]

    assert answers([*rows, absent_row], tmp_path / "a")[:3] == answers(rows, tmp_path / "b")
