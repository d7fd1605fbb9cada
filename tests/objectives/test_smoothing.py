"""Label smoothing over time, with `--time-smoothing`."""

from collections import Counter
from random import Random
from statistics import fmean, stdev

import pytest

from video_opd.grounding.answers import parse_spans
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span
from video_opd.objectives.smoothing import draw_answers, token_targets
from video_opd.training.config import RunConfig

END = 0


def drawn_spans(spans, sigma, duration, answer_format="{start}-{end}", seed=0):
    """Return the spans of each drawn answer."""
    answers = draw_answers(answer_format, spans, sigma, duration, Random(seed))
    return [parse_spans(answer) for answer in answers]


def test_a_boundary_is_drawn_around_its_label_with_the_given_deviation():
    spans = []
    for seed in range(10):
        spans += [span for (span,) in drawn_spans([Span(10, 20)], 0.5, 30, seed=seed)]

    for times, label in zip(zip(*spans, strict=True), (10, 20), strict=True):
        assert fmean(times) == pytest.approx(label, abs=0.05)
        assert stdev(times) == pytest.approx(0.5, abs=0.05)


def test_a_boundary_at_the_clips_edge_stays_exact():
    assert set(draw_answers("{start}-{end}", [Span(0, 2)], 1, 2, Random(0))) == {"0.0-2.0"}


def test_none_stays_none():
    assert set(draw_answers("{start}-{end}", [], 1, 2, Random(0))) == {"none"}


def test_a_label_that_no_draw_keeps_is_written_as_it_is():
    assert draw_answers("{start:.0f}-{end:.0f}", [Span(3, 3.1)], 0.01, 8, Random(0)) == ["3-3"]


@pytest.mark.parametrize("answer_format", ["{start}-{end}", "from {start:.0f} to {end:.0f} s"])
@pytest.mark.parametrize("seed", range(6))
def test_drawn_spans_stay_in_the_clip_and_apart_and_have_a_length(answer_format, seed):
    rng = Random(seed)
    times = sorted(rng.sample(range(11), 6))
    spans = [Span(start, end) for start, end in zip(times[::2], times[1::2], strict=True)]

    for drawn in drawn_spans(spans, rng.choice([0.2, 1, 20]), 10, answer_format, seed):
        assert len(merge_spans(drawn)) == len(spans)
        assert all(0 <= span.start < span.end <= 10 for span in drawn)


def test_a_token_target_counts_only_the_answers_that_agree_so_far():
    answers = [(1, 2, END), (1, 3, END), (4, 5, END), (1, 2, 6, END)]

    assert token_targets(answers) == [{1: 0.75, 4: 0.25}, {2: 2 / 3, 3: 1 / 3}, {END: 0.5, 6: 0.5}]


def test_the_targets_along_an_answer_multiply_to_its_share_of_the_draws():
    rng = Random(0)
    answers = [(*rng.choices([1, 2, 3], k=rng.randint(1, 3)), END) for _ in range(200)]

    for answer, count in Counter(answers).items():
        others = list(answers)
        others.remove(answer)

        probability = 1.0
        for token, target in zip(answer, token_targets([answer, *others]), strict=True):
            probability *= target[token]
        assert probability == pytest.approx(count / len(answers))


@pytest.mark.parametrize(
    ("teacher_loss", "expected"),
    [
        ("spans", {"label": 0.2, "teacher": 0.2, "pseudo_label": 0.2}),
        ("reverse-kl", {"label": 0.2, "student": 0, "pseudo_label": 0.2}),
    ],
)
def test_mixed_smooths_every_written_span_and_no_sampled_answer(teacher_loss, expected):
    job = {"student": "s", "teacher": "t", "data": "d", "out": "o", "method": "mixed"}
    config = RunConfig.from_flat(**job, teacher_loss=teacher_loss, time_smoothing=0.2)

    objectives = config.resolved_method.objectives
    assert {objective.answers: objective.time_smoothing for objective in objectives} == expected
