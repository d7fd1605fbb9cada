"""Completing partial labels with what a model is sure of, so that it can learn none from unlabelled footage.

Footage that nobody labelled is unknown. A model's finding nothing there is evidence that nothing happens only if it
does find the events that are labelled. So each query is first tried on its own labels.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from video_opd.data.failures import FailureTracker
from video_opd.data.filters import normalize_query
from video_opd.data.samples import MIN_CONFIDENCE, Sample, Spans
from video_opd.grounding.spans import Span, overlaps_any
from video_opd.inference.checks import CHECKS
from video_opd.inference.model_set import ModelSet
from video_opd.inference.prediction import Prediction, Status
from video_opd.inference.predictor import Predictor
from video_opd.inference.runner import run_over_videos
from video_opd.training.records import LabelCheckReport

MIN_RECALL = 0.8  # of the labelled events, for a model's silence to count
_MIN_EVENTS = 3  # a query with fewer also needs a high recall over all queries


@dataclass(frozen=True)
class Detections:
    """The spans that a model names for one sample, and repeats when it is asked again and the video is shifted."""

    sample: Sample
    spans: list[Span]
    is_sure_of_none: bool = False  # it answers none, and repeats that

    def labels_found(self) -> list[bool]:
        """Return, for each labelled span, whether a detection overlaps it."""
        return [overlaps_any(label, self.spans) for label in self.sample.spans]

    def unlabelled_spans(self) -> list[Span]:
        """Return the detections that overlap no label."""
        return [span for span in self.spans if not overlaps_any(span, self.sample.spans)]


@dataclass(frozen=True)
class LabelCompletion:
    """The spans that are to supervise each sample, by its key, and a report of how they were found."""

    spans: dict[str, Spans]
    occupied: set[
        str
    ]  # the unlabelled samples with a detection, which no earlier completion may call empty
    report: LabelCheckReport

    def after(self, earlier: Mapping[str, Spans]) -> dict[str, Spans]:
        """Return an earlier completion's spans, brought up to date."""
        return {
            key: spans for key, spans in earlier.items() if key not in self.occupied
        } | self.spans


def complete_labels(
    models: ModelSet, samples: Sequence[Sample], failures: FailureTracker
) -> LabelCompletion:
    """Ask the student about each partial sample, and return the labels that its answers complete."""
    started = time.perf_counter()
    partial_samples = [sample for sample in samples if sample.partial]

    predictor = Predictor(models, CHECKS["both"])

    detections = []
    student_passes = 0
    for video in run_over_videos(
        "Checking unlabelled footage", partial_samples, predictor, failures
    ):
        student_passes += video.passes.student
        for prediction in video.results:
            # An answer that cannot be read says nothing of an unlabelled window.
            if prediction.answer_spans is not None or prediction.sample.labelled:
                detections.append(_confident_detections(prediction))

    spans = completed_spans(detections)
    report = LabelCheckReport(
        unknown=sum(not sample.labelled for sample in partial_samples),
        empty=sum(not completed for completed in spans.values()),
        student_passes=student_passes,
        seconds=round(time.perf_counter() - started, 3),
    )
    occupied = {
        result.sample.key for result in detections if result.spans and not result.sample.labelled
    }
    return LabelCompletion(spans, occupied, report)


def with_evidence(samples: Sequence[Sample], everything: Sequence[Sample]) -> list[Sample]:
    """Return the samples, and for each query that has too few labels among them, more of its labelled ones."""
    label_counts: Counter[str] = Counter()
    for sample in samples:
        label_counts[normalize_query(sample.query)] += bool(sample.spans)

    keys = {sample.key for sample in samples}
    extra = []
    for sample in everything:
        query = normalize_query(sample.query)
        is_needed = query in label_counts and label_counts[query] < _MIN_EVENTS
        if is_needed and sample.spans and sample.key not in keys:
            extra.append(sample)
            label_counts[query] += 1
    return [*samples, *extra]


def completed_spans(detections: Sequence[Detections]) -> dict[str, Spans]:
    """Return none for the unlabelled samples with no detection, and labels with the detections that they lack.

    An unlabelled sample with a detection stays unknown, so that a false alarm is never reinforced.
    """
    reliable_queries = _reliable_queries(detections)

    # A model that has not learned the word must name a span, and shows an empty window only by not repeating it.
    undetected = [result for result in detections if not (result.spans or result.sample.spans)]
    can_say_none = 2 * sum(result.is_sure_of_none for result in undetected) > len(undetected)

    completed = {}
    for result in detections:
        sample = result.sample
        if normalize_query(sample.query) not in reliable_queries:
            continue
        if sample.spans:
            completed[sample.key] = (*sample.spans, *result.unlabelled_spans())
        elif not result.spans and (result.is_sure_of_none or not can_say_none):
            completed[sample.key] = ()
    return completed


def with_completion(sample: Sample, completed: Mapping[str, Spans]) -> Sample:
    """Return the sample with its completed label, unless a teacher supervises it."""
    if not sample.partial or sample.key not in completed:
        return sample
    if not sample.labelled and sample.verdict.passed and sample.verdict.spans is not None:
        return sample

    spans = completed[sample.key]
    return replace(sample, spans=spans, absent=not spans)


def _confident_detections(prediction: Prediction) -> Detections:
    spans = [
        span for span, confidence in prediction.scored_spans if (confidence or 0) >= MIN_CONFIDENCE
    ]
    is_confident = (prediction.confidence or 0) >= MIN_CONFIDENCE
    is_sure_of_none = prediction.status == Status.ABSENT and is_confident
    return Detections(prediction.sample, spans, is_sure_of_none)


def _reliable_queries(detections: Sequence[Detections]) -> set[str]:
    """Return the queries for which the model finds enough of the labelled events."""
    found_by_query: dict[str, list[bool]] = defaultdict(list)
    all_found = []
    for result in detections:
        found_by_query[normalize_query(result.sample.query)] += result.labels_found()
        all_found += result.labels_found()

    reliable = set()
    for query, found in found_by_query.items():
        recall_is_high = bool(found) and fmean(found) >= MIN_RECALL
        is_backed = len(found) >= _MIN_EVENTS or (
            len(all_found) >= _MIN_EVENTS and fmean(all_found) >= MIN_RECALL
        )
        if recall_is_high and is_backed:
            reliable.add(query)
    return reliable
