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
from video_opd.inference.prediction import ConsistencyScores, Prediction, Status, with_confidences
from video_opd.processing.time_shift import TimeShift, cyclic_shifts

NUM_RESAMPLES = 8

# A shift exposes an answer that stays put only if it leaves the spans less IoU than this.
_MAX_IOU_AFTER_SHIFT = 0.5
# A long video has hundreds of possible shifts, and neighbouring ones test the same answers.
_MAX_CANDIDATE_SHIFTS = 32


@dataclass(frozen=True)
class Retry:
    """The spans that a model should repeat, and what it answered when it was asked again."""

    # In both, None is an answer that could not be parsed. Nothing agrees with one.
    expected: Spans | None
    answers: Sequence[Spans | None]

    def span_score(self, index: int) -> float:
        """Return the mean, over the answers, of their best IoU with one expected span."""
        assert self.expected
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
        if not sets:
            prediction = _first_span_only(prediction)
        predictions.append(prediction)
    if not checks:
        return predictions

    # The shifts are chosen for all the answers at once, so that they can share a pass.
    shift_retries = {}
    if "shift" in checks:
        shift_retries = _answer_on_shifted_videos(video, predictions, role, sets=sets)

    results = []
    for index, prediction in enumerate(predictions):
        agreement = None
        if num_resamples:
            sampled_texts = texts_by_sample[index][1:]
            resampled = [parse_answer(text, sets=sets) for text in sampled_texts]
            agreement = Retry(prediction.answer_spans, resampled)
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
        # A model can repeat a time beyond the video's end with perfect consistency.
        lowest = 0.0
        if retries and span.start < (prediction.duration or 0.0):
            lowest = min(retry.span_score(index) for retry in retries)
        span_confidences.append(round(lowest, 3))

    # One span with no support at all discredits the whole answer.
    confidence = 0.0
    if retries and 0.0 not in span_confidences:
        confidence = round(min(retry.answer_score() for retry in retries), 3)

    scored_spans = with_confidences(prediction.spans, span_confidences)
    return replace(prediction, scored_spans=scored_spans, confidence=confidence, checks=checks)


def is_inside_video(prediction: Prediction) -> bool:
    """Return whether a prediction is an answer, and each of its spans covers some of the video."""
    spans = prediction.answer_spans
    if spans is None:
        return False

    duration = prediction.duration or 0.0
    return all(span.start < min(span.end, duration) for span in spans)


def choose_shifts(
    shifts: Sequence[TimeShift], answers: dict[int, Spans]
) -> dict[TimeShift, list[int]]:
    """Choose few shifts that between them test all the answers, and return each one's answers.

    Each shift costs a pass over the video, so this is a greedy set cover.
    """
    # An answer that no shift can test never enters `untested`, so the loop below ends.
    untested: set[int] = set()
    answers_by_shift: dict[TimeShift, set[int]] = {}
    for shift in shifts:
        answers_by_shift[shift] = set()
        for index, spans in answers.items():
            if _can_test(shift, spans):
                answers_by_shift[shift].add(index)
                untested.add(index)

    def merit(shift: TimeShift) -> tuple[int, float]:
        # Of the shifts that test equally many answers, the nearest to a third of the video wins.
        distance_from_a_third = abs(shift.start - shift.duration / 3)
        return len(answers_by_shift[shift] & untested), -distance_from_a_third

    chosen = {}
    while untested:
        best = max(shifts, key=merit)
        chosen[best] = sorted(answers_by_shift[best] & untested)
        untested -= answers_by_shift[best]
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

        # A seed of None asks for the greedy answer. The others are the same in every run.
        seeds.append(None)
        for draw in range(1, answers_per_sample):
            seeds.append(f"{sample.query} again {draw}")

    temperature = 1.0 if num_resamples else 0.0
    generations = generate(video, repeated_samples, role, temperature, seeds)

    # The answers are in one flat list, with each sample's next to each other.
    texts = [generation.text for generation in generations]
    texts_by_sample = []
    for start in range(0, len(texts), answers_per_sample):
        texts_by_sample.append(texts[start : start + answers_per_sample])
    return texts_by_sample


def _first_span_only(prediction: Prediction) -> Prediction:
    """Return the prediction as a model that must give one span means it. It cannot say none."""
    if prediction.status == Status.ABSENT:
        return replace(prediction, status=Status.UNPARSED)
    return replace(prediction, scored_spans=prediction.scored_spans[:1])


def _answer_on_shifted_videos(
    video: LoadedVideo, predictions: Sequence[Prediction], role: Role, *, sets: bool
) -> dict[int, Retry]:
    """Return a retry for each prediction that a shift can test, by the prediction's index."""
    # An unreadable answer, or a span outside the video, has nowhere to be shifted to.
    answers = {}
    for index, prediction in enumerate(predictions):
        if is_inside_video(prediction):
            answers[index] = tuple(prediction.spans)
    if not answers:
        return {}

    # Shifts keep groups of frames whole, so the vision tower need not run again.
    backend = video.models.backend_for(role, predictions[0].sample)
    frames_per_group = backend.prompt_builder.geometry.temporal_patch_size
    shifts = cyclic_shifts(video.videos[backend], frames_per_group)
    # Taking every n-th shift spreads the candidates over the whole video.
    candidates = shifts[:: 1 + len(shifts) // _MAX_CANDIDATE_SHIFTS]

    retries = {}
    for shift, indices in choose_shifts(candidates, answers).items():
        shifted_video = video.shifted(shift)
        samples = [predictions[index].sample for index in indices]
        for index, generation in zip(indices, generate(shifted_video, samples, role), strict=True):
            # A model that watches the video moves its answer by just as much.
            expected = shift.spans_in_local_time(answers[index])
            retries[index] = Retry(expected, [parse_answer(generation.text, sets=sets)])
        shifted_video.close()
    return retries


def _can_test(shift: TimeShift, spans: Spans) -> bool:
    """Return whether a shift keeps the spans whole, and moves them far enough to tell."""
    if not shift.holds(spans):
        return False

    # The answer "none" has nothing to move, and should survive any shift.
    return not spans or set_iou(spans, shift.spans_in_local_time(spans)) < _MAX_IOU_AFTER_SHIFT


def _best_iou(span: Span, others: Spans | None) -> float:
    """Return a span's IoU with the nearest of an answer's spans, or 0 if that has none."""
    if not others:
        return 0.0
    return max(iou(span, other) for other in others)
