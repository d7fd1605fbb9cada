"""A grounding model checks only the index's best moments, and improves their edges and order."""

from types import SimpleNamespace

import pytest
import scripted
from scripted import ScriptedModel, model_set

from video_opd import Index
from video_opd.utils.errors import VideoError

WINDOW = 8


@pytest.fixture
def search(archive, monkeypatch):
    """Return a function that indexes one video, and searches it for red with a scripted model."""

    def search(
        seconds, script=scripted.find_colour, *, fps=1, top=10, single_span=False, **settings
    ):
        archive.index(scripted.write_video(archive.videos / "long.mp4", seconds), fps=fps)
        model = ScriptedModel(script, window=WINDOW, single_span=single_span)

        class ScriptedGrounder:
            def __init__(self, *_, **__):
                self.models = model_set(model)

        monkeypatch.setattr("video_opd.retrieval.index.Grounder", ScriptedGrounder)
        hits = Index(archive.folder, "owner/scripted", **settings).search("red", top)
        return SimpleNamespace(hits=hits, model=model)

    return search


def test_the_model_tightens_the_edges_of_a_sparse_index(search):
    (hit,) = search("." * 21 + "rr" + "." * 17, fps=0.25).hits
    assert (hit.start, hit.end, hit.confidence) == (21, 23, 1)


def test_the_model_reads_one_window_for_a_short_event(search):
    model = search("." * 50 + "rr" + "." * 50, confidence="agreement").model
    assert [video.duration for video in model.videos_read] == [WINDOW]


def test_an_event_that_runs_out_of_its_window_is_followed(search):
    (hit,) = search("." * 30 + "r" * 19 + "." * 40).hits
    assert hit.span == (30, 49)


@pytest.mark.parametrize(
    ("seconds", "span"), [("rr" + "." * 20, (0, 2)), ("." * 20 + "r", (20, 21))]
)
def test_a_window_at_an_end_of_the_video_keeps_its_length(seconds, span, search):
    result = search(seconds)

    assert result.hits[0].span == span
    assert {video.duration for video in result.model.videos_read} == {WINDOW}


def only_long_events(question):
    spans = scripted.spans_of_colour(question)
    return scripted.as_text([span for span in spans if span.length >= 2])


def test_a_moment_that_the_model_denies_goes_last_and_keeps_its_span(search):
    hits = search(".....r" + "." * 20 + "rrr.....", only_long_events).hits
    assert [(hit.span, hit.confidence) for hit in hits] == [((26, 29), 1), ((5, 6), 0)]


def test_even_for_one_hit_the_model_has_a_choice(search):
    (hit,) = search(".....r" + "." * 20 + "rrr.....", only_long_events, top=1).hits
    assert hit.span == (26, 29)


def test_a_minimum_confidence_drops_what_the_model_denies(search):
    hits = search(".....r" + "." * 20 + "rrr.....", only_long_events, min_confidence=0.5).hits
    assert [hit.span for hit in hits] == [(26, 29)]


@pytest.mark.parametrize("answer", ["0 - 0", "I cannot tell.", "0-8"])
def test_a_model_that_cannot_ground_leaves_the_hit_as_it_was(answer, search):
    best_hit = search("." * 20 + "rr" + "." * 20, lambda _: answer).hits[0]
    assert best_hit.span == (20, 22)


def test_a_video_that_fails_in_every_window_keeps_its_hits(search, monkeypatch):
    def fail(*_, **__):
        raise VideoError("It cannot be decoded.")

    monkeypatch.setattr("video_opd.inference.predictor.load_video", fail)
    hits = search(("." * 12 + "r") * 3).hits
    assert [hit.confidence for hit in hits] == [0, 0, 0]


def test_two_windows_that_show_the_same_events_give_each_once(search):
    hits = search("." * 20 + "r..r" + "." * 20).hits
    assert sorted(hit.span for hit in hits) == [(20, 21), (23, 24)]


def test_a_model_for_single_spans_still_confirms_an_event_beside_a_longer_one(search):
    hits = search("." * 10 + "rr.." + "r" * 5 + "." * 20, single_span=True).hits
    assert {hit.span: hit.confidence for hit in hits} == {(10, 12): 1, (14, 19): 1}
