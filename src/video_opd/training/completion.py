"""Completing partial labels with what a model is sure of, so that it can learn none from unlabelled footage.

Footage that nobody labelled is unknown. A model's finding nothing there is evidence that nothing happens only if it
does find the events that are labelled. So each query is first tried on its own labels.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from video_opd.data.labels import wording
from video_opd.data.loading import BadVideos, Group
from video_opd.data.samples import SURE_ENOUGH, Sample, by_video
from video_opd.errors import VideoError
from video_opd.grounding.answers import answered
from video_opd.grounding.spans import Span, shared, spans_from
from video_opd.inference.model_set import ModelSet
from video_opd.inference.second_look import with_confidence
from video_opd.inference.video import LoadedVideo

MIN_RECALL = 0.8  # of the labelled events, for a model's silence to count
_MIN_EVENTS = 3  # a query with fewer is judged by the recall over all queries

Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Detections:
    """The spans that a model names for one sample, and repeats when it is asked again and the video is shifted."""

    sample: Sample
    spans: list[Span]

    def labels_found(self) -> list[bool]:
        """Return, for each labelled span, whether a detection overlaps it."""
        return [_overlaps_any(label, self.spans) for label in self.sample.spans]

    def unlabelled_spans(self) -> list[Span]:
        """Return the detections that overlap no label."""
        return [span for span in self.spans if not _overlaps_any(span, self.sample.spans)]


@dataclass(frozen=True)
class Completion:
    """The spans that are to supervise each sample, by its key, and a report of how they were found."""

    spans: dict[str, Spans]
    report: dict[str, Any]


def complete_labels(models: ModelSet, samples: Sequence[Sample], bad: BadVideos) -> Completion:
    """Ask the student about each partial sample, and return the labels that its answers complete."""
    started = time.perf_counter()
    partial_samples = [sample for sample in samples if sample.partial]

    detections: list[Detections] = []
    passes = 0
    groups = by_video(partial_samples)
    for _, result in models.map_videos(
        "Checking unlabelled footage", groups, _detect, bad, teachers=False, windows=True
    ):
        if not isinstance(result, VideoError):
            detections += result[0]
            passes += result[1]

    spans = completed_spans(detections)
    report = {
        "unknown": sum(not sample.labelled for sample in partial_samples),
        "empty": sum(not completed for completed in spans.values()),
        "student_passes": passes,
        "seconds": round(time.perf_counter() - started, 3),
    }
    return Completion(spans, report)


def completed_spans(detections: Sequence[Detections]) -> dict[str, Spans]:
    """Return none for the unlabelled samples with no detection, and labels with the detections that they lack.

    An unlabelled sample with a detection stays unknown, so that a false alarm is never reinforced.
    """
    reliable_queries = _reliable_queries(detections)

    completed = {}
    for result in detections:
        sample = result.sample
        if wording(sample.query) not in reliable_queries:
            continue
        if sample.spans or not result.spans:
            completed[sample.key] = (*sample.spans, *result.unlabelled_spans())
    return completed


def with_completion(sample: Sample, completed: Mapping[str, Any]) -> Sample:
    """Return the sample with its completed label, unless a teacher supervises it."""
    if not sample.partial or sample.key not in completed:
        return sample
    if not sample.labelled and sample.trusted and sample.guess is not None:
        return sample

    spans = spans_from(completed[sample.key]) or ()
    return replace(sample, spans=spans, absent=not spans)


def _detect(samples: Group, video: LoadedVideo) -> tuple[list[Detections], int]:
    answers = with_confidence(video, samples, ("agreement", "shift"))

    detections = []
    for sample, answer in zip(samples, answers, strict=True):
        scored_spans = zip(answered(answer.text) or (), answer.confidences, strict=True)
        detections.append(Detections(sample, [span for span, score in scored_spans if score >= SURE_ENOUGH]))
    return detections, video.close()["student_passes"]


def _reliable_queries(detections: Sequence[Detections]) -> set[str]:
    """Return the queries for which the model finds enough of the labelled events."""
    found_by_query: dict[str, list[bool]] = defaultdict(list)
    all_found = []
    for result in detections:
        found_by_query[wording(result.sample.query)] += result.labels_found()
        all_found += result.labels_found()

    reliable = set()
    for query, found in found_by_query.items():
        evidence = found if len(found) >= _MIN_EVENTS or not all(found) else all_found
        if len(evidence) >= _MIN_EVENTS and fmean(evidence) >= MIN_RECALL:
            reliable.add(query)
    return reliable


def _overlaps_any(span: Span, others: Sequence[Span]) -> bool:
    return any(shared(span, other) for other in others)
