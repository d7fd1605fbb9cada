"""From people's labels of one query, to the rows of an index that they say something about."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
    span: Span | None  # None is the whole video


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
    events = []
    empty_stretches = []
    events_of_video = defaultdict(list)
    for sample in samples:
        video_index = snapshot.video_index_of(sample.path) if sample.path else None
        if video_index is None:
            continue
        if sample.absent:
            empty_stretches.append((video_index, _Stretch(sample, sample.clip)))

        # Of several opinions of one event, the first counts.
        spans = sample.label_in_video or ()
        for span in spans[:1] if sample.best_of > 1 else spans:
            if span not in events_of_video[video_index]:
                events.append((video_index, _Stretch(sample, span)))
                events_of_video[video_index].append(span)

    target_of_row = {}
    event_count = 0
    for video_index, stretch in _spread(events) + _spread(empty_stretches):
        video_rows = snapshot.rows_of(video_index)
        times = snapshot.times[video_rows]
        rows = _rows_of(stretch, times)
        if len(rows) and not stretch.sample.absent:
            event_count += 1

        # A flank may show the next event, so all of a video's events decide a row's target.
        targets = _targets(times, events_of_video[video_index])
        for row in rows:
            target_of_row[video_rows.start + row] = targets[row]

    ordered_rows = sorted(target_of_row)
    ordered_targets = [target_of_row[row] for row in ordered_rows]
    return Examples(np.array(ordered_rows, dtype=int), np.array(ordered_targets), event_count)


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
    was_seen = _shares(times[flanks], stretch.sample.clip) > 0
    return np.concatenate([rows, flanks[was_seen]])


def _targets(times: np.ndarray, events: Sequence[Span]) -> np.ndarray:
    """Return how much of each of a video's rows lies in an event."""
    targets = np.zeros(len(times))
    for event in events:
        rows = slice(times[:, 1].searchsorted(event.start), times[:, 0].searchsorted(event.end))
        shares = _shares(times[rows], event)

        # An event that is shorter than a row must still have one that counts in full.
        if shares.any():
            targets[rows] = np.maximum(targets[rows], shares / shares.max())
    return targets


def _shares(times: np.ndarray, span: Span | None) -> np.ndarray:
    """Return the share of each row that lies in a span. None is the whole video."""
    if span is None:
        return np.ones(len(times))

    starts, ends = times.T
    overlaps = np.minimum(ends, span.end) - np.maximum(starts, span.start)
    return overlaps.clip(min=0) / (ends - starts)


def _spread(elements: list[_Element], max_count: int = _MAX_STRETCHES) -> list[_Element]:
    """Return up to so many elements, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(elements) - 1, min(len(elements), max_count))
    return [elements[round(index)] for index in indices]


def _tidy(query: str) -> str:
    return normalize_query(" ".join(query.split()))
