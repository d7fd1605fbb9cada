"""From people's labels of one query, to the rows of an index that they say something about."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np

from video_opd.data.decisions import apply_decisions
from video_opd.data.samples import BY_GUESS, Sample, normalize_query
from video_opd.grounding.spans import Span
from video_opd.retrieval.snapshot import Snapshot

# What lies just outside a labelled span shows where the event stops. Further footage is unknown.
_FLANK_ROWS = 3

# These bound the work of a fit, which is done for every search.
_MAX_STRETCHES = 100  # of those with the event, and again of those without it
_MAX_ROWS_IN_A_STRETCH = 6

_WHOLE_VIDEO = Span(0.0, math.inf)
_Element = TypeVar("_Element")


@dataclass(frozen=True)
class Examples:
    """Rows of an index in their order, and how much of each shows the query."""

    rows: np.ndarray
    targets: np.ndarray  # from 0 to 1
    event_count: int  # of the labelled spans that they come from


@dataclass(frozen=True)
class _Stretch:
    """A part of a video in which a person has said that the query happens, or does not."""

    sample: Sample
    video_index: int
    span: Span


def peoples_labels(labels: Iterable[Sample], query: str) -> list[Sample]:
    """Return the sound labels that a person has given this query."""
    wanted_query = _tidy(query)

    samples = []
    for sample in labels:
        is_persons = not sample.by_model and sample.labelled_by != BY_GUESS
        is_sound = sample.labelled and not sample.problem
        if is_persons and is_sound and _tidy(sample.query) == wanted_query:
            samples.append(sample)
    return apply_decisions(samples)


def examples_of(samples: Sequence[Sample], snapshot: Snapshot) -> Examples:
    """Return what one query's labels say of the index. Those of other videos say nothing."""
    stretches = _stretches_of(samples, snapshot)
    events = [stretch for stretch in stretches if not stretch.sample.absent]
    empty_stretches = [stretch for stretch in stretches if stretch.sample.absent]

    events_of_video = defaultdict(list)
    for event in events:
        events_of_video[event.video_index].append(event.span)

    targets_of_video = {}
    target_of_row = {}
    event_count = 0
    for stretch in _spread(events, _MAX_STRETCHES) + _spread(empty_stretches, _MAX_STRETCHES):
        video_rows = snapshot.rows_of(stretch.video_index)
        times = snapshot.times[video_rows]
        rows = _rows_of(stretch, times)
        if len(rows) and not stretch.sample.absent:
            event_count += 1

        # A flank may show the next event, so all of a video's events decide a row's target.
        if stretch.video_index not in targets_of_video:
            video_events = events_of_video[stretch.video_index]
            targets_of_video[stretch.video_index] = _targets(times, video_events)
        for row in rows:
            target_of_row[video_rows.start + row] = targets_of_video[stretch.video_index][row]

    ordered_rows = sorted(target_of_row)
    ordered_targets = [target_of_row[row] for row in ordered_rows]
    return Examples(np.array(ordered_rows, dtype=int), np.array(ordered_targets), event_count)


def _stretches_of(samples: Sequence[Sample], snapshot: Snapshot) -> list[_Stretch]:
    """Return each distinct stretch that the labels name in an indexed video."""
    # Each file is looked at once, however many labels it has.
    video_index_of = cache(snapshot.video_index_of)

    stretches = {}
    for sample in samples:
        video_index = video_index_of(sample.path) if sample.path else None
        if video_index is None:
            continue

        spans = sample.label_in_video or (sample.clip or _WHOLE_VIDEO,)
        if sample.best_of > 1:
            spans = spans[:1]  # they are opinions of one event
        for span in spans:
            stretches[video_index, span, sample.absent] = _Stretch(sample, video_index, span)
    return list(stretches.values())


def _rows_of(stretch: _Stretch, times: np.ndarray) -> np.ndarray:
    """Return some of a video's rows in the stretch, and for an event also those beside it."""
    inside = np.flatnonzero(_shares(times, stretch.span))
    rows = np.array(_spread(inside.tolist(), _MAX_ROWS_IN_A_STRETCH), dtype=int)
    if stretch.sample.absent or not len(inside):
        return rows

    before = np.arange(max(inside[0] - _FLANK_ROWS, 0), inside[0])
    after = np.arange(inside[-1] + 1, min(inside[-1] + 1 + _FLANK_ROWS, len(times)))
    flanks = np.concatenate([before, after])

    # Whoever labelled a clip has not seen what lies outside it.
    was_seen = _shares(times[flanks], stretch.sample.clip or _WHOLE_VIDEO) > 0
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
