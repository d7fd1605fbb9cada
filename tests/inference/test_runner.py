"""`run_over_videos` gives every video's result in order, and works only on what is not stored."""

import shutil

import pytest
from scripted import ScriptedModel, failures_of, find_colour, model_set, sample_of, write_video

from video_opd.data.samples import Sample
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.spans import Span
from video_opd.inference.caching import PredictionCache
from video_opd.inference.predictor import Predictor
from video_opd.inference.runner import run_over_videos
from video_opd.storage.cache import ResultCache
from video_opd.utils.errors import Stopped, VideoError


@pytest.fixture
def videos(tmp_path):
    """Return three videos, which are red in their first, second and third second."""
    return [
        write_video(tmp_path / "a.mp4", "r..b"),
        write_video(tmp_path / "b.mp4", ".r.b"),
        write_video(tmp_path / "c.mp4", "..rb"),
    ]


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a model over samples. All its calls share one cache file."""

    def run(samples, model=None, work=None, **model_set_fields):
        attach_fingerprints(samples)
        work = work or Predictor(model_set(model, **model_set_fields))
        cache = PredictionCache(ResultCache(tmp_path / "cache.jsonl"))
        return list(run_over_videos("Testing", samples, work, failures_of(samples), cache))

    return run


def red_samples(videos):
    return [sample_of(video, "red") for video in videos]


def texts(results):
    """Return the answers' texts, in a list for each video."""
    texts_by_video = []
    for video in results:
        texts_by_video.append([prediction.text for prediction in video.results])
    return texts_by_video


def load_no_model():
    pytest.fail("loaded a model")


@pytest.mark.parametrize(("videos_at_once", "workers"), [(1, 0), (2, 2), (8, 1)])
def test_results_come_by_video_in_the_order_of_first_appearance(
    videos_at_once, workers, videos, run
):
    first, second, third = videos
    samples = [*red_samples([third, first, second]), sample_of(third, "blue")]

    results = run(samples, videos_at_once=videos_at_once, workers=workers)

    assert texts(results) == [["2-3", "3-4"], ["0-1"], ["1-2"]]


def test_a_video_is_read_once_for_all_its_samples(videos, run):
    model = ScriptedModel()

    (result,) = run([sample_of(videos[0], "red"), sample_of(videos[0], "blue")], model)

    assert len(model.videos_read) == 1
    assert result.passes.student == 1


def test_no_model_is_loaded_when_everything_is_stored(videos, run):
    first_results = run(red_samples(videos))

    results = run(red_samples(videos), work=load_no_model)

    assert texts(results) == texts(first_results)
    assert [video.passes.student for video in results] == [0, 0, 0]


def test_a_stored_video_keeps_its_place_among_new_ones(videos, run):
    run(red_samples(videos[1:2]))
    model = ScriptedModel()

    results = run(red_samples(videos), model)

    assert texts(results) == [["0-1"], ["1-2"], ["2-3"]]
    assert len(model.videos_read) == 2


def test_a_partly_stored_video_is_asked_only_its_other_queries(videos, run):
    run([sample_of(videos[0], "blue")])
    samples = [sample_of(videos[0], query) for query in ("red", "blue", "green")]
    model = ScriptedModel()

    results = run(samples, model)

    assert model.greedy_queries == ["red", "green"]
    assert texts(results) == [["0-1", "3-4", "none"]]


def test_a_stored_answer_survives_a_rename_and_a_new_label(videos, run, tmp_path):
    run(red_samples(videos[:1]))
    renamed = videos[0].rename(tmp_path / "renamed.mp4")

    (result,) = run([sample_of(renamed, "red", (0, 2))], work=load_no_model)

    assert result.results[0].score == 0.5


def test_a_video_whose_content_changed_is_asked_again(videos, run):
    run(red_samples(videos[:1]))
    shutil.copy(videos[2], videos[0])

    assert texts(run(red_samples(videos[:1]))) == [["2-3"]]


def test_a_stop_loses_only_the_video_in_hand(videos, run):
    def stop_at_the_third_video(question):
        if find_colour(question) == "2-3":
            raise KeyboardInterrupt
        return find_colour(question)

    with pytest.raises(KeyboardInterrupt):
        run(red_samples(videos), ScriptedModel(stop_at_the_third_video))
    model = ScriptedModel()
    run(red_samples(videos), model)

    assert len(model.videos_read) == 1


def test_a_bad_video_gets_an_error_and_the_others_their_results(videos, run):
    videos[1].write_text("no video")

    results = run(red_samples(videos))

    assert texts(results) == [["0-1"], [], ["2-3"]]
    assert "b.mp4 is not a video" in str(results[1].error)


def test_a_missing_video_gets_an_error_in_its_place(videos, run):
    samples = red_samples(videos)
    samples.insert(1, Sample("gone.mp4", "red"))

    results = run(samples)

    assert texts(results) == [["0-1"], [], ["1-2"], ["2-3"]]
    assert str(results[1].error) == "The video 'gone.mp4' was not found."


def test_a_missing_video_alone_loads_no_model(videos, run):
    run(red_samples(videos))

    results = run([*red_samples(videos), Sample("gone.mp4", "red")], work=load_no_model)

    assert results[-1].error


def test_a_video_that_fails_during_the_work_is_tried_again_by_the_next_call(videos, run):
    def fail_on_the_second_video(question):
        if find_colour(question) == "1-2":
            raise VideoError("It is cut off.")
        return find_colour(question)

    failed = run(red_samples(videos), ScriptedModel(fail_on_the_second_video))[1]
    retried = run(red_samples(videos))[1]

    assert str(failed.error) == "It is cut off."
    assert texts([retried]) == [["1-2"]]


def test_the_job_stops_when_most_videos_turn_out_bad(videos, run):
    def fail(question):
        raise VideoError("It is cut off.")

    with pytest.raises(Stopped, match="2 of the 3 videos tried cannot be read"):
        run(red_samples(videos), ScriptedModel(fail))


def test_clips_of_one_file_are_separate_videos(videos, run):
    whole = sample_of(videos[2], "red")
    clip = sample_of(videos[2], "red", clip=Span(2, 4))

    assert texts(run([whole, clip])) == [["2-3"], ["0-1"]]
