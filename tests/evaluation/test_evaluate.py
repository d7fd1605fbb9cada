import json

import helpers
import pytest
import tiny
from PIL import Image

from video_opd import evaluate, read_video, train
from video_opd.demo.videos import write_video
from video_opd.engine.session import LocalSession
from video_opd.evaluation.score import score
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError


@pytest.fixture
def asked(monkeypatch):
    """The queries that reach the model, video by video. It stops with Ctrl-C at `asked.limit` videos."""

    class Asked(list):
        limit = None

    seen, answer = Asked(), LocalSession.answer

    def spy(session, queries, *how):
        if len(seen) == seen.limit:
            raise KeyboardInterrupt
        seen.append(queries)
        return answer(session, queries, *how)

    monkeypatch.setattr(LocalSession, "answer", spy)
    return seen


def test_the_folder_holds_the_protocol_and_scores_the_same_again(demo, tmp_path):
    rows = [
        row | {"spans": [[20, 21], [row.pop("start"), row.pop("end")]]}
        for row in helpers.read_rows(demo.test)
    ]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    result = evaluate(demo.student, data, demo.folder, tmp_path / "out", video_tokens=99)
    protocol = json.loads((tmp_path / "out" / "scores.json").read_text())["protocol"]
    assert (protocol["prompt"], protocol["fps"], protocol["video_tokens"]) == (
        "When is {query} shown?",
        2,
        99,
    )
    assert (
        protocol["model"] == str(demo.student)
        and {"video-opd", "transformers"} <= protocol["versions"].keys()
    )
    assert result["intervals"]["miou"][0] < result["miou"] < result["intervals"]["miou"][1]
    assert result["by"]["video_length"]["up to 30 s"]["samples"] == 16
    for path in (tmp_path / "out", tmp_path / "out" / "timelens.jsonl"):
        for labels in (None, data):
            again = score([path], labels)
            assert (again["samples"], again["miou"], again["r@0.7"]) == (
                16,
                result["miou"],
                result["r@0.7"],
            )


def test_it_goes_on_after_a_stop(demo, asked, tmp_path, monkeypatch):
    whole = evaluate(demo.student, demo.test, out=tmp_path / "whole")
    asked.limit = 6
    with pytest.raises(KeyboardInterrupt):
        evaluate(demo.student, demo.test, out=tmp_path / "out")
    log = tmp_path / "out" / "answers.partial.jsonl"
    log.write_bytes(log.read_bytes()[:-9])  # as a kill in mid write leaves it
    asked.limit = None
    assert evaluate(demo.student, demo.test, out=tmp_path / "out") == whole
    assert [len(set(queries)) for queries in asked[4:]] == [4, 4, 1, 4, 4]
    assert (
        len({(tmp_path / name / "predictions.jsonl").read_text() for name in ("whole", "out")}) == 1
    )
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    assert evaluate(demo.student, demo.test, out=tmp_path / "out") == whole


def test_another_evaluations_folder_is_refused(demo, copy, tmp_path):
    model = copy(demo.student)
    evaluate(model, demo.test, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match="differs in fps"):
        evaluate(model, demo.test, out=tmp_path, fps=1)
    with pytest.raises(UserError, match="differs in the samples"):
        evaluate(model, demo.train, out=tmp_path)
    tiny.edit_network(model, lambda network: network.get_decoder().norm.weight.add_(1))
    with pytest.raises(UserError, match="differs in the model's weights"):
        evaluate(model, demo.test, out=tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_bad_videos_and_samples_are_misses(cli, demo, tmp_path):
    rows = helpers.read_rows(demo.test)
    good = evaluate(demo.teacher, demo.test)["miou"]
    (tmp_path / "broken.mp4").touch()
    faults = [{"video": "broken.mp4"}, {"video": "absent.mp4"}, {"query": ""}, {"end": 0}]
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [*rows, *(rows[0] | f for f in faults), {"video": "v", "query": "x"}]
    )
    arguments = [
        "eval",
        "--model",
        demo.teacher,
        "--data",
        data,
        "--videos",
        demo.folder,
        "--out",
        tmp_path / "out",
    ]
    shown = cli(*arguments).out
    assert all(
        text in shown
        for text in ("3 failed", "broken.mp4", "absent.mp4", "line 19: the query is missing")
    )
    for result in (
        json.loads(cli(*arguments, "--json").out),
        score([tmp_path / "out"]),
        score([tmp_path / "out"], data),
    ):
        assert (result["samples"], result["miou"]) == (20, pytest.approx(good * 16 / 20))
    (tmp_path / "broken.mp4").write_bytes(demo.video.read_bytes())
    assert json.loads(cli(*arguments, "--json").out)["failed"] == 2


def test_it_stops_early_when_most_videos_are_bad(demo, asked, tmp_path):
    for index in range(100):  # the few that are opened beforehand are good
        (tmp_path / f"{index}.mp4").write_bytes(b"" if index % 10 else demo.video.read_bytes())
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [{"video": i, "query": "x", "start": 0, "end": 1} for i in range(100)]
    )
    with pytest.raises(UserError, match=r"videos tried cannot be read.*not a video"):
        evaluate(demo.teacher, data)
    assert len(asked) == 2


def test_clips_of_a_longer_video_and_of_a_folder_of_frames(demo, tmp_path):
    frames = [
        frame for video in (demo.video, demo.other_video) for frame in read_video(video).frames
    ]
    write_video(tmp_path / "long.mp4", frames, 2)
    (tmp_path / "pictures").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / "pictures" / f"{index}.png")
    for video in ("long", "pictures"):
        rows = [
            row
            | {"video": video, "clip_start": 8 * (i // 4), "clip_end": 8 * (i // 4) + 8, "fps": 2}
            for i, row in enumerate(helpers.read_rows(demo.test)[:8])
        ]
        data = helpers.write_rows(tmp_path / "a.jsonl", rows)
        assert evaluate(demo.teacher, data)["miou"] > 90
        train(student=demo.student, teacher=demo.teacher, data=data, out=tmp_path / f"run-{video}")
        assert helpers.read_rows(tmp_path / f"run-{video}" / "metrics.jsonl")[0]["videos"] == 2


def test_multiple_choice_on_the_same_engine(cli, demo, asked, tmp_path):
    """A model taught to open every answer with "B." is right exactly where B is."""
    settings = {
        "prompt": "{query}",
        "answer_format": "B. {start:.0f}-{end:.0f}",
        "learning_rate": 5e-3,
    }
    rows = [
        {"video": str(demo.video), "query": f"Which?{' A. up' * n}", "start": 1, "end": 2}
        for n in range(0, 24, 4)
    ]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    model = train(
        student=demo.student, method="sft", data=data, out=tmp_path / "run", steps=60, **settings
    )["model"]

    def entry(answer):
        return {"question": "Which?\nA. up\nB. down", "answer": answer}

    questions = {
        "test-0000": {"speed": [entry("B. down")], "order": [entry("A. up"), entry("B. down")]}
    }
    data = helpers.write_rows(tmp_path / "questions.json", [questions])
    result = evaluate(model, data, demo.folder, tmp_path / "out")
    assert asked == [["Which?\nA. up\nB. down"] * 3]
    assert "letter" in result["protocol"]["prompt"]
    assert {name: part["accuracy"] for name, part in result["by"]["category"].items()} == {
        "speed": 100,
        "order": 50,
    }
    assert "66.67" in cli("score", tmp_path / "out").out
    with pytest.raises(UserError, match="only eval takes"):
        train(student=model, teacher=model, data=data, out=tmp_path / "refused")
