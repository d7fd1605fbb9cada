"""What training makes of a review's saved file."""

from dataclasses import replace
from pathlib import Path

import helpers
import pytest
from review_files import model_row, prepared

import video_opd
from video_opd.curriculum.verdicts import CheckConfig, CheckedAnswer, judge
from video_opd.data.filters import as_occurrences
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.review.items import Moment
from video_opd.review.review import Review
from video_opd.training.completion import Detections, completed_spans
from video_opd.utils.errors import UserError

STUDENT = Path(video_opd.__file__).parent / "demo" / "models" / "student"


@pytest.fixture
def decide(tmp_path, videos):
    """Return a function that decides hits for one query, and returns the saved file."""

    def decide(accepted=(), rejected=(), rows=()):
        labels = helpers.write_rows(tmp_path / "labels.jsonl", rows) if rows else None
        review = Review(labels, videos=videos, index=tmp_path / "index")
        for name, start, end in accepted:
            review.add(Moment(videos / f"{name}.mp4", "x", Span(start, end)))
        for name, start, end in rejected:
            review.reject(Moment(videos / f"{name}.mp4", "x", Span(start, end)), 0)
        return review.path

    return decide


def occurrences(data):
    return as_occurrences(video_opd.load_samples(data), join_rows=None)


def test_a_labelled_span_cuts_itself_out_of_a_rejection(decide):
    samples = occurrences(decide([("a", 12, 19.8)], [("a", 10, 20)]))

    assert [sample.clip for sample in samples if sample.absent] == [(10, 12)]


def test_two_accepted_hits_on_one_event_are_one_occurrence(decide):
    (sample,) = occurrences(decide([("a", 10, 14), ("a", 11, 15)]))

    assert sample.spans == ((10, 15),)


def test_a_rejected_hit_overrules_a_models_span(decide):
    rows = [model_row("a", "x", [[10, 20], [50, 54]], 0.9)]
    sample, _ = occurrences(decide(rejected=[("a", 12, 14)], rows=rows))

    assert (sample.spans, sample.partial) == (((50, 54),), True)


def test_an_added_span_overrules_a_models_none_and_is_a_persons_label(decide):
    (sample,) = occurrences(decide([("a", 10, 14)], rows=[model_row("a", "x", [], 0.9)]))

    assert (sample.spans, sample.by_model) == (((10, 14),), False)


def test_the_student_does_not_complete_a_label_with_a_rejected_span(decide):
    whole, _ = occurrences(decide([("a", 10, 14)], [("a", 20, 22)]))
    window = replace(whole, clip=Span(8, 24), spans=(Span(2, 6),))
    detections = [Detections(window, [Span(2, 6), Span(8, 9), Span(12, 14)])] * 3

    assert completed_spans(detections) == {window.key: ((2, 6), (8, 9))}


def test_a_teacher_that_names_a_rejected_span_fails_its_check():
    sample = Sample("a", "x", ruled_out=(Span(20, 22),))
    answer = CheckedAnswer(sample, (Span(19, 23),), {"agreement": 1.0, "shift": 1.0})

    (judgement,) = judge([answer], CheckConfig("both", 0.5, 0.5))
    assert not judgement.passed


def test_rejections_do_not_change_the_window(decide, videos):
    # The events are short enough for windows only if the typical video counts as long.
    rows = [{"video": "a", "query": "x", "start": 10, "end": 18, "duration": 200}]
    data = decide(rejected=[("b", start, start + 2) for start in (10, 20, 30)], rows=rows)

    assert video_opd.check(data)["plan"]["window"] == 16


@pytest.mark.slow
def test_each_rejection_is_matched_by_a_clip_of_its_length_with_an_event(decide):
    data = decide([("a", 10, 14)], [("a", 40, 42), ("b", 0, 7), ("c", 30, 31)])
    samples = prepared(data, STUDENT, window=16, negatives=1).samples

    short = [sample for sample in samples if sample.clip.length < 16]
    assert sorted(round(sample.clip.length, 3) for sample in short if sample.absent) == [1, 2, 7]
    assert sorted(round(sample.clip.length, 3) for sample in short if sample.spans) == [1, 2, 7]


@pytest.mark.slow
def test_rejections_alone_are_not_trained_on(decide):
    with pytest.raises(UserError, match="no sample that can be trained on"):
        prepared(decide(rejected=[("a", 40, 42)]), STUDENT)


@pytest.mark.slow
@pytest.mark.parametrize("rejected_video", ["a", "b", "c"])
def test_validation_takes_a_video_with_an_event(decide, rejected_video):
    accepted = [(name, 10, 14) for name in "abc" if name != rejected_video]
    run = prepared(decide(accepted, [(rejected_video, 1, 3)]), STUDENT, val_share=0.3)

    assert any(sample.spans for sample in run.held_out)


def test_the_saved_file_is_trained_on_and_scored_with_no_flags(footage, tmp_path):
    review = Review(index=tmp_path / "index")
    review.add(Moment(footage.a, "the red square", Span(*footage.truth["a", "red"][0])))
    review.reject(Moment(footage.b, "the blue square", Span(3, 5)), 0)

    run = tmp_path / "run"
    video_opd.train(student=footage.model, method="sft", data=review.path, out=run, steps=2)
    scores = video_opd.evaluate(run, review.path, confidence="none")

    assert len(helpers.metrics(run, "loss")) == 2
    assert scores["samples"] == 2
