"""Consistency checks, which give an answer a confidence without any label.

- Agreement: the model is sampled again, and should repeat its greedy answer.
- Shift: the video is shifted in time, and the answer should shift with it.

Neither notices a model that takes one thing for another, since such a model agrees with itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from video_opd.data.samples import Sample
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import ScoredSpan
from video_opd.inference.checks import MIN_COVERAGE_TO_SHIFT, Check
from video_opd.inference.generation import Generation, generate
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import Role
from video_opd.inference.prediction import ConsistencyScores, Prediction, Status, with_confidences
from video_opd.inference.retries import Retry
from video_opd.inference.shift_check import ShiftCheck

NUM_RESAMPLES = 8

_CUT_SET_REMARK = "The answer was cut short, so it may lack later spans. Raise --max-new-tokens."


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
    generations_by_sample = _generate(video, samples, role, num_resamples)

    predictions = []
    for greedy, *_ in generations_by_sample:
        prediction = Prediction.from_text(greedy.sample, greedy.finished_text, video.duration)
        if not sets:
            prediction = _first_span_only(prediction)
        predictions.append(prediction)

    backend = video.models.backend_for(role, samples[0])
    footage = video.videos[backend]

    to_shift = []
    for prediction in predictions:
        if _needs_shift(prediction, checks):
            to_shift.append(prediction)
    shift_retries = ShiftCheck(video, backend, role, sets=sets).retries(to_shift)

    results = []
    for prediction, (greedy, *sampled) in zip(predictions, generations_by_sample, strict=True):
        agreement = None
        if num_resamples:
            resampled = [parse_answer(answer.finished_text, sets=sets) for answer in sampled]
            agreement = Retry(prediction.answer_spans, resampled)

        scored = with_confidence(prediction, agreement, shift_retries.get(prediction))
        scored = scored.on_footage(footage.unread, footage.remarks)

        lists_occurrences = sets and backend.prompt_builder.spec.sets
        if lists_occurrences and greedy.is_cut_short and scored.spans:
            scored = _as_unfinished_set(scored)
        results.append(scored)
    return results


def pooled_answers(
    video: LoadedVideo, samples: Sequence[Sample], *, is_sampled: bool
) -> list[Prediction]:
    """Return the spans of each sample's greedy and sampled answers, each with its answer's share.

    Where one answer says only yes or no, the shares say how likely each moment is.
    """
    num_resamples = NUM_RESAMPLES if is_sampled else 0

    predictions = []
    for generations in _generate(video, samples, "student", num_resamples):
        scored_spans = []
        for generation in generations:
            spans = parse_answer(generation.finished_text, sets=True) or ()
            for span in merge_spans(spans):
                scored_spans.append(ScoredSpan(span, 1 / len(generations)))

        greedy = generations[0]
        prediction = Prediction.from_text(greedy.sample, greedy.finished_text, video.duration)
        if scored_spans:
            prediction = replace(prediction, status=Status.OK, scored_spans=scored_spans)
        predictions.append(prediction)
    return predictions


def with_confidence(
    prediction: Prediction, agreement: Retry | None, shift: Retry | None
) -> Prediction:
    """Return the prediction with its lowest score over the retries, for each span and as a whole.

    With no retry at all, it gets no confidence.
    """
    retries = [retry for retry in (agreement, shift) if retry]
    if not retries:
        return prediction

    checks = ConsistencyScores(
        agreement=agreement.answer_score() if agreement else None,
        shift=shift.answer_score() if shift else None,
    )
    duration = prediction.duration or 0.0

    span_confidences = []
    for index, span in enumerate(prediction.spans):
        # A model can repeat a time beyond the video's end with perfect consistency.
        lowest = 0.0
        if span.start < duration:
            lowest = min(retry.span_score(index) for retry in retries)
        span_confidences.append(round(lowest, 3))

    # One span with no support at all discredits the whole answer.
    confidence = 0.0
    if 0.0 not in span_confidences:
        lowest = min(retry.answer_score() for retry in retries)
        confidence = round(lowest, 3)

    scored_spans = with_confidences(prediction.spans, span_confidences)
    return replace(prediction, scored_spans=scored_spans, confidence=confidence, checks=checks)


def is_inside_video(prediction: Prediction) -> bool:
    """Return whether a prediction is an answer, and each of its spans covers some of the video."""
    spans = prediction.answer_spans
    if spans is None:
        return False

    duration = prediction.duration or 0.0
    return all(span.start < min(span.end, duration) for span in spans)


def _needs_shift(prediction: Prediction, checks: Collection[Check]) -> bool:
    for check, min_coverage in MIN_COVERAGE_TO_SHIFT.items():
        if check in checks and prediction.coverage >= min_coverage:
            return True
    return False


def _generate(
    video: LoadedVideo, samples: Sequence[Sample], role: Role, num_resamples: int
) -> list[list[Generation]]:
    """Return each sample's greedy answer, followed by its sampled ones.

    They are generated in one batch, so agreement costs no further pass over the video.
    """
    answers_per_sample = 1 + num_resamples
    repeated_samples = []
    seeds: list[str | None] = []
    for sample in samples:
        repeated_samples += [sample] * answers_per_sample

        # A seed of None asks for the greedy answer. The others are the same in every run.
        seeds.append(None)
        for draw in range(1, answers_per_sample):
            seeds.append(f"{sample.query} again {draw}")

    temperature = 1.0 if num_resamples else 0.0
    generations = generate(video, repeated_samples, role, temperature, seeds)

    # The answers are in one flat list, with each sample's next to each other.
    generations_by_sample = []
    for start in range(0, len(generations), answers_per_sample):
        generations_by_sample.append(generations[start : start + answers_per_sample])
    return generations_by_sample


def _as_unfinished_set(prediction: Prediction) -> Prediction:
    """Return a set that was cut short. Its spans stand, but as a whole it can teach nothing."""
    prediction = replace(prediction, remarks=(*prediction.remarks, _CUT_SET_REMARK))
    if prediction.confidence is None:
        return prediction
    return replace(prediction, confidence=0.0, checks=ConsistencyScores(0.0, 0.0))


def _first_span_only(prediction: Prediction) -> Prediction:
    """Return the prediction as a model that must give one span means it. It cannot say none."""
    if prediction.status == Status.ABSENT:
        return replace(prediction, status=Status.UNPARSED)
    return replace(prediction, scored_spans=prediction.scored_spans[:1])
