"""Choosing the one span that overlapping windows support best, for an event that happens once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.grounding.voting import WindowVote, segment_edges


def best_single_span(votes: Sequence[WindowVote]) -> ScoredSpan | None:
    """Return the best span with its mean support, or None if no window has any.

    A span's confidence is its share of its window's vote. A moment's support is the mean, over the
    windows that see it, of the shares that cover it. A span with a rival keeps half of its support.
    """
    if not any(vote.spans for vote in votes):
        return None

    span, support = _best_supported(votes)
    assert support is not None
    if _ignores_video(votes):
        return ScoredSpan(span, 0.0)
    if _has_rival(votes, span, support):
        return ScoredSpan(span, round(support / 2, 3))
    return ScoredSpan(span, support)


def _best_supported(votes: Sequence[WindowVote]) -> ScoredSpan:
    """Return the stretch that most exceeds half of the highest support, with its mean support."""
    # Segment i runs from edges[i] to edges[i + 1].
    edges = segment_edges(votes)
    support = _support(votes, edges)
    lengths = np.diff(edges)

    # The event is known to happen, so the bar is half of the best support, however low that is.
    gains = lengths * (support - support.max() / 2)
    first, last = _best_run(gains)

    span = Span(float(edges[first]), float(edges[last]))
    mean_support = np.average(support[first:last], weights=lengths[first:last])
    return ScoredSpan(span, round(float(mean_support), 3))


def _has_rival(votes: Sequence[WindowVote], span: Span, span_support: float) -> bool:
    """Return whether another moment, or a fixed place in every window, has the span's support."""
    edges = segment_edges(votes)
    is_outside = (edges[:-1] < span.start) | (edges[1:] > span.end)
    support_outside = _support(votes, edges)[is_outside].round(3)
    if (support_outside >= span_support).any():
        return True

    # The answers of a model that hardly looks agree best when the windows are laid on each other.
    _, fixed_support = _best_supported([_in_own_time(vote) for vote in votes])
    return len(votes) > 1 and (fixed_support or 0.0) >= span_support


def _in_own_time(vote: WindowVote) -> WindowVote:
    """Return the vote with its times counted from its window's start."""

    def from_start(span: Span) -> Span:
        start, end = span.shifted(-vote.window.start)
        return Span(round(start, 3), round(end, 3))

    spans = [ScoredSpan(from_start(span), share) for span, share in vote.spans]
    return WindowVote(from_start(vote.window), spans)


def _ignores_video(votes: Sequence[WindowVote]) -> bool:
    """Return whether every window's likeliest span has the same times, counted in that window."""
    likeliest_spans = set()
    for vote in votes:
        shares: dict[Span, float] = defaultdict(float)
        for span, share in _in_own_time(vote).spans:
            shares[span] += share or 0.0
        likeliest_spans.add(max(shares, key=shares.__getitem__, default=None))
    return len(votes) > 1 and len(likeliest_spans) == 1


def _support(votes: Sequence[WindowVote], edges: np.ndarray) -> np.ndarray:
    """Return each segment's support, from 0 to 1."""
    shares = np.zeros(len(edges) - 1)
    window_counts = np.zeros(len(edges) - 1)
    for vote in votes:
        first, last = edges.searchsorted(vote.window)
        window_counts[first:last] += 1
        for span, share in vote.spans:
            first, last = edges.searchsorted(span)
            shares[first:last] += share or 0.0
    return shares / window_counts.clip(min=1)


def _best_run(gains: np.ndarray) -> tuple[int, int]:
    """Return the first index and the end of the consecutive gains with the largest sum."""
    # The best run to end at an index starts where the running total was lowest before it.
    totals = np.concatenate([[0.0], gains.cumsum()])
    lowest_before = np.minimum.accumulate(totals[:-1])
    last = int((totals[1:] - lowest_before).argmax()) + 1
    first = int(totals[:last].argmin())
    return first, last
