"""The balanced IoU is a score that a model cannot win without looking at the video."""

from itertools import combinations
from random import Random

import pytest

from video_opd.data.samples import Sample
from video_opd.evaluation.baselines import (
    balanced_interval,
    balanced_score,
    baselines,
    best_fixed_span,
    without_unlabelled_detections,
)
from video_opd.evaluation.summary import overall
from video_opd.grounding.spans import Span
from video_opd.inference.prediction import Prediction

PRESENT = [Sample(f"{start}.mp4", "x", (Span(start, start + 2),)) for start in range(3)]
ABSENT = [Sample(f"{index}.mp4", "y", absent=True) for index in range(9)]


def test_always_none_scores_zero_however_many_queries_are_absent():
    assert balanced_score(baselines(PRESENT + ABSENT).always_none) == 0


def test_always_the_same_span_scores_zero():
    predictions = baselines(PRESENT + ABSENT).same_span

    assert len(predictions) == len(PRESENT + ABSENT)
    assert balanced_score(predictions) == 0


def test_the_balanced_iou_is_the_harmonic_mean_of_its_two_parts():
    # Every span has an IoU of 0.5, and every none is right.
    predictions = []
    for sample in PRESENT:
        start = sample.spans[0].start
        predictions.append(Prediction.from_spans(sample, [Span(start, start + 1)]))
    for sample in ABSENT:
        predictions.append(Prediction.from_spans(sample, []))

    assert balanced_score(predictions) == pytest.approx(100 * 2 * 0.5 / (0.5 + 1))


def test_a_models_difference_from_itself_has_no_width():
    perfect = [Prediction.from_spans(sample, sample.spans) for sample in PRESENT + ABSENT]

    assert balanced_interval(perfect, minus=perfect) == [0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_no_span_beats_the_best_fixed_span(seed):
    rng = Random(seed)
    samples = []
    for _ in range(15):
        start, end = sorted(rng.sample(range(12), 2))
        samples.append(Sample("a.mp4", "x", (Span(start, end),)))

    def total_iou(span):
        return sum(sample.iou([span]) for sample in samples)

    # The rivals' edges lie on the labels' whole seconds, and halfway between them.
    rivals = [Span(start / 2, end / 2) for start, end in combinations(range(24), 2)]
    best_rival = max(rivals, key=total_iou)
    assert total_iou(best_fixed_span(samples)) == pytest.approx(total_iou(best_rival))


@pytest.mark.parametrize(("partial", "kept_count"), [(True, 1), (False, 2)])
def test_a_partial_label_does_not_judge_a_span_elsewhere(partial, kept_count):
    sample = Sample("a.mp4", "x", (Span(1, 2),), partial=partial)
    prediction = Prediction.from_spans(sample, [Span(1, 2), Span(5, 6)])

    assert len(without_unlabelled_detections(prediction).spans) == kept_count


def test_a_wrong_none_is_a_miss_and_is_not_unparsed():
    scores = overall([Prediction.from_text(PRESENT[0], "none")], sets=True)

    assert scores["unparsed"] == 0
    assert scores["wrong_none"] == 1
