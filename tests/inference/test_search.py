import json

import helpers
import pytest

from video_opd import Grounder, evaluate
from video_opd.demo.videos import make_footage
from video_opd.grounding.spans import Span, iou
from video_opd.inference import loaded_video as loaded
from video_opd.video.container import Container

COLOURS = ["red", "blue", "white"]
QUERIES = [f"the {colour} square" for colour in COLOURS]


def is_right(spans, truth):
    return len(spans) == len(truth) and all(
        iou(Span(*a), Span(*b)) >= 0.5 for a, b in zip(spans, truth, strict=True)
    )


def test_a_search_finds_every_occurrence_or_none_from_one_decode_and_one_prefix_a_window(
    footage, monkeypatch
):
    reads, prefills, frames_at, prefill = [], [], Container.frames_at, loaded.prefill
    monkeypatch.setattr(Container, "frames_at", lambda *given: reads.append(1) or frames_at(*given))
    monkeypatch.setattr(loaded, "prefill", lambda *given: prefills.append(1) or prefill(*given))
    found = Grounder(footage.model).ground(footage.a, QUERIES)
    assert all(
        is_right(each.spans, footage.truth["a", colour])
        for each, colour in zip(found, COLOURS, strict=True)
    )
    assert [each.status for each in found] == ["ok", "ok", "absent"]
    assert len(found[0].confidences) == 3 and all(0.5 <= each <= 1 for each in found[0].confidences)
    assert len(reads) == 1 and len(prefills) >= 9
    once = len(prefills)
    Grounder(footage.model).ground(footage.a, QUERIES * 2)
    assert len(prefills) == 2 * once


def test_a_moment_longer_than_the_window_comes_out_whole(footage, tmp_path):
    rows = next(
        rows
        for seed in range(50)
        if Span(
            *(rows := make_footage(tmp_path, "a.mp4", 30, {"red": 1}, seed, 25))[0]["spans"][0]
        ).length
        > 17
    )
    (found,) = Grounder(footage.model).ground(tmp_path / "a.mp4", QUERIES[0])
    assert len(found.spans) == 1 and iou(found.spans[0], Span(*rows[0]["spans"][0])) > 0.9


def test_a_window_of_0_takes_one_look(footage, monkeypatch):
    monkeypatch.setattr("video_opd.inference.predictor.search", lambda *_: pytest.fail("searched"))
    (found,) = Grounder(footage.model, window=0).ground(footage.a, QUERIES[0])
    assert not is_right(found.spans, footage.truth["a", "red"])


def test_a_model_that_cannot_say_none_is_held_back_by_its_confidence(demo, footage):
    every, sure = (
        Grounder(demo.teacher, window=8, min_confidence=c).ground(footage.a, QUERIES)
        for c in (0, None)
    )
    assert sum(len(each.spans) for each in sure) < sum(len(each.spans) for each in every)
    assert all(
        any(iou(span, Span(*event)) >= 0.5 for span in sure[0].spans)
        for event in footage.truth["a", "red"]
    )


def test_a_coarse_hit_gets_a_closer_look(footage, monkeypatch):
    """Windows of 20 s are answered roughly, by a stand-in. The model itself takes the closer looks."""
    from video_opd.inference import sliding_windows as search

    ask, (event,) = search.with_confidence, footage.truth["a", "blue"]
    starts = iter([0, 10, 20])

    def roughly(video, samples, looks):
        if video.duration < 20:
            return ask(video, samples, looks)
        start, end = (
            min(max(time - offset, 0), 20)
            for offset in [next(starts)]
            for time in (event[0] - 3, event[1] + 3)
        )
        return [
            search.Sure(f"{start}-{end}", [0.9], 0.9) if start < end else search.Sure("none", [], 1)
        ]

    monkeypatch.setattr(search, "with_confidence", roughly)
    (found,) = Grounder(footage.model, window=20).ground(footage.a, QUERIES[1])
    assert len(found.spans) == 1 and iou(found.spans[0], Span(*event)) > 0.7


def test_eval_scores_the_same_search_and_how_well_confidence_ranks(footage, cli, tmp_path, caplog):
    rows = [row | {"video": str(footage.a)} for row in helpers.read_rows(footage.data)[:3]]
    data, out = helpers.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    result = json.loads(
        cli(
            "eval", "--model", footage.model, "--data", data, "--out", out, "--window", 8, "--json"
        ).out
    )
    assert (
        result["absent"] == {"precision": 100, "recall": 100, "f1": 100}
        and result["events"]["f1"] == 100
    )
    assert (
        result["set_iou"] > 80
        and json.loads(cli("score", out, "--json").out)["set_iou"] == result["set_iou"]
    )
    searched = Grounder(footage.model).ground(footage.a, [row["query"] for row in rows])
    stored = helpers.read_rows(out / "predictions.jsonl")
    assert [sorted(map(tuple, row["spans"])) for row in stored] == [each.spans for each in searched]
    assert evaluate(footage.model, data)["set_iou"] == result["set_iou"]
    assert evaluate(footage.model, data, window=0)["set_iou"] < 50


def test_confidence_ranks_right_answers_first_and_the_report_draws_it(demo, cli, tmp_path):
    """Some queries ask for a colour that is not there, and the demo's teacher must name a span."""
    rows = [
        row | {"video": str(demo.folder / row["video"])} for row in helpers.read_rows(demo.test)
    ]
    shown = {(row["video"], row["query"]) for row in rows}
    asked = {(video, query) for video, _ in shown for _, query in shown}
    rows += [
        {"video": video, "query": query, "spans": []} for video, query in sorted(asked - shown)
    ]
    data, out = helpers.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    done = cli("eval", "--model", demo.teacher, "--data", data, "--out", out, "--json", report=True)
    ranked = json.loads(done.out)["confidence"]
    assert ranked["auc"] > 0.8 and ranked["curve"][0]["kept"] == 100 > ranked["curve"][-1]["kept"]
    assert "share of spans kept" in (out / "report.html").read_text().lower()
