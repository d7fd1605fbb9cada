import json
import shutil

import helpers
import pytest
from processes import finish

from video_opd import load_samples
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_bare_videos_get_true_queries_and_labels_least_sure_first(kind, footage, cli, tmp_path):
    out = tmp_path / f"labels.{kind}"
    result = json.loads(
        cli(
            "label", "--model", footage.model, "--videos", footage.videos, "--out", out, "--json"
        ).out
    )
    samples = load_samples(out)
    assert (result["videos"], result["samples"]) == (2, len(samples)) and len(samples) >= 7
    assert [s.confidence for s in samples] == sorted(s.confidence for s in samples)
    assert {(s.labelled_by, s.clip.length, s.problem) for s in samples} == {
        ("model:searcher", 8, None)
    }
    for video, colour in (key for key, spans in footage.truth.items() if spans):
        its = [s for s in samples if s.path.stem == video and colour in s.query]
        spans = [span.shifted(s.clip.start) for s in its for span in s.spans]
        assert set_iou(spans, [Span(*span) for span in footage.truth[video, colour]]) > 0.7
    assert all(footage.truth[s.path.stem, s.query.split()[1]] for s in samples)


def test_given_queries_are_searched_for_and_two_ranks_write_the_same(footage, cli, tmp_path):
    (tmp_path / "q.txt").write_text("the blue square\nthe blue square\n")
    job = [
        "label",
        "--model",
        footage.model,
        "--videos",
        footage.videos,
        "--queries",
        tmp_path / "q.txt",
        "--out",
    ]
    assert "labelled 2 of those, 1 as absent" in cli(*job, tmp_path / "one.jsonl").out
    assert {s.path.name: len(s.spans) for s in load_samples(tmp_path / "one.jsonl")} == {
        "a.mp4": 1,
        "b.mp4": 0,
    }
    finish(*job, tmp_path / "two.jsonl", ranks=2)
    assert (tmp_path / "one.jsonl").read_text() == (tmp_path / "two.jsonl").read_text()


def test_labels_stay_and_the_contradicted_are_listed(demo, footage, cli, tmp_path):
    rows = [row | {"video": str(demo.video)} for row in helpers.read_rows(demo.one)]
    true = [Span(row["start"], row["end"]) for row in rows]
    rows[0] |= {"start": true[3].start, "end": true[3].end}
    rows[1] |= {"start": None, "end": None}
    rows[2] |= {"start": "none", "end": "none"}
    data, out = helpers.write_rows(tmp_path / "mine.jsonl", rows), tmp_path / "out.jsonl"
    job = ["label", "--model", footage.model, "--data", data, "--out", out]
    listed = json.loads(cli(*job, "--json").out)["contradicted"]
    assert [(each["line"], each["spans"]) for each in listed] == [
        (1, [[*true[0]]]),
        (3, [[*true[2]]]),
    ]
    assert (
        f"line 3: {demo.video}, {rows[2]['query']!r} is labelled none, and the model says"
        in cli(*job).out
    )
    written = [(s.spans, s.by_model) for s in load_samples(out)]
    assert sorted(written[:2]) == [((), False), ((true[3],), False)]
    assert written[2:] == [((true[1],), True), ((true[3],), False)]
    assert "would replace the input" in cli(*job[:-1], data).err


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ([], "nothing to label"),
        (["--videos", "empty"], "holds no video"),
        (["--videos", "q.txt"], "not a folder"),
        (["--videos", ".", "--confidence", "none"], "needs its confidence"),
        (["--data", "q.txt", "--queries", "q.txt"], "its own queries"),
        (["--videos", "."], "wrote no query"),
    ],
)
def test_a_mistake_names_its_cause(more, cause, demo, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "q.txt").write_text("x")
    shutil.copy(demo.video, tmp_path)
    done = cli("label", "--model", demo.teacher, "--out", "out.csv", *more)
    assert done.code == 2 and cause in done.err and not (tmp_path / "out.csv").exists()
