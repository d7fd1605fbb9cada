"""The search in sliding windows, with a scripted model whose every answer is known."""

import pytest
from scripted import (
    ScriptedModel,
    as_text,
    find_colour,
    in_turn,
    model_set,
    sample_of,
    spans_of_colour,
    write_video,
)

from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Status
from video_opd.inference.search import search
from video_opd.inference.window_results import WindowLog
from video_opd.storage.cache import ResultCache
from video_opd.video.container import Container

# It lasts 40 s, which is nine windows of 8 s. The blue event is longer than two of them.
SECONDS = ".rr...rrrr.." + "b" * 19 + "......rrr"
RED = [(1, 3), (6, 10), (37, 40)]
BLUE = [(12, 31)]
WINDOW_COUNT = 9


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", SECONDS)


@pytest.fixture
def find(video):
    """Return a function that searches the video for some colours."""

    def find(model, *queries, window=8, checks=(), log=None, videos_at_once=1):
        samples = [sample_of(video, query) for query in queries]
        models = model_set(model, videos_at_once=videos_at_once)
        single_span = model.prompt_builder.spec.single_span
        return search(models, samples, window, checks, log, single_span=single_span)

    return find


def as_json(predictions):
    return [prediction.to_json() for prediction in predictions]


@pytest.mark.parametrize("videos_at_once", [1, 4])
def test_every_occurrence_is_found_whole_in_the_videos_own_time(videos_at_once, find):
    red, blue = find(ScriptedModel(), "red", "blue", videos_at_once=videos_at_once)

    assert red.spans == RED
    assert blue.spans == BLUE


def test_a_query_that_every_window_denies_is_absent_after_one_pass_for_each(find):
    model = ScriptedModel()

    (green,) = find(model, "green")

    assert green.status == Status.ABSENT
    assert [video.duration for video in model.videos_read] == [8] * WINDOW_COUNT


def test_a_query_that_no_window_answers_readably_is_not_called_absent(find):
    (red,) = find(ScriptedModel(lambda question: "what?"), "red")

    assert red.status == Status.UNPARSED
    assert red.confidence == 0


def test_reversed_spans_are_no_denial_either(find):
    (red,) = find(ScriptedModel(lambda question: "5-2"), "red")

    assert red.status == Status.UNPARSED


def test_none_is_unsure_if_most_windows_gave_no_readable_answer(find):
    (green,) = find(ScriptedModel(in_turn("none", *["what?"] * (WINDOW_COUNT - 1))), "green")

    assert green.confidence == round(1 / WINDOW_COUNT, 3)


def test_more_queries_cost_no_more_passes(find):
    asked_once = ScriptedModel()
    asked_twice = ScriptedModel()

    find(asked_once, "red", "blue")
    find(asked_twice, "red", "blue", "red", "blue")

    assert len(asked_twice.videos_read) == len(asked_once.videos_read)


def test_the_video_is_decoded_once(find, monkeypatch):
    decodes = []
    frames_at = Container.frames_at

    def recording_frames_at(container, times):
        decodes.append(times)
        return frames_at(container, times)

    monkeypatch.setattr(Container, "frames_at", recording_frames_at)
    find(ScriptedModel(), "red", "blue")

    assert len(decodes) == 1


def test_only_the_first_and_the_last_window_get_a_shift_check(find):
    model = ScriptedModel()

    find(model, "green", checks=["agreement", "shift"])

    assert len(model.videos_read) == WINDOW_COUNT + 2


def test_a_guess_that_the_other_windows_do_not_repeat_is_voted_down(find):
    (green,) = find(ScriptedModel(lambda question: "0-1"), "green", checks=["agreement"])

    assert green.above_threshold(None).status == Status.ABSENT


@pytest.mark.parametrize("text", ["0-8", "0-6", "1-7"])
def test_the_same_long_span_in_every_window_is_neither_a_hit_nor_a_sure_none(text, find):
    (green,) = find(ScriptedModel(lambda question: text), "green", checks=["agreement", "shift"])

    assert green.above_threshold(None).spans == []
    assert green.above_threshold(None).confidence < 0.5


def test_a_real_event_that_fills_windows_is_sure(find):
    (blue,) = find(ScriptedModel(), "blue", checks=["agreement", "shift"])

    assert blue.scored_spans == [(BLUE[0], 1)]


def test_a_coarse_windows_rough_span_is_refined_at_the_models_own_window(find):
    def rough_on_long_windows(question):
        spans = spans_of_colour(question)
        if question.video.duration > 8:
            spans = [Span(max(0, start - 1), end + 1) for start, end in spans]
        return as_text(spans)

    (red,) = find(ScriptedModel(rough_on_long_windows, window=8), "red", window=20)

    assert red.spans == RED


@pytest.mark.parametrize("passes_before_stop", [1, 4, 8])
def test_a_stopped_search_resumes_to_the_same_result(passes_before_stop, find, tmp_path):
    def stop_early(question):
        if len(stopped_model.videos_read) > passes_before_stop:
            raise KeyboardInterrupt
        return find_colour(question)

    def open_log():
        return WindowLog(ResultCache(tmp_path / "windows.jsonl"))

    whole_model = ScriptedModel()
    expected = find(whole_model, "red", "blue")

    stopped_model = ScriptedModel(stop_early)
    with pytest.raises(KeyboardInterrupt):
        find(stopped_model, "red", "blue", log=open_log())
    resumed_model = ScriptedModel()
    resumed = find(resumed_model, "red", "blue", log=open_log())

    assert as_json(resumed) == as_json(expected)

    # At most the window in hand is done again, with the refinements that it had begun.
    repeated = passes_before_stop + len(resumed_model.videos_read) - len(whole_model.videos_read)
    assert repeated <= 3


def test_stored_windows_serve_only_the_same_queries(find, tmp_path):
    log = WindowLog(ResultCache(tmp_path / "windows.jsonl"))
    find(ScriptedModel(), "red", log=log)
    model = ScriptedModel()

    (red,) = find(model, "red", log=log)
    (blue,) = find(ScriptedModel(), "blue", log=log)

    assert not model.videos_read
    assert red.spans == RED
    assert blue.spans == BLUE


@pytest.mark.parametrize(("stride", "window_count"), [(1, 33), (0.01, 65), (100, WINDOW_COUNT)])
def test_a_stride_lies_between_one_frame_and_half_a_window(stride, window_count, find):
    model = ScriptedModel(window_stride=stride, single_span=True)

    find(model, "green")

    assert len(model.videos_read) == window_count


def test_a_search_for_every_occurrence_takes_no_stride(find):
    model = ScriptedModel(window_stride=1)

    find(model, "green")

    assert len(model.videos_read) == WINDOW_COUNT


def test_a_query_about_order_counts_occurrences_even_with_a_single_span(find):
    queries = ["the first time red", "red", "the last time red"]

    first, best, last = find(ScriptedModel(single_span=True), *queries)

    assert first.spans == [(1, 3)]
    assert best.spans == [(6, 10)]
    assert last.spans == [(37, 40)]


@pytest.mark.parametrize("answer", ["0 - 8", "0 - 1", "7 - 8"])
def test_a_single_span_from_a_model_that_ignores_the_video_has_no_confidence(answer, find):
    model = ScriptedModel(lambda _: f"{answer} seconds", single_span=True)

    (green,) = find(model, "green", checks=["agreement", "shift"])

    assert [confidence for _, confidence in green.scored_spans] == [0]


def test_a_single_span_is_the_best_supported_one_and_needs_no_refinement(find):
    model = ScriptedModel(single_span=True)

    red, green = find(model, "red", "green")

    assert red.spans == [(6, 10)]
    assert green.status == Status.ABSENT
    assert len(model.videos_read) == WINDOW_COUNT


def only_when_sampled(greedy_answer):
    """Return a script that finds the colour only in its sampled answers."""
    return lambda question: find_colour(question) if question.seed else greedy_answer


@pytest.mark.parametrize("greedy_answer", ["none", "it is hard to say"])
def test_sampled_answers_share_the_vote_for_a_single_span(greedy_answer, find):
    model = ScriptedModel(only_when_sampled(greedy_answer), single_span=True)

    (blue,) = find(model, "blue", checks=["agreement"])

    assert blue.spans == BLUE
    assert blue.confidence == round(8 / 9, 3)


def test_without_the_agreement_check_only_greedy_answers_vote(find):
    (blue,) = find(ScriptedModel(only_when_sampled("none"), single_span=True), "blue")

    assert blue.status == Status.ABSENT
