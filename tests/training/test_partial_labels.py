"""Footage that nobody labelled is unknown, not empty."""

import helpers
import pytest

from video_opd import train
from video_opd.data.filters import mark_partial
from video_opd.data.samples import Sample
from video_opd.data.windows import window_samples
from video_opd.grounding.spans import Span
from video_opd.training import step
from video_opd.training.completion import (
    Detections,
    LabelCompletion,
    completed_spans,
    with_evidence,
)

LABEL = Span(1, 3)
UNKNOWN = Sample("unknown.mp4", "x", partial=True)


def labelled_detections(found, missed, query="x"):
    samples = [
        Sample(f"{index}.mp4", query, (LABEL,), partial=True) for index in range(found + missed)
    ]
    return [
        Detections(sample, [LABEL] if index < found else []) for index, sample in enumerate(samples)
    ]


@pytest.fixture
def first_events(footage, tmp_path):
    """Only the first event of each colour in each video is labelled."""
    rows = [
        row | {"spans": row["spans"][:1]} for row in helpers.read_rows(footage.data) if row["spans"]
    ]
    return helpers.write_rows(tmp_path / "first.jsonl", rows)


@pytest.fixture
def taught_nones(monkeypatch):
    """The windows on which the answer none is trained."""
    samples, written = [], step._written

    def record(video, sample, source):
        reply = written(video, sample, source)
        if reply.text == "none":
            samples.append(sample)
        return reply

    monkeypatch.setattr(step, "_written", record)
    return samples


def holds_an_event(sample, footage):
    events = footage.truth[sample.video[-5], sample.query.split()[1]]
    return any(
        min(end, sample.clip.end) - max(start, sample.clip.start) > 1 for start, end in events
    )


def run(footage, data, out, **settings):
    job = {"student": footage.model, "method": "sft", "steps": 1, "batch_size": 16}
    return train(**job | settings, data=data, videos=footage.data.parent, out=out)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_a_window_with_no_label_is_absent_only_if_labels_are_exhaustive(exhaustive):
    samples = mark_partial([Sample("a.mp4", "x", (LABEL,))], exhaustive=exhaustive)
    _, second = window_samples(samples, 8, {"a.mp4": 16})
    assert second.absent == exhaustive


def test_a_row_that_says_none_is_absent_in_every_window():
    samples = mark_partial(
        [Sample("a.mp4", "x", (LABEL,)), Sample("a.mp4", "y", absent=True)], exhaustive=False
    )
    assert [
        sample.absent for sample in window_samples(samples, 8, {"a.mp4": 16}) if sample.query == "y"
    ] == [True, True]


def test_a_model_that_finds_the_labelled_events_can_call_a_window_empty():
    completed = completed_spans([*labelled_detections(found=4, missed=1), Detections(UNKNOWN, [])])
    assert completed[UNKNOWN.key] == ()


def test_a_model_that_misses_the_labelled_events_cannot():
    assert completed_spans([*labelled_detections(found=3, missed=2), Detections(UNKNOWN, [])]) == {}


def test_skill_on_other_queries_does_not_vouch_for_one_that_is_missed():
    detections = [
        *labelled_detections(20, 0, query="y"),
        *labelled_detections(0, 1),
        Detections(UNKNOWN, []),
    ]
    assert UNKNOWN.key not in completed_spans(detections)


def test_a_window_with_a_detection_stays_unknown():
    assert UNKNOWN.key not in completed_spans(
        [*labelled_detections(5, 0), Detections(UNKNOWN, [Span(4, 6)])]
    )


def test_a_label_keeps_its_edges_and_gains_the_occurrence_that_it_lacks():
    sample = Sample("both.mp4", "x", (LABEL,), partial=True)
    completed = completed_spans(
        [*labelled_detections(5, 0), Detections(sample, [Span(0, 3), Span(5, 7)])]
    )
    assert completed[sample.key] == (LABEL, Span(5, 7))


@pytest.mark.parametrize("method", ["sft", "mixed"])
def test_none_is_taught_only_where_nothing_happens(
    method, footage, first_events, taught_nones, tmp_path
):
    teacher = {"teacher": footage.model} if method == "mixed" else {}
    run(footage, first_events, tmp_path / "run", method=method, **teacher)
    assert taught_nones
    assert not any(holds_an_event(sample, footage) for sample in taught_nones)


def test_exhaustive_labels_teach_none_on_all_other_footage(
    footage, first_events, taught_nones, tmp_path
):
    run(footage, first_events, tmp_path / "run", exhaustive_labels=True)
    assert any(holds_an_event(sample, footage) for sample in taught_nones)


def test_a_model_that_finds_nothing_is_never_taught_none(
    footage, first_events, taught_nones, random_model, tmp_path, caplog
):
    run(
        footage,
        first_events,
        tmp_path / "run",
        student=random_model("qwen3_vl"),
        window=8,
        max_new_tokens=2,
    )
    assert not taught_nones
    assert "has not learned to say none" in caplog.text


def test_validation_does_not_punish_finding_an_unlabelled_event(footage, first_events, tmp_path):
    partial = run(footage, first_events, tmp_path / "partial", val_data=first_events)
    exhaustive = run(
        footage,
        first_events,
        tmp_path / "exhaustive",
        val_data=first_events,
        exhaustive_labels=True,
    )
    absent = [
        row
        for row in helpers.read_rows(tmp_path / "exhaustive/validation/before.jsonl")
        if row.get("absent")
    ]

    assert any(row["spans"] for row in absent)
    assert not any(
        row.get("absent") for row in helpers.read_rows(tmp_path / "partial/validation/before.jsonl")
    )
    assert partial["start"]["miou"] > exhaustive["start"]["balanced_iou"]


def test_a_query_with_no_label_to_try_the_model_on_stays_unknown():
    assert UNKNOWN.key not in completed_spans(
        [*labelled_detections(5, 0, query="y"), Detections(UNKNOWN, [])]
    )


def test_labelled_windows_are_added_for_a_query_that_lacks_them():
    labelled = [result.sample for result in labelled_detections(5, 0)]
    assert with_evidence([UNKNOWN], [UNKNOWN, *labelled]) == [UNKNOWN, *labelled[:3]]


def test_a_model_that_can_say_none_must_say_so():
    sure = [
        Detections(Sample(f"empty-{index}.mp4", "x", partial=True), [], is_sure_of_none=True)
        for index in range(2)
    ]
    completed = completed_spans([*labelled_detections(5, 0), *sure, Detections(UNKNOWN, [])])
    assert completed[sure[0].sample.key] == ()
    assert UNKNOWN.key not in completed


def test_a_later_detection_withdraws_an_earlier_none():
    assert LabelCompletion({}, {"found"}, {}).after({"found": (), "other": ()}) == {"other": ()}
