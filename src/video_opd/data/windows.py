"""Long videos are cut into windows, each with the part of the labels that falls inside it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from video_opd.data.filters import merge_rows, valid_and_invalid
from video_opd.data.samples import Sample, Spans, VideoSamples, group_by_video
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span, intersection, overlaps_any

log = logging.getLogger(__name__)

# A video of up to this many windows' length still takes a single pass.
WINDOW_SLACK = 1.1

# If a window's edge leaves less than this of an event, the event is neither there nor absent.
_MIN_PIECE_SECONDS = 0.5

# A window that is made for an event has time to spare. These shares of it are tried before the
# event, the best first.
_SHARES_BEFORE_AN_EVENT = (0.5, 0.3, 0.7, 0.1, 0.9, 0.0, 1.0)


def tile_windows(duration: float, window: float) -> list[Span]:
    """Return windows that lie side by side and cover a video."""
    if not window or duration <= WINDOW_SLACK * window:
        return [Span(0.0, duration)]

    # The tolerance keeps a rounding error from adding a window.
    window_count = math.ceil(duration / window - 1e-6)

    windows = []
    for index in range(window_count):
        # The last one is moved back and not cut short, since a model may know only one length.
        start = min(index * window, duration - window)
        windows.append(_window_at(start, window))
    return windows


def overlapping_windows(duration: float, window: float, stride: float) -> list[Span]:
    """Return the windows that start at each multiple of the stride, and fit into the video."""
    # The last one is not moved to end with the video, so that all windows share their frames.
    window_count = math.floor((duration - window) / stride + 1e-6) + 1
    return [_window_at(index * stride, window) for index in range(window_count)]


def _window_at(start: float, length: float) -> Span:
    """Return a window whose edges are rounded to microseconds."""
    end = start + length
    return Span(round(start, 6), round(end, 6))


def split_into_windows(
    window: float,
    samples: Sequence[Sample],
    durations: Mapping[str, float],
    *,
    sets: bool,
    covers_events: bool = True,
    stride: float = 0.0,
) -> list[Sample]:
    """Cut long videos into windows for training, and log what that gives."""
    long_count = 0
    for seconds in durations.values():
        if len(tile_windows(seconds, window)) > 1:
            long_count += 1
    if not long_count:
        return list(samples)

    windowed = window_samples(
        samples, window, durations, covers_events=covers_events, stride=stride
    )

    # Only a model that answers with sets can say that a window holds nothing.
    if not sets:
        with_events = [sample for sample in windowed if not _has_no_event(sample)]
        if len(with_events) < len(windowed):
            log.warning(
                "Leaving out %d samples whose window holds no label. Give --sets to learn them.",
                len(windowed) - len(with_events),
            )
        windowed = with_events

    log.info(
        "Cut %d videos into windows of %g s, which gives %d samples in all.",
        long_count,
        window,
        len(windowed),
    )
    return windowed


def window_samples(
    samples: Sequence[Sample],
    window: float,
    durations: Mapping[str, float],
    *,
    covers_events: bool = True,
    stride: float = 0.0,
) -> list[Sample]:
    """Return a long video's samples once for each window. `durations` is keyed by `clip_id`.

    In a window that holds none of its spans, a partial label becomes unlabelled, and any other
    becomes absent. With `covers_events`, an event that no window is left with gets one of its own.
    Windows lie side by side, unless they have a `stride`.
    """
    windowed: list[Sample] = []
    for group in group_by_video(samples):
        duration = durations.get(group[0].clip_id, 0)
        tiles = tile_windows(duration, window)
        if len(tiles) == 1:
            windowed += group
            continue
        if stride:
            tiles = overlapping_windows(duration, window, stride)

        # Unjoined, one row of a query would call a window empty that holds another row's span.
        valid, invalid = valid_and_invalid(group)
        rows = [replace(row, cut_from=row) for row in merge_rows(valid)]
        samples_by_window = [seen_through(tile, rows) for tile in tiles]
        for window_group in _subsample_empty_windows(samples_by_window):
            windowed += window_group
        if covers_events:
            for row in rows:
                windowed += _windows_for_lost_events(row, tiles, duration)
        windowed += invalid
    return windowed


def _windows_for_lost_events(
    sample: Sample, tiles: Sequence[Span], duration: float
) -> list[Sample]:
    """Return the sample in further windows, for the events that no tile shows.

    A tile is dropped when its edge leaves only a sliver of some event, and overlapping windows may
    stop short of the video's end.
    """
    events = events_of(sample)
    if not events:
        return []
    covered = [tile for tile in tiles if _label_inside(tile, sample)]

    windowed = []
    for event in events:
        if overlaps_any(event, covered):
            continue
        # A window can leave a sliver of another event at its own edge, so several are tried.
        for window in _windows_around(event, tiles[0].length, duration):
            if intersection(event, window) and _label_inside(window, sample):
                covered.append(window)
                windowed += seen_through(window, [sample])
                break
    return windowed


def _windows_around(event: Span, length: float, duration: float) -> list[Span]:
    """Return windows of this length that hold the event at different places."""
    latest_start = duration - length

    windows = []
    for share in _SHARES_BEFORE_AN_EVENT:
        start = event.start - share * (length - event.length)
        start = min(max(start, 0.0), latest_start)
        windows.append(_window_at(start, length))
    return windows


def _subsample_empty_windows(windows: list[VideoSamples]) -> list[VideoSamples]:
    """Keep at most one empty window for each that has an event, since footage is mostly empty."""
    empty_indices = []
    for index, samples in enumerate(windows):
        if all(_has_no_event(sample) for sample in samples):
            empty_indices.append(index)

    # Those that stay are spread evenly. A video with no event at all still keeps one.
    max_empty = max(1, len(windows) - len(empty_indices))
    stride = max(1, math.ceil(len(empty_indices) / max_empty))
    dropped = set(empty_indices) - set(empty_indices[::stride])

    kept = []
    for index, samples in enumerate(windows):
        if index not in dropped:
            kept.append(samples)
    return kept


def seen_through(window: Span, samples: Sequence[Sample]) -> VideoSamples:
    """Return the samples as queries about one window, with their labels in the window's time."""
    windowed = []
    for sample in samples:
        spans = _label_inside(window, sample)
        if spans is None:
            continue

        # The window is counted from the sample's clip, and a clip from the video's start.
        clip_start = sample.clip.start if sample.clip else 0.0
        windowed_sample = replace(
            sample,
            clip=window.shifted(clip_start),
            duration=round(window.length, 6),
            spans=tuple(spans),
            absent=sample.labelled and not (spans or sample.partial),
            best_of=1,
        )
        windowed.append(windowed_sample)
    return windowed


def part_in_window(sample: Sample, spans: Spans | None) -> Spans | None:
    """Return what a window shows of an answer about its whole video, in the window's time.

    Like a label, the answer gives None where the window's edge leaves only a sliver of it.
    """
    whole = sample.cut_from
    if whole is None or spans is None:
        return spans

    assert sample.clip
    clip_start = whole.clip.start if whole.clip else 0.0
    pieces = _label_inside(sample.clip.shifted(-clip_start), replace(whole, spans=spans, best_of=1))
    return None if pieces is None else tuple(pieces)


def _label_inside(window: Span, sample: Sample) -> list[Span] | None:
    """Return the label's pieces in the window's time, or None if an edge leaves only a sliver."""
    pieces = []
    for event in events_of(sample):
        piece = intersection(event, window)
        if piece is None:
            continue
        if piece != event and piece.length < _MIN_PIECE_SECONDS:
            return None
        pieces.append(piece.shifted(-window.start))
    return pieces


def events_of(sample: Sample) -> Sequence[Span]:
    """Return the sample's labelled events, in order and with no overlap."""
    # With best_of, the spans are several opinions of one event, so the first stands for them.
    if sample.best_of > 1:
        return merge_spans(sample.spans[:1])
    return merge_spans(sample.spans)


def _has_no_event(sample: Sample) -> bool:
    """Return whether the query is labelled in the video, but not in this window."""
    return sample.absent or (sample.partial and not sample.spans)
