"""Footage that nobody labelled is unknown, until a model that finds the labels calls it empty."""

from dataclasses import replace

import pytest

from video_opd.data.filters import mark_partial
from video_opd.data.samples import Sample
from video_opd.data.windows import window_samples
from video_opd.grounding.spans import Span
from video_opd.training.completion import (
    Detections,
    LabelCompletion,
    completed_spans,
    with_evidence,
)
from video_opd.training.config import RunConfig

LABEL = Span(1, 3)
UNKNOWN = Sample("unknown.mp4", "x", partial=True)
NOTHING_DETECTED = Detections(UNKNOWN, [])


def on_labelled_windows(*, hits, misses=0, query="x"):
    """Return a model's detections on labelled windows, of which it finds the event in `hits`."""
    detections = []
    for index in range(hits + misses):
        sample = Sample(f"{index}.mp4", query, (LABEL,), partial=True)
        detections.append(Detections(sample, [LABEL] if index < hits else []))
    return detections


def in_two_windows(samples, *, exhaustive):
    return window_samples(mark_partial(samples, exhaustive=exhaustive), 8, {"a.mp4": 16})


@pytest.mark.parametrize("exhaustive", [False, True])
def test_a_window_with_no_label_is_absent_only_if_labels_are_exhaustive(exhaustive):
    _, second_window = in_two_windows([Sample("a.mp4", "x", (LABEL,))], exhaustive=exhaustive)
    assert second_window.absent == exhaustive


def test_a_row_that_says_none_is_absent_in_every_window():
    rows = [Sample("a.mp4", "x", (LABEL,)), Sample("a.mp4", "y", absent=True)]
    samples = in_two_windows(rows, exhaustive=False)
    assert [sample.absent for sample in samples if sample.query == "y"] == [True, True]


@pytest.mark.parametrize(
    ("sample", "is_rewarded"),
    [
        pytest.param(UNKNOWN, False, id="unlabelled window of a partial label"),
        pytest.param(replace(UNKNOWN, spans=(LABEL,)), True, id="labelled window"),
        pytest.param(replace(UNKNOWN, absent=True), True, id="window completed as empty"),
        pytest.param(replace(UNKNOWN, partial=False), True, id="unlabelled video"),
    ],
)
def test_a_custom_reward_skips_only_the_unknown_windows_of_a_partial_label(sample, is_rewarded):
    def brevity(answer):
        return -len(answer)

    config = RunConfig.from_flat(student="s", data="d", out="o", method="grpo", reward=brevity)
    (policy,) = config.resolved_method.objectives
    assert policy.supervises(sample) == is_rewarded


def test_a_model_that_finds_the_labelled_events_can_call_a_window_empty():
    completed = completed_spans([*on_labelled_windows(hits=4, misses=1), NOTHING_DETECTED])
    assert completed[UNKNOWN.key] == ()


def test_a_model_that_misses_the_labelled_events_completes_nothing():
    assert completed_spans([*on_labelled_windows(hits=3, misses=2), NOTHING_DETECTED]) == {}


def test_skill_on_other_queries_does_not_vouch_for_one_that_is_missed():
    other_query = on_labelled_windows(hits=20, query="y")
    this_query = on_labelled_windows(hits=0, misses=1)
    assert UNKNOWN.key not in completed_spans([*other_query, *this_query, NOTHING_DETECTED])


def test_a_query_with_no_label_to_try_the_model_on_stays_unknown():
    other_query = on_labelled_windows(hits=5, query="y")
    assert UNKNOWN.key not in completed_spans([*other_query, NOTHING_DETECTED])


def test_a_window_with_a_detection_stays_unknown():
    detected = Detections(UNKNOWN, [Span(4, 6)])
    assert UNKNOWN.key not in completed_spans([*on_labelled_windows(hits=5), detected])


def test_a_label_keeps_its_edges_and_gains_the_occurrence_that_it_lacks():
    sample = Sample("both.mp4", "x", (LABEL,), partial=True)
    detected = Detections(sample, [Span(0, 3), Span(5, 7)])

    completed = completed_spans([*on_labelled_windows(hits=5), detected])
    assert completed[sample.key] == (LABEL, Span(5, 7))


def test_a_model_that_can_say_none_must_say_so():
    empty_windows = [replace(UNKNOWN, video=f"empty-{index}.mp4") for index in range(2)]
    nones = [Detections(sample, [], is_sure_of_none=True) for sample in empty_windows]

    completed = completed_spans([*on_labelled_windows(hits=5), *nones, NOTHING_DETECTED])
    assert completed[empty_windows[0].key] == ()
    assert UNKNOWN.key not in completed


def test_labelled_windows_are_added_for_a_query_that_lacks_them():
    labelled = [detections.sample for detections in on_labelled_windows(hits=5)]
    assert with_evidence([UNKNOWN], [UNKNOWN, *labelled]) == [UNKNOWN, *labelled[:3]]


def test_a_later_detection_withdraws_an_earlier_none():
    completion = LabelCompletion(spans={}, occupied={"detected"}, report={})
    assert completion.after({"detected": (), "other": ()}) == {"other": ()}
