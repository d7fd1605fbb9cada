"""A `Predictor` chooses between a single pass and a search, and among the consistency checks."""

import pytest
from scripted import ScriptedModel, model_set, sample_of, write_video

from video_opd.config.inputs import InputSpec
from video_opd.inference.prediction import Status
from video_opd.inference.predictor import Predictor, choose_checks, search_window


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Return a video of 20 s that is red from 2 to 4 s and from 15 to 17 s."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", "..rr...........rr...")


@pytest.mark.parametrize(
    ("model_window", "duration", "window"),
    [(8, 8.1, 0), (8, 20, 8), (0, 1000, 0), (None, 384, 0), (None, 385, 128)],
)
def test_only_a_video_well_beyond_the_window_is_searched(model_window, duration, window):
    assert search_window(InputSpec(window=model_window), duration) == window


@pytest.mark.parametrize(
    ("model_window", "searches", "is_searched"),
    [(8, True, True), (8, False, False), (0, True, False)],
)
def test_a_search_needs_both_the_permission_and_a_window(
    model_window, searches, is_searched, video
):
    model = ScriptedModel(window=model_window)

    (prediction,) = Predictor(model_set(model), searches=searches).predict(
        [sample_of(video, "red")]
    )

    assert prediction.searched == is_searched
    assert (len(model.videos_read) > 1) == is_searched
    assert prediction.spans == [(2, 4), (15, 17)]


def test_without_sets_only_the_first_span_counts_and_none_is_no_answer(video):
    samples = [sample_of(video, "red"), sample_of(video, "blue")]

    red, blue = Predictor(model_set(), sets=False).predict(samples)

    assert red.spans == [(2, 4)]
    assert blue.status == Status.UNPARSED


def test_a_query_is_asked_once_and_without_its_outer_spaces(video):
    model = ScriptedModel()
    samples = [sample_of(video, " red "), sample_of(video, "red")]

    predictions = Predictor(model_set(model)).predict(samples)

    assert model.greedy_queries == ["red"]
    assert [prediction.sample for prediction in predictions] == samples


def test_in_the_teachers_role_each_sample_goes_to_its_expert_and_none_to_the_student(video):
    student = ScriptedModel()
    teacher = ScriptedModel(lambda question: "0-1")
    expert = ScriptedModel(lambda question: "5-6")
    models = model_set(student, teacher, experts={"sport": expert})
    samples = [sample_of(video, "red", route=route) for route in ("sport", "", "sport")]

    predictions = Predictor(models, role="teacher").predict(samples)

    assert [prediction.text for prediction in predictions] == ["5-6", "0-1", "5-6"]
    assert len(expert.videos_read) == 1
    assert not student.videos_read


@pytest.mark.parametrize(
    ("setting", "spec_settings", "may_be_absent", "checks"),
    [
        ("auto", {"sets": True}, True, ("agreement", "shift")),
        ("auto", {"sets": False}, True, ("agreement", "shift")),
        ("auto", {"sets": False}, False, ("agreement", "shift if whole")),
        ("auto", {"thinking": True}, True, ("shift",)),
        ("both", {"thinking": True}, True, ("agreement", "shift")),
        ("none", {}, True, ()),
    ],
)
def test_auto_chooses_the_cheapest_checks_that_serve(setting, spec_settings, may_be_absent, checks):
    models = model_set(ScriptedModel(**spec_settings))

    assert choose_checks(models, setting, may_be_absent=may_be_absent) == checks


def test_frames_that_are_far_apart_are_warned_of_once(video, caplog):
    predictor = Predictor(model_set(ScriptedModel(max_frames=4)), searches=True)

    predictor.predict([sample_of(video, "red")])
    predictor.predict([sample_of(video, "blue")])

    assert caplog.text.count("its 4 frames are 5.0 s apart") == 1
    assert "Raise --max-frames" in caplog.text


@pytest.mark.parametrize(("max_frames", "window"), [(100, None), (70, 128)])
def test_a_model_with_no_window_searches_where_its_frames_would_be_far_apart(
    max_frames, window, tmp_path
):
    predictor = Predictor(model_set(ScriptedModel(max_frames=max_frames)), searches=True)

    loaded = predictor.load([sample_of(write_video(tmp_path / "a.mp4", "." * 150), "red")])

    assert getattr(loaded, "window_seconds", None) == window
