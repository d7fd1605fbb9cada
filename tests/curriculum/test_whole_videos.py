"""Checking a model on whole videos, for a run whose events happen once."""

from dataclasses import replace

import pytest
from scripted import ScriptedModel, failures_of, find_colour, model_set, sample_of, write_video

from video_opd.curriculum.teacher_check import check_student, check_teacher, checked_answers
from video_opd.curriculum.verdicts import CheckConfig, Overruling
from video_opd.data.windows import window_samples
from video_opd.distributed.videos import attach_fingerprints
from video_opd.grounding.spans import Span

CONFIG = CheckConfig("both", threshold=0.6, label_threshold=0.5, teaches_spans=True)
SEARCH = {"single_span": True, "window": 4, "window_stride": 1}
# What the windows of 4 s, one for each second, show of the red from 2 to 4 s.
PARTS_OF_RED = [(Span(2, 4),), (Span(1, 3),), (Span(0, 2),), (Span(0, 1),), ()]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Return a video of 8 s that is red from 2 to 4 s, and blue in its last second."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", "..rr...b")


def searcher(script=find_colour, **settings):
    return ScriptedModel(script, **SEARCH | settings)


def windows_of(*samples):
    attach_fingerprints(samples)
    durations = {sample.clip_id: sample.clip.length if sample.clip else 8 for sample in samples}
    return window_samples(samples, 4, durations, stride=1)


@pytest.fixture
def red(video):
    return windows_of(sample_of(video, "red"))


@pytest.fixture
def check(tmp_path):
    """Return a function that checks a teacher for a student whose events happen once."""

    def check(teacher, windows, config=CONFIG, student=None, **options):
        models = model_set(student or searcher(), teacher)
        return check_teacher(models, windows, config, tmp_path, failures_of(windows), **options)

    return check


def spans_of(checked):
    return [sample.verdict.spans for sample in checked.samples]


def errs_in_the_last_window(question):
    """Find the colour, but give a false greedy answer in the window that ends in blue."""
    is_last = find_colour(replace(question, query="blue")) != "none"
    return "3-4" if is_last and question.seed is None else find_colour(question)


def only_when_greedy(question):
    return "none" if question.seed else find_colour(question)


def never_says_none(question):
    return find_colour(question).replace("none", "1-3")


def test_each_window_gets_its_part_of_the_videos_span_in_one_pass(check, red):
    teacher = searcher()

    checked = check(teacher, red)

    assert spans_of(checked) == PARTS_OF_RED
    assert all(sample.verdict.passed for sample in checked.samples)
    assert len(teacher.videos_read) == 5


def test_the_other_windows_overrule_a_false_answer(check, red):
    assert spans_of(check(searcher(errs_in_the_last_window), red)) == PARTS_OF_RED


def test_a_clips_windows_are_counted_from_its_own_start(check, video):
    windows = windows_of(sample_of(video, "red", clip=Span(1, 7)))

    assert spans_of(check(searcher(), windows)) == PARTS_OF_RED[1:4]


def test_a_video_that_is_too_short_to_cut_is_checked_as_it_is(check, video):
    windows = windows_of(sample_of(video, "red", clip=Span(1, 5)))

    assert spans_of(check(searcher(), windows)) == [(Span(1, 3),)]


def test_each_expert_searches_for_its_own_samples(video, tmp_path):
    windows = windows_of(sample_of(video, "red"), sample_of(video, "blue", route="b"))
    teacher = searcher()
    expert = searcher(name="expert")
    models = model_set(searcher(), teacher, experts={"b": expert})

    check_teacher(models, windows, CONFIG, tmp_path, failures_of(windows))

    assert set(teacher.greedy_queries) == {"red"}
    assert set(expert.greedy_queries) == {"blue"}


@pytest.mark.parametrize(
    "script", [lambda _: "0-4", lambda _: "1-2", lambda _: "what?", only_when_greedy]
)
def test_a_blind_or_unsure_teacher_fails_on_every_window(script, check, red):
    checked = check(searcher(script), red)

    assert not any(sample.verdict.passed for sample in checked.samples)


def test_a_teacher_that_cannot_say_none_does_not_pass_with_a_false_span(check, tmp_path):
    sample = sample_of(write_video(tmp_path / "b.mp4", ".....r......"), "red")
    attach_fingerprints([sample])
    windows = window_samples([sample], 4, {sample.clip_id: 12})

    checked = check(searcher(never_says_none, window_stride=0), windows)

    assert checked.report["passed"] == 0


def test_a_correction_moves_the_videos_span_and_a_sliver_of_it_is_no_target(check, red):
    class Later(Overruling):
        def corrected(self, sample, spans):
            return tuple(span.shifted(1.75) for span in spans)

    checked = check(searcher(), red, overruling=Later())

    # The span is now 3.75 to 5.75 s. The first window is not left to self-teaching either.
    assert spans_of(checked)[:3] == [None, (Span(2.75, 4),), (Span(1.75, 3.75),)]
    assert not checked.samples[0].rejected


def test_a_rejected_span_fails_all_of_its_videos_windows(check, video):
    windows = windows_of(sample_of(video, "red", ruled_out=(Span(2, 4),)))

    checked = check(searcher(), windows)

    assert all(sample.rejected for sample in checked.samples)


def test_a_stored_search_is_not_repeated(check, red):
    first = check(searcher(), red)
    teacher = searcher()

    second = check(teacher, red)

    assert second.samples == first.samples
    assert not teacher.questions


def test_a_search_with_another_stride_is_not_taken_from_the_cache(check, red):
    check(searcher(), red)
    teacher = searcher(window_stride=2)

    check(teacher, red)

    assert len(teacher.videos_read) == 3


def test_a_greedy_search_is_not_taken_for_one_with_sampled_answers(check, red):
    sampled = check(searcher(only_when_greedy), red)
    greedy = check(searcher(only_when_greedy), red, replace(CONFIG, kind="shift"))

    assert (sampled.report["passed"], greedy.report["passed"]) == (0, 1)


@pytest.mark.parametrize(
    ("student_settings", "teacher_settings", "teaches_spans"),
    [
        ({"single_span": False}, {}, True),
        ({}, {"single_span": False}, True),
        ({}, {"sets": False}, True),
        ({}, {"name": "http://teacher"}, True),
        ({}, {}, False),
    ],
)
def test_where_a_search_does_not_suit_each_window_keeps_its_own_answer(
    student_settings, teacher_settings, teaches_spans, check, red
):
    teacher = searcher(lambda _: "1-2", **teacher_settings)
    config = replace(CONFIG, teaches_spans=teaches_spans)

    checked = check(teacher, red, config, searcher(**student_settings))

    assert spans_of(checked) == [(Span(1, 2),)] * 5


def test_the_students_pseudo_labels_come_from_a_search(red):
    models = model_set(searcher(errs_in_the_last_window))

    result = check_student(models, red, CONFIG, failures_of(red))

    assert [result.spans[window.key] for window in red] == PARTS_OF_RED


def test_an_unreadable_answer_is_no_pseudo_label_even_unchecked(red):
    models = model_set(searcher(lambda _: "what?"))

    result = check_student(models, red, replace(CONFIG, kind="none"), failures_of(red))

    assert not result.spans


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_vetting_measures_a_whole_video_whichever_of_its_windows_it_holds(role, video):
    *_, empty_window = windows_of(sample_of(video, "red", (2, 4)))

    (answer,) = checked_answers(model_set(searcher(), searcher()), [empty_window], CONFIG, role)

    assert answer.sample.spans == answer.spans == (Span(2, 4),)
