"""The shift check: asking a model again on shifted copies of its video.

An answer is first tested on a cyclic shift, which keeps all the footage. The video's halves test
the answers that no cyclic shift can, such as "all of the video". They also give a second chance to
those that fail, since a cyclic shift changes the order of events: a model that names the first of
two occurrences is right to name the other one after it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from video_opd.backends.protocols import Backend
from video_opd.data.samples import MIN_CONFIDENCE, Sample, Spans
from video_opd.grounding.answers import parse_answer
from video_opd.grounding.spans import Span, intersection, overlaps_any
from video_opd.inference.generation import generate
from video_opd.inference.loaded_video import LoadedVideo
from video_opd.inference.model_set import Role
from video_opd.inference.order import named_occurrence
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.retries import Retry
from video_opd.inference.shifts import Shifts, joined_answer
from video_opd.processing.time_shift import HalfShift, TimeShift


class ShiftCheck:
    """Tests one model's answers on one video. Answers that need the same shift share its pass."""

    def __init__(self, video: LoadedVideo, backend: Backend, role: Role, *, sets: bool) -> None:
        self._video = video
        self._backend = backend
        self._role = role
        self._sets = sets

        frames_per_group = backend.prompt_builder.geometry.temporal_patch_size
        self._shifts = Shifts.of(video.videos[backend], frames_per_group)
        self._whole_video = Span(0, video.duration)

    def retries(self, predictions: Sequence[Prediction]) -> dict[Prediction, Retry]:
        """Return a retry for each of the predictions."""
        # An answer fails unless a shift supports it. An unreadable one is not even asked again.
        retries = {}
        for prediction in predictions:
            retries[prediction] = Retry(prediction.answer_spans, [None])
        retries |= self._on_cyclic_shifts(predictions)

        doubted = []
        for prediction, retry in retries.items():
            if retry.answer_score() < MIN_CONFIDENCE:
                doubted.append(prediction)

        for prediction, retry in self._on_halves(doubted).items():
            if retry.answer_score() > retries[prediction].answer_score():
                retries[prediction] = retry
        return retries

    def _on_cyclic_shifts(self, predictions: Sequence[Prediction]) -> dict[Prediction, Retry]:
        """Return a retry for each of the predictions that a cyclic shift can test."""
        predictions_by_shift = defaultdict(list)
        for prediction in predictions:
            spans = self._spans_inside(prediction)
            shift = self._shifts.cyclic_shift_for(spans)
            if shift and (spans or prediction.status == Status.ABSENT):
                predictions_by_shift[shift].append(prediction)

        retries = {}
        for shift, group in predictions_by_shift.items():
            samples = [prediction.sample for prediction in group]
            answers = self._ask(shift, samples)
            for prediction, answer in zip(group, answers, strict=True):
                # A model that watches the video moves its answer by just as much.
                expected = _shifted_spans(prediction.spans, shift)
                retries[prediction] = Retry(expected, [answer])
        return retries

    def _on_halves(self, predictions: Sequence[Prediction]) -> dict[Prediction, Retry]:
        """Return a retry for each of the predictions that has a span inside the video."""
        predictions_by_half = defaultdict(list)
        for prediction in predictions:
            for half in self._shifts.halves_for(self._spans_inside(prediction)):
                predictions_by_half[half].append(prediction)

        answers: dict[Prediction, dict[HalfShift, Spans | None]] = defaultdict(dict)
        for half, group in predictions_by_half.items():
            samples = [_sample_for_half(prediction.sample, half) for prediction in group]
            half_answers = self._ask(half, samples)
            for prediction, answer in zip(group, half_answers, strict=True):
                answers[prediction][half] = answer

        retries = {}
        for prediction, answers_by_half in answers.items():
            joined = joined_answer(answers_by_half)
            retries[prediction] = self._joined_retry(prediction, joined)
        return retries

    def _joined_retry(self, prediction: Prediction, joined: Spans | None) -> Retry:
        """Return the retry in which the halves' joined answer should repeat the prediction."""
        expected = []
        for span in prediction.spans:
            expected.append(intersection(span, self._whole_video) or span)

        # Each half may have an occurrence of its own, which says nothing against the one named.
        if joined and named_occurrence(prediction.sample.query):
            joined = tuple(span for span in joined if overlaps_any(span, expected))
        return Retry(tuple(expected), [joined])

    def _spans_inside(self, prediction: Prediction) -> Spans:
        """Return the parts of a prediction's spans that lie inside the video."""
        spans = []
        for span in prediction.spans:
            inside = intersection(span, self._whole_video)
            if inside:
                spans.append(inside)
        return tuple(spans)

    def _ask(self, shift: TimeShift | HalfShift, samples: Sequence[Sample]) -> list[Spans | None]:
        """Return the greedy answers to the samples on a shifted video, in that video's time."""
        shifted_video = self._video.shifted_for(self._backend, shift)
        generations = generate(shifted_video, samples, self._role)
        shifted_video.close()
        return [parse_answer(answer.finished_text, sets=self._sets) for answer in generations]


def _shifted_spans(spans: Sequence[Span], shift: TimeShift) -> Spans:
    """Return the spans in the shifted video's time. One that it does not hold stays as it is."""
    shifted = []
    for span in spans:
        local_span = shift.to_local_time(span)
        shifted.append(local_span or span)
    return tuple(shifted)


def _sample_for_half(sample: Sample, half: HalfShift) -> Sample:
    """Return the sample, without its query's ordinal if that counts from the hidden half."""
    occurrence = named_occurrence(sample.query)

    # The first and the last occurrence are still that in whichever half shows them.
    if not occurrence or occurrence.index in (0, -1):
        return sample

    counts_from_start = occurrence.index > 0
    if counts_from_start == half.is_first:
        return sample
    return replace(sample, query=occurrence.event)
