"""Checking a model on the windows of a video whose events happen once."""

from dataclasses import replace

import pytest
from scripted import ScriptedModel, failures_of, find_colour, model_set, sample_of, write_video

from video_opd.curriculum.teacher_check import (
    cached_answers,
    check_student,
    check_teacher,
    checked_answers,
)
from video_opd.curriculum.verdicts import CheckConfig, Overruling
from video_opd.data.windows import window_samples
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.spans import Span

CONFIG = CheckConfig("both", threshold=0.6, label_threshold=0.5, teaches_spans=True)
# What the windows of 4 s, one for each second, show of the red from 2 to 4 s.
PARTS_OF_RED = [(Span(2, 4),), (Span(1, 3),), (Span(0, 2),), (Span(0, 1),), ()]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Return a video of 8 s that is red from 2 to 4 s, and blue in its last second."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", "..rr...b")


def windows_of(*samples):
    attach_fingerprints(samples)
    durations = {sample.clip_id: 8 for sample in samples}
    return window_samples(samples, 4, durations, stride=1)


@pytest.fixture
def check(tmp_path):
    """Return a function that checks a teacher for a student whose events happen once."""

    def check(teacher, windows, config=CONFIG, student=None, **options):
        models = model_set(student or ScriptedModel(single_span=True), teacher)
        return check_teacher(models, windows, config, tmp_path, failures_of(windows), **options)

    return check


def spans_of(checked):
    return [sample.verdict.spans for sample in checked.samples]


def errs_in_the_last_window(question):
    """Find the colour, except in the window that ends in blue, where the answer is a false one."""
    is_last = find_colour(replace(question, query="blue")) != "none"
    return "3-4" if is_last and question.seed is None else find_colour(question)


def test_each_window_gets_its_part_of_the_videos_span_in_one_pass(check, video):
    checked = check(ScriptedModel(), windows_of(sample_of(video, "red")))

    assert spans_of(checked) == PARTS_OF_RED
    assert checked.report["passed"] == 5
    assert checked.report["teacher_passes"] == 5


def test_the_other_windows_overrule_a_false_answer(check, video):
    checked = check(ScriptedModel(errs_in_the_last_window), windows_of(sample_of(video, "red")))

    assert spans_of(checked) == PARTS_OF_RED
    assert checked.report["passed"] == 5


def test_each_query_and_each_video_has_its_own_vote(check, video, tmp_path):
    other = write_video(tmp_path / "b.mp4", "r.......")
    samples = [sample_of(video, "red"), sample_of(video, "blue"), sample_of(other, "red")]

    checked = check(ScriptedModel(), windows_of(*samples))

    events = set()
    for sample in checked.samples:
        for span in sample.verdict.spans:
            events.add((sample.video, sample.query, span.end + sample.clip.start))
    assert events == {("a.mp4", "red", 4), ("a.mp4", "blue", 8), ("b.mp4", "red", 1)}


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (lambda question: "0-4", "agreement"),
        (lambda question: "1-2", "agreement"),
        (lambda question: "none" if question.seed else find_colour(question), "agreement"),
        (lambda question: "none", "no span"),
        (lambda question: "what?", "no span"),
    ],
)
def test_a_blind_unsure_or_silent_teacher_fails_on_every_window(script, reason, check, video):
    checked = check(ScriptedModel(script), windows_of(sample_of(video, "red")))

    assert checked.report["failed"] == {reason: 5}


def test_a_teacher_that_misses_the_event_teaches_no_none_even_unchecked(check, video):
    windows = windows_of(sample_of(video, "green"))

    checked = check(ScriptedModel(), windows, replace(CONFIG, kind="none"))

    assert spans_of(checked) == [None] * 5


def test_a_votes_none_holds_for_a_teacher_whose_own_none_does_not(check, video):
    class LaterAndNoNone(Overruling):
        def corrected(self, sample, spans):
            return tuple(span.shifted(0.25) for span in spans) or None

    windows = windows_of(sample_of(video, "red"))

    checked = check(ScriptedModel(), windows, overruling=LaterAndNoNone())

    assert spans_of(checked)[-2:] == [(Span(0.25, 1.25),), ()]


def test_stored_votes_are_not_asked_for_again(check, video):
    windows = windows_of(sample_of(video, "red"))
    first = check(ScriptedModel(), windows)
    teacher = ScriptedModel()

    second = check(teacher, windows)

    assert second.samples == first.samples
    assert not teacher.questions


def test_greedy_votes_do_not_stand_in_for_sampled_ones(check, video):
    def unsure(question):
        return "none" if question.seed else find_colour(question)

    windows = windows_of(sample_of(video, "red"))

    greedy = check(ScriptedModel(unsure), windows, replace(CONFIG, kind="shift"))
    sampled = check(ScriptedModel(unsure), windows)

    assert (greedy.report["passed"], sampled.report["passed"]) == (5, 0)


@pytest.mark.parametrize(
    ("student_settings", "config", "fields"),
    [
        ({}, CONFIG, {}),
        ({"single_span": True, "sets": False}, CONFIG, {}),
        ({"single_span": True}, replace(CONFIG, teaches_spans=False), {}),
        ({"single_span": True}, CONFIG, {"partial": True}),
        ({"single_span": True}, CONFIG, {"ruled_out": (Span(0, 1),)}),
        ({"single_span": True}, CONFIG, {"query": "red for the second time"}),
    ],
)
def test_where_a_vote_would_mislead_each_window_keeps_its_own_answer(
    student_settings, config, fields, check, video
):
    windows = [replace(window, **fields) for window in windows_of(sample_of(video, "red"))]
    student = ScriptedModel(**student_settings)

    checked = check(ScriptedModel(lambda question: "1-2"), windows, config, student)

    assert spans_of(checked) == [(Span(1, 2),)] * 5


def test_the_students_pseudo_labels_come_from_a_vote(video):
    windows = windows_of(sample_of(video, "red"))
    models = model_set(ScriptedModel(errs_in_the_last_window, single_span=True))

    result = check_student(models, windows, CONFIG, failures_of(windows))

    assert list(result.spans.values()) == PARTS_OF_RED
    assert result.report["student_passes"] == 5


def test_vetting_measures_each_model_by_its_vote(video, tmp_path):
    windows = windows_of(sample_of(video, "red", (2, 4)))
    model = ScriptedModel(errs_in_the_last_window, single_span=True)
    models = model_set(model, ScriptedModel(errs_in_the_last_window))

    student = checked_answers(models, windows, CONFIG, "student")
    served_teacher = cached_answers(models, windows, CONFIG, tmp_path)

    assert [answer.spans for answer in student] == PARTS_OF_RED
    assert [answer.spans for answer in served_teacher] == PARTS_OF_RED
