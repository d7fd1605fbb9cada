"""What a `Grounder` makes of short videos, with the demo's teacher, which cannot say "none"."""

from pathlib import Path

import helpers
import pytest

from video_opd import Grounder, evaluate, load_samples
from video_opd.demo.videos import COLOURS, query_for


@pytest.fixture(scope="module")
def teacher(demo):
    return Grounder(demo.teacher)


@pytest.fixture(scope="module")
def shown_queries(demo):
    return [sample.query for sample in load_samples(demo.one)]


@pytest.fixture(scope="module")
def absent_query(shown_queries):
    return next(query for query in map(query_for, COLOURS) if query not in shown_queries)


def test_a_guess_at_an_absent_query_is_held_back(teacher, absent_query, demo):
    (grounding,) = teacher.ground(demo.video, absent_query)

    assert grounding.status == "absent"
    assert grounding.spans == []
    assert grounding.held_back < 0.5


def test_the_queries_that_occur_are_found(teacher, shown_queries, demo):
    groundings = teacher.ground(demo.video, shown_queries)

    assert [grounding.status for grounding in groundings] == ["ok"] * 4


def test_a_threshold_of_zero_keeps_the_guess(absent_query, demo):
    (grounding,) = Grounder(demo.teacher, min_confidence=0).ground(demo.video, absent_query)

    assert grounding.status == "ok"


def test_eval_scores_every_guess(absent_query, demo, tmp_path):
    (guess,) = Grounder(demo.teacher, confidence="none").ground(demo.video, absent_query)
    row = {"video": str(demo.video), "query": absent_query, "spans": guess.spans}
    data = helpers.write_rows(tmp_path / "a.jsonl", [row])

    assert evaluate(demo.teacher, data, confidence="both")["miou"] == 100


def test_a_repeated_query_with_outer_spaces_is_the_clean_query_once(teacher, shown_queries, demo):
    query = shown_queries[0]

    assert teacher.ground(demo.video, [f"  {query}\n", query]) == teacher.ground(demo.video, query)


@pytest.mark.parametrize(("colour", "span"), [("red", (10, 16)), ("blue", (25, 30))])
def test_the_stills_of_a_screen_recording_are_found(colour, span, footage):
    recording = Path(__file__).parents[1] / "video" / "files" / "still_screen.mp4"

    (grounding,) = Grounder(footage.model).ground(recording, query_for(colour))

    assert grounding.spans == [pytest.approx(span, abs=0.5)]
