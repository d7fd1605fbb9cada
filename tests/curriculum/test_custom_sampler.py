"""`--sampler` takes a user's own function, which picks among the scored candidates."""

import sys

import helpers
import pytest

from video_opd import select
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def run(demo, tmp_path_factory):
    """Return a function that selects up to two of four samples, and returns the report and rows."""
    out = tmp_path_factory.mktemp("selection") / "chosen.jsonl"

    def run(sampler):
        models = {"student": demo.student, "teacher": demo.teacher}
        report = select(**models, data=demo.one, out=out, count=2, sampler=sampler)
        return report, helpers.read_rows(out)

    return run


def test_a_sampler_gets_the_scored_candidates_best_first_and_its_picks_are_written(run):
    given = []

    def take_the_last(candidates, count):
        given.extend(candidates)
        return reversed(candidates[-count:])

    _, rows = run(take_the_last)

    disagreements = [candidate.teacher_iou - candidate.student_iou for candidate in given]
    assert len(given) == 4
    assert [candidate.disagreement for candidate in given] == disagreements
    assert disagreements == sorted(disagreements, reverse=True)
    assert [row["query"] for row in rows] == [candidate.sample.query for candidate in given[-2:]]


def test_a_sampler_is_found_by_its_name_and_may_pick_fewer(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_sampler.py").write_text("def best(candidates, count): yield candidates[0]")

    report, rows = run("my_sampler:best")
    del sys.modules["my_sampler"]

    assert len(rows) == 1
    assert report["chosen"] == 1
    assert report["dropped"]["passed_over"] == 3


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda candidates, count: 1 / 0, "raised ZeroDivisionError.*The scores are kept"),
        (lambda candidates: candidates, "raised TypeError"),
        (lambda candidates, count: None, "returned None. It must return a list"),
        (lambda candidates, count: [0, 1], "must return some of the candidates"),
        (lambda candidates, count: candidates[:1] * 2, "picked a candidate twice"),
        (lambda candidates, count: [], "picked 0 candidates. It must pick 1 to 2"),
        (lambda candidates, count: candidates, "picked 4 candidates. It must pick 1 to 2"),
    ],
)
def test_a_sampler_that_misbehaves_is_named(sampler, message, run):
    with pytest.raises(UserError, match=f"--sampler .*<lambda> {message}"):
        run(sampler)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [("absent:pick", "cannot be loaded"), ("best", "top-k, dsus, bbds, gwds, or package.module")],
)
def test_a_sampler_that_does_not_exist_is_named_before_any_weights_load(
    sampler, message, run, monkeypatch
):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    with pytest.raises(UserError, match=message):
        run(sampler)
