"""Nothing is called absent in a video that was only partly read."""

import json
from dataclasses import replace

import pytest
from scripted import ScriptedModel, model_set, sample_of, write_video

from video_opd.grounding.spans import Span
from video_opd.inference.consistency import answer_with_confidence
from video_opd.inference.loaded_video import decode_video
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.search import search
from video_opd.inference.window_results import WindowLog
from video_opd.storage.cache import ResultCache
from video_opd.video.container import Container

UNREAD = (Span(3, 4), Span(16, 16))
REMARKS = ("The frame rate is a guess.",)
BOTH = ["agreement", "shift"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", ".rr.............")


@pytest.fixture
def answer(video):
    """Return a function that answers a query in a single pass, on partly read footage."""

    def answer(query, checks=BOTH, model=None):
        models = model_set(model)
        samples = [sample_of(video, query)]
        loaded = decode_video(models, samples)
        footage = loaded.videos[models.student]
        loaded.videos[models.student] = replace(footage, unread=UNREAD, remarks=REMARKS)
        return answer_with_confidence(loaded, samples, checks)[0]

    return answer


@pytest.mark.parametrize("checks", [[], BOTH])
def test_none_becomes_incomplete_which_is_no_answer(checks, answer):
    prediction = answer("green", checks)

    assert prediction.status == Status.INCOMPLETE
    assert prediction.answer_spans is None
    assert not prediction.confidence


def test_a_hit_stays_and_carries_what_reading_has_shown(answer):
    prediction = answer("red")

    assert prediction.scored_spans == [((1, 3), 1)]
    assert prediction.unread == UNREAD
    assert prediction.remarks == REMARKS


def test_a_dropped_guess_leaves_the_answer_incomplete(answer):
    prediction = answer("green", model=ScriptedModel(lambda question: "0-1")).above_threshold(0.5)

    assert prediction.status == Status.INCOMPLETE
    assert prediction.unread == UNREAD


@pytest.mark.parametrize("checks", [[], BOTH])
def test_a_stored_prediction_keeps_its_marks(checks, answer):
    prediction = answer("green", checks)

    stored = json.loads(json.dumps(prediction.to_json()))
    restored = Prediction.from_json(prediction.sample, stored)

    assert restored.status == Status.INCOMPLETE
    assert restored.unread == UNREAD
    assert restored.remarks == REMARKS


def test_a_resumed_search_knows_what_its_stored_windows_could_not_read(
    video, tmp_path, monkeypatch
):
    samples = [sample_of(video, "green")]
    log = WindowLog(ResultCache(tmp_path / "windows.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(Container, "unread", UNREAD)
        (first,) = search(model_set(), samples, 8, BOTH, log)

    (resumed,) = search(model_set(), samples, 8, BOTH, log)

    assert first.status == Status.INCOMPLETE
    assert resumed.status == Status.INCOMPLETE
    assert resumed.unread == UNREAD
