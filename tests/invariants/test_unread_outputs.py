"""Footage that was not read is never reported as empty, by any command.

Each case is a real file that is damaged at a seeded place, before its only blue event is over.
"""

from pathlib import Path
from random import Random

import helpers
import numpy as np
import pytest
from scripted import ScriptedModel, model_set
from training.runs import recorded_answers, train_in

from video_opd import evaluate, ground, label, load_samples, read_video

SECONDS = 24
RATE = 10
RED = [1, 3]
BLUE = [20, 22]
RAW_STREAM = Path(__file__).parents[1] / "video" / "files" / "raw_no_rate_5fps.hevc"


def draw(index, size):
    # The noise gives each second about as many bytes, so that a place in the file is a time.
    frame = np.random.default_rng(index).integers(0, 60, (*size, 3), np.uint8)
    for channel, (start, end) in ((0, RED), (2, BLUE)):
        if start <= index / RATE < end:
            frame[..., channel] = 255
    return frame


@pytest.fixture(scope="module", params=["cut.mkv", "cut.ts", "zeros.mkv"])
def damaged(request, tmp_path_factory):
    """Return a folder's only video, which is cut off or ends in zeros."""
    path = tmp_path_factory.mktemp("videos") / request.param
    helpers.steady(path, SECONDS, RATE, size=(32, 32), draw=draw, options={"g": "10"})

    content = path.read_bytes()
    length = round(Random(request.param).uniform(0.5, 0.7) * len(content)) | 1
    padded_length = len(content) if request.param.startswith("zeros") else 0
    path.write_bytes(content[:length].ljust(padded_length, b"\0"))
    return path


@pytest.fixture(params=[0, 8], ids=["single pass", "search"])
def window(request, monkeypatch):
    """Return a window, with which a scripted model answers in the place of any other."""

    def load_model(files, options):
        return model_set(ScriptedModel(window=request.param))

    monkeypatch.setattr("video_opd.labelling.prediction_job.load_model", load_model)
    monkeypatch.setattr("video_opd.evaluation.evaluate.load_model", load_model)
    return request.param


def test_ground_calls_nothing_absent_and_warns_each_time(
    damaged, window, footage, tmp_path, caplog
):
    for _ in range(2):
        caplog.clear()
        red, blue = ground(
            footage.model, damaged, ["red", "blue"], window=window, out=tmp_path / "a.csv"
        )

        assert red["spans"] == [tuple(RED)]
        assert blue["status"] == "incomplete"
        assert "Only a part of these videos could be read" in caplog.text
        assert not any(sample.absent for sample in load_samples(tmp_path / "a.csv"))


def test_label_writes_no_none(damaged, window, footage, tmp_path):
    out = tmp_path / "labels.jsonl"

    report = label(footage.model, out, videos=damaged.parent, queries="blue", window=window)

    assert list(report["unread"]) == [damaged.name]
    assert not any(sample.labelled for sample in load_samples(out))


def test_eval_gives_no_credit_for_none_each_time(damaged, window, footage, tmp_path):
    rows = [{"video": str(damaged), "query": "blue", "spans": []}]

    for _ in range(2):
        scores = evaluate(footage.model, rows, window=window, out=tmp_path)

        assert scores["miou"] == 0
        assert any("Only a part could be read" in remark for remark in scores["remarks"])


def test_train_learns_no_none_and_validates_none(damaged, footage, tmp_path):
    held_out = tmp_path / damaged.name
    held_out.write_bytes(damaged.read_bytes()[:-2])
    job = {"student": footage.model, "method": "sft", "window": 0, "steps": 1}
    job["data"] = [
        {"video": str(damaged), "query": "the red square", "spans": [RED]},
        {"video": str(damaged), "query": "the blue square", "spans": []},
    ]
    job["val_data"] = [{"video": str(held_out), "query": "the blue square", "spans": [BLUE]}]

    with recorded_answers() as answers:
        run = train_in(tmp_path / "run", job)

    (validated,) = helpers.read_rows(run.out / "validation" / "before.jsonl")
    assert [answer.text for answer in answers] == ["1-3"]
    assert validated["status"] != "absent"
    assert validated["unread"]


def test_a_transport_stream_that_is_cut_at_any_byte_of_a_packet_is_marked(tmp_path):
    whole = helpers.steady(tmp_path / "whole.ts", 2, RATE, size=(32, 32), draw=draw)
    content = whole.read_bytes()
    packet_start = len(content) // 2 // 188 * 188

    unmarked = []
    for offset in range(1, 188):
        cut = tmp_path / f"{offset}.ts"
        cut.write_bytes(content[: packet_start + offset])
        if not read_video(cut).unread:
            unmarked.append(offset)
    assert unmarked == []


def test_a_guessed_frame_rate_is_warned_of_each_time(window, footage, tmp_path, caplog):
    for _ in range(2):
        caplog.clear()
        ground(footage.model, RAW_STREAM, "red", window=window, out=tmp_path / "a.jsonl")

        assert "a guess of 25 frames a second" in caplog.text


def test_eval_remarks_on_a_guessed_frame_rate(window, footage):
    rows = [{"video": str(RAW_STREAM), "query": "red", "spans": [RED]}]

    remarks = evaluate(footage.model, rows, window=window)["remarks"]

    assert any("a guess of 25 frames a second" in remark for remark in remarks)
