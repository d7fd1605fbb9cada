"""Consistency checks, which give an answer a confidence without any label.

- Agreement: the model is sampled again, and should repeat its greedy answer.
- Shift: the video is shifted in time, and the answer should shift with it.

Neither notices a model that takes one thing for another, since such a model agrees with itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from video_opd.data.samples import Sample, Spans
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.sets import set_iou
from video_opd.grounding.spans import Span, iou
from video_opd.inference.checks import Check
from video_opd.inference.generation import generate
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import Role
from video_opd.inference.prediction import ConsistencyScores, Prediction, Status, scored
from video_opd.processing.time_shift import TimeShift, cyclic_shifts

NUM_RESAMPLES = 8

# A shift exposes an answer that stays put only if it leaves the spans less IoU than this.
_MAX_IOU_AFTER_SHIFT = 0.5
_MAX_CANDIDATE_SHIFTS = 32


@dataclass(frozen=True)
class Retry:
    """The spans that a model should repeat, and what it answered when it was asked again."""

    expected: Spans
    answers: Sequence[Spans | None]  # None is an answer that could not be parsed

    def span_score(self, index: int) -> float:
        """Return the mean, over the answers, of their best IoU with one expected span."""
        return fmean(_best_iou(self.expected[index], answer) for answer in self.answers)

    def answer_score(self) -> float:
        """Return the mean set IoU of the answers with all the expected spans."""
        return fmean(set_iou(self.expected, answer) for answer in self.answers)


def answer_with_confidence(
    video: LoadedVideo,
    samples: Sequence[Sample],
    checks: Collection[Check],
    role: Role = "student",
    *,
    sets: bool = True,
) -> list[Prediction]:
    """Answer each sample greedily, and score how consistently the model repeats that answer.

    One model must take all the samples. Without `sets`, only an answer's first span counts.
    """
    num_resamples = NUM_RESAMPLES if "agreement" in checks else 0
    texts_by_sample = _generate(video, samples, role, num_resamples)

    predictions = []
    for sample, texts in zip(samples, texts_by_sample, strict=True):
        prediction = Prediction.from_text(sample, texts[0], video.duration)
        predictions.append(prediction if sets else _first_span_only(prediction))
    if not checks:
        return predictions

    shift_retries = {}
    if "shift" in checks:
        shift_retries = _answer_on_shifted_videos(video, predictions, role, sets=sets)

    results = []
    for index, prediction in enumerate(predictions):
        agreement = None
        if num_resamples:
            resampled = [parse_answer(text, sets=sets) for text in texts_by_sample[index][1:]]
            agreement = Retry(prediction.answer_spans or (), resampled)
        results.append(with_confidence(prediction, agreement, shift_retries.get(index)))
    return results


def with_confidence(
    prediction: Prediction, agreement: Retry | None, shift: Retry | None
) -> Prediction:
    """Return the prediction with its lowest score over the retries, for each span and as a whole.

    A span too long to shift has no shift retry. With no retry at all, it gets no confidence.
    """
    retries = [retry for retry in (agreement, shift) if retry]
    checks = ConsistencyScores(
        agreement=agreement.answer_score() if agreement else None,
        shift=shift.answer_score() if shift else None,
    )

    span_confidences = []
    for index, span in enumerate(prediction.spans):
        lowest = min((retry.span_score(index) for retry in retries), default=0.0)
        starts_inside_video = span.start < (prediction.duration or 0.0)
        span_confidences.append(round(lowest, 3) if starts_inside_video else 0.0)

    confidence = 0.0
    if prediction.answer_spans is not None and 0.0 not in span_confidences:
        confidence = round(min((retry.answer_score() for retry in retries), default=0.0), 3)

    scored_spans = scored(prediction.spans, span_confidences)
    return replace(prediction, scored_spans=scored_spans, confidence=confidence, checks=checks)


def is_inside_video(prediction: Prediction) -> bool:
    """Return whether a prediction is an answer, and each of its spans covers some of the video."""
    spans = prediction.answer_spans
    duration = prediction.duration or 0.0
    return spans is not None and all(span.start < min(span.end, duration) for span in spans)


def choose_shifts(
    shifts: Sequence[TimeShift], answers: dict[int, Spans]
) -> dict[TimeShift, list[int]]:
    """Choose few shifts that between them test all the answers, and return each one's answers.

    Each shift costs a pass over the video, so this is a greedy set cover.
    """
    suitable_shifts = {}
    for index, spans in answers.items():
        suitable = {shift for shift in shifts if _can_test(shift, spans)}
        if suitable:
            suitable_shifts[index] = suitable

    def merit(shift: TimeShift) -> tuple[int, float]:
        answer_count = sum(shift in suitable for suitable in suitable_shifts.values())
        distance_from_a_third = abs(shift.start - shift.duration / 3)
        return answer_count, -distance_from_a_third

    chosen = {}
    while suitable_shifts:
        best = max(shifts, key=merit)
        chosen[best] = [index for index, suitable in suitable_shifts.items() if best in suitable]
        for index in chosen[best]:
            del suitable_shifts[index]
    return chosen


def _generate(
    video: LoadedVideo, samples: Sequence[Sample], role: Role, num_resamples: int
) -> list[list[str]]:
    """Return each sample's greedy answer, followed by its sampled ones.

    They are generated in one batch, so agreement costs no further pass over the video.
    """
    answers_per_sample = 1 + num_resamples
    repeated_samples = []
    seeds: list[str | None] = []
    for sample in samples:
        repeated_samples += [sample] * answers_per_sample
        seeds.append(None)
        seeds += [f"{sample.query} again {draw}" for draw in range(1, answers_per_sample)]

    temperature = 1.0 if num_resamples else 0.0
    generations = generate(video, repeated_samples, role, temperature, seeds)

    texts = [generation.text for generation in generations]
    starts = range(0, len(texts), answers_per_sample)
    return [texts[start : start + answers_per_sample] for start in starts]


def _first_span_only(prediction: Prediction) -> Prediction:
    """Return the prediction as a model that must give one span means it. It cannot say none."""
    if prediction.status == Status.ABSENT:
        return replace(prediction, status=Status.UNPARSED)
    return replace(prediction, scored_spans=prediction.scored_spans[:1])


def _answer_on_shifted_videos(
    video: LoadedVideo, predictions: Sequence[Prediction], role: Role, *, sets: bool
) -> dict[int, Retry]:
    """Return a retry for each prediction that a shift can test, by the prediction's index."""
    answers = {}
    for index, prediction in enumerate(predictions):
        if is_inside_video(prediction):
            answers[index] = tuple(prediction.spans)
    if not answers:
        return {}

    backend = video.models.backend_for(role, predictions[0].sample)
    frames_per_group = backend.prompt_builder.geometry.temporal_patch_size
    shifts = cyclic_shifts(video.videos[backend], frames_per_group)
    candidates = shifts[:: 1 + len(shifts) // _MAX_CANDIDATE_SHIFTS]

    retries = {}
    for shift, indices in choose_shifts(candidates, answers).items():
        shifted_video = video.shifted(shift)
        samples = [predictions[index].sample for index in indices]
        for index, generation in zip(indices, generate(shifted_video, samples, role), strict=True):
            expected = shift.spans_in_local_time(answers[index])
            retries[index] = Retry(expected, [parse_answer(generation.text, sets=sets)])
        shifted_video.close()
    return retries


def _can_test(shift: TimeShift, spans: Spans) -> bool:
    """Return whether a shift keeps the spans whole, and moves them far enough to tell."""
    if not shift.holds(spans):
        return False
    return not spans or set_iou(spans, shift.spans_in_local_time(spans)) < _MAX_IOU_AFTER_SHIFT


def _best_iou(span: Span, others: Spans | None) -> float:
    return max((iou(span, other) for other in others or ()), default=0.0)
