"""Completing partial labels, so that a model can learn to say none from unlabelled footage.

Footage that nobody labelled is unknown. That a model finds nothing there is evidence of absence
only if it does find the events that are labelled. So each query is first tried on its own labels.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from video_opd.data.failures import FailureTracker
from video_opd.data.samples import MIN_CONFIDENCE, Sample, Spans, normalize_query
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
    """The spans that a model names for one sample, and repeats in the consistency check."""

    sample: Sample
    spans: list[Span]
    is_sure_of_none: bool = False  # it answers none, and repeats that

    def labels_found(self) -> list[bool]:
        """Return, for each labelled span, whether a detection overlaps it."""
        return [overlaps_any(label, self.spans) for label in self.sample.spans]

    def unlabelled_spans(self) -> list[Span]:
        """Return the detections that overlap no label, and that no person has rejected."""
        spans = []
        for span in self.spans:
            if not (overlaps_any(span, self.sample.spans) or self.sample.is_ruled_out(span)):
                spans.append(span)
        return spans


@dataclass(frozen=True)
class LabelCompletion:
    """The spans that are to supervise each sample, by its key, and a report on the search."""

    spans: dict[str, Spans]
    # The keys of the unlabelled samples with a detection. An earlier none for them is void.
    occupied: set[str]
    report: LabelCheckReport

    def after(self, earlier: Mapping[str, Spans]) -> dict[str, Spans]:
        """Return an earlier completion's spans, brought up to date."""
        spans = dict(earlier)
        for key in self.occupied:
            spans.pop(key, None)
        return spans | self.spans


def complete_labels(
    models: ModelSet, samples: Sequence[Sample], failures: FailureTracker
) -> LabelCompletion:
    """Ask the student about each partial sample, and return the labels that it completes."""
    started = time.perf_counter()

    partial_samples = []
    unknown_count = 0
    for sample in samples:
        if sample.partial:
            partial_samples.append(sample)
            if not sample.labelled:
                unknown_count += 1

    # A wrong label does harm, so an answer must survive both resampling and a shifted video.
    predictor = Predictor(models, CHECKS["both"])

    detections = []
    student_passes = 0
    videos = run_over_videos("Checking unlabelled footage", partial_samples, predictor, failures)
    for video in videos:
        student_passes += video.passes.student
        for prediction in video.results:
            # What the student was not shown says nothing of the footage, or of its recall.
            if prediction.unread:
                continue
            # An answer that cannot be read says nothing of an unlabelled window.
            if prediction.answer_spans is not None or prediction.sample.labelled:
                detections.append(_confident_detections(prediction))

    spans = completed_spans(detections)
    report = LabelCheckReport(
        unknown=unknown_count,
        empty=list(spans.values()).count(()),
        student_passes=student_passes,
        seconds=round(time.perf_counter() - started, 3),
    )

    occupied = set()
    for result in detections:
        if result.spans and not result.sample.labelled:
            occupied.add(result.sample.key)
    return LabelCompletion(spans, occupied, report)


def has_partial_labels(samples: Sequence[Sample]) -> bool:
    """Return whether any sample may have occurrences that nobody labelled."""
    return any(sample.partial for sample in samples)


def with_evidence(samples: Sequence[Sample], everything: Sequence[Sample]) -> list[Sample]:
    """Return the samples, with more labelled ones for each query that has too few among them."""
    # A query with no label here is counted too, as 0, which marks it as one that is asked.
    label_counts: Counter[str] = Counter()
    keys = set()
    for sample in samples:
        label_counts[normalize_query(sample.query)] += 1 if sample.spans else 0
        keys.add(sample.key)

    extra = []
    for sample in everything:
        query = normalize_query(sample.query)
        is_needed = query in label_counts and label_counts[query] < _MIN_EVENTS
        if is_needed and sample.spans and sample.key not in keys:
            extra.append(sample)
            label_counts[query] += 1
    return [*samples, *extra]


def completed_spans(detections: Sequence[Detections]) -> dict[str, Spans]:
    """Return the completed labels, by their samples' keys.

    A label gains the detections that it lacks, and an unlabelled sample with no detection becomes
    none. One with a detection stays unknown, so that a false alarm is never reinforced.
    """
    reliable_queries = _reliable_queries(detections)

    # A model that has not learned to say none always names a span, so a window counts as empty if
    # that span is not repeated. Once a model says none in most such windows, only its none counts.
    says_none = []
    for result in detections:
        if not (result.spans or result.sample.spans):
            says_none.append(result.is_sure_of_none)
    can_say_none = 2 * sum(says_none) > len(says_none)

    completed = {}
    for result in detections:
        sample = result.sample
        if normalize_query(sample.query) not in reliable_queries:
            continue
        # A detection beside the labels is taken for an occurrence that nobody labelled.
        if sample.spans:
            completed[sample.key] = (*sample.spans, *result.unlabelled_spans())
        elif not result.spans and (result.is_sure_of_none or not can_say_none):
            completed[sample.key] = ()
    return completed


def with_completion(sample: Sample, completed: Mapping[str, Spans]) -> Sample:
    """Return the sample with its completed label, unless a teacher supervises it."""
    if not sample.partial or sample.key not in completed:
        return sample
    # A teacher's checked answer ranks above the student's own.
    has_checked_answer = sample.verdict.passed and sample.verdict.spans is not None
    if has_checked_answer and not sample.labelled:
        return sample

    spans = completed[sample.key]
    return replace(sample, spans=spans, absent=not spans)


def _confident_detections(prediction: Prediction) -> Detections:
    spans = []
    for span, confidence in prediction.scored_spans:
        if (confidence or 0) >= MIN_CONFIDENCE:
            spans.append(span)

    is_confident = (prediction.confidence or 0) >= MIN_CONFIDENCE
    is_sure_of_none = prediction.status == Status.ABSENT and is_confident
    return Detections(prediction.sample, spans, is_sure_of_none)


def _reliable_queries(detections: Sequence[Detections]) -> set[str]:
    """Return the queries for which the model finds enough of the labelled events."""
    # For each labelled event, whether it was detected.
    hits_by_query: dict[str, list[bool]] = defaultdict(list)
    all_hits = []
    for result in detections:
        hits = result.labels_found()
        hits_by_query[normalize_query(result.sample.query)] += hits
        all_hits += hits

    is_reliable_overall = len(all_hits) >= _MIN_EVENTS and fmean(all_hits) >= MIN_RECALL

    reliable = set()
    for query, hits in hits_by_query.items():
        recall_is_high = bool(hits) and fmean(hits) >= MIN_RECALL
        # One or two hits may be luck, unless the model does as well on the other queries.
        if recall_is_high and (len(hits) >= _MIN_EVENTS or is_reliable_overall):
            reliable.add(query)
    return reliable
