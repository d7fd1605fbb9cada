"""From people's labels of one query, to the rows of an index that they say something about."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np

from video_opd.data.decisions import apply_decisions
from video_opd.data.samples import Sample, normalize_query
from video_opd.grounding.spans import Span
from video_opd.retrieval.snapshot import Snapshot

# What lies just outside a labelled span shows where the event stops. Further footage is unknown.
_FLANK_ROWS = 3

# These bound the work of a fit, which is done for every search.
_MAX_LABELS = 100  # of those with the event, and again of those without it
_MAX_ROWS_IN_A_LABEL = 6

_WHOLE_VIDEO = Span(0.0, math.inf)
_Element = TypeVar("_Element")


@dataclass(frozen=True)
class Examples:
    """Rows of an index in their order, and how much of each shows the query."""

    rows: np.ndarray
    targets: np.ndarray  # from 0 to 1
    event_count: int  # of the labelled spans in indexed videos, also those that are not among them


@dataclass(frozen=True)
class _Label:
    """A part of a video in which a person has said that the query happens, or does not."""

    sample: Sample
    video_index: int
    span: Span


def labels_of(query: str, labels: Iterable[Sample]) -> list[Sample]:
    """Return the sound labels of one query, however it was typed."""
    wanted_query = _tidy(query)

    samples = []
    for sample in labels:
        if sample.labelled and not sample.problem and _tidy(sample.query) == wanted_query:
            samples.append(sample)
    return samples


def by_people(samples: Iterable[Sample]) -> list[Sample]:
    """Return the labels that people have made, without those that a review has overruled."""
    return apply_decisions([sample for sample in samples if sample.by_person])


def examples_of(samples: Sequence[Sample], snapshot: Snapshot) -> Examples:
    """Return what one query's labels say of the index. Those of other videos say nothing."""
    labels = _distinct_labels(samples, snapshot)
    events = [label for label in labels if not label.sample.absent]
    absences = [label for label in labels if label.sample.absent]

    events_of_video = defaultdict(list)
    for event in events:
        events_of_video[event.video_index].append(event.span)

    targets_of_video = {}
    target_of_row = {}
    for label in _spread(events, _MAX_LABELS) + _spread(absences, _MAX_LABELS):
        video_rows = snapshot.rows_of(label.video_index)
        times = snapshot.times[video_rows]

        # A flank may show the next event, so all of a video's events decide a row's target.
        if label.video_index not in targets_of_video:
            video_events = events_of_video[label.video_index]
            targets_of_video[label.video_index] = _targets(times, video_events)
        for row in _rows_of(label, times):
            target_of_row[video_rows.start + row] = targets_of_video[label.video_index][row]

    ordered_rows = sorted(target_of_row)
    ordered_targets = [target_of_row[row] for row in ordered_rows]
    return Examples(np.array(ordered_rows, dtype=int), np.array(ordered_targets), len(events))


def _distinct_labels(samples: Sequence[Sample], snapshot: Snapshot) -> list[_Label]:
    """Return each distinct label that lies in an indexed video."""
    # Each file is looked at once, however many labels it has.
    video_index_of = cache(snapshot.video_index_of)

    labels = {}
    for sample in samples:
        video_index = video_index_of(sample.path) if sample.path else None
        if video_index is None:
            continue

        spans = sample.label_in_video or (sample.clip or _WHOLE_VIDEO,)
        if sample.best_of > 1:
            spans = spans[:1]  # they are opinions of one event
        for span in spans:
            if span.start < snapshot.footage[video_index].duration:
                labels[video_index, span, sample.absent] = _Label(sample, video_index, span)
    return list(labels.values())


def _rows_of(label: _Label, times: np.ndarray) -> np.ndarray:
    """Return some of a video's rows in the label, and for an event also those beside it."""
    inside = np.flatnonzero(_shares(times, label.span))
    rows = np.array(_spread(inside.tolist(), _MAX_ROWS_IN_A_LABEL), dtype=int)
    if label.sample.absent or not len(inside):
        return rows

    before = np.arange(max(inside[0] - _FLANK_ROWS, 0), inside[0])
    after = np.arange(inside[-1] + 1, min(inside[-1] + 1 + _FLANK_ROWS, len(times)))
    flanks = np.concatenate([before, after])

    # Whoever labelled a clip has not seen what lies outside it.
    was_seen = _shares(times[flanks], label.sample.clip or _WHOLE_VIDEO) > 0
    return np.concatenate([rows, flanks[was_seen]])


def _targets(times: np.ndarray, events: Sequence[Span]) -> np.ndarray:
    """Return how much of each of a video's rows lies in an event."""
    targets = np.zeros(len(times))
    starts, ends = np.ascontiguousarray(times.T)
    for event in events:
        rows = slice(ends.searchsorted(event.start), starts.searchsorted(event.end))
        shares = _shares(times[rows], event)

        # An event that is shorter than a row must still have one that counts in full.
        if shares.any():
            targets[rows] = np.maximum(targets[rows], shares / shares.max())
    return targets


def _shares(times: np.ndarray, span: Span) -> np.ndarray:
    """Return the share of each row that lies in a span."""
    starts, ends = times.T
    overlaps = np.minimum(ends, span.end) - np.maximum(starts, span.start)
    return overlaps.clip(min=0) / (ends - starts)


def _spread(elements: list[_Element], max_count: int) -> list[_Element]:
    """Return up to so many elements, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(elements) - 1, min(len(elements), max_count))
    return [elements[round(index)] for index in indices]


def _tidy(query: str) -> str:
    return normalize_query(" ".join(query.split()))
