"""Turning a model's answers on overlapping windows into the occurrences of one query's event.

The edges of all windows and spans cut the video into segments, and the windows vote on each
segment. So an event that a window's edge cuts in two comes out whole.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import ScoredSpan, Span, hull, intersection, iou

_CONFIRMING_IOU = 0.7  # from this IoU on, two windows have seen the same event

# This is added to each confidence, so that a span of confidence 0 is still a vote for the event.
_MIN_VOTE = 1e-6


class WindowVote(NamedTuple):
    """The spans that a model detected in one window. Each of them must have a confidence."""

    window: Span  # the time that the vote speaks for
    spans: Sequence[ScoredSpan]
    is_refinement: bool = False  # which overrules the search's own windows

    @classmethod
    def for_refinement(cls, target: Span, window: Span, hits: Sequence[ScoredSpan]) -> "WindowVote":
        """Return the vote of a refinement of `target`, which was answered on `window`."""
        # A model may name just one of several occurrences. So a refinement speaks only for the
        # span that it was made for, and says nothing against the rest of its window.
        target_hits = []
        spans = [intersection(target, window) or target]
        for hit in hits:
            if intersection(hit.span, target):
                target_hits.append(hit)
                spans.append(hit.span)
        return cls(hull(spans), target_hits, is_refinement=True)


def is_confirmed(hit: ScoredSpan, own: WindowVote, neighbours: Sequence[WindowVote]) -> bool:
    """Return whether a neighbouring window sees a part of a hit, and all that do agree with it."""
    # A model that must name a span favours a window's first or last second. So a short hit at an
    # edge proves nothing.
    is_short = hit.span.length <= own.window.length / 2
    if is_short and _ends_at_an_edge(hit.span, [own, *neighbours]):
        return False

    is_seen_twice = False
    for neighbour in neighbours:
        shared_window = intersection(neighbour.window, own.window)
        if shared_window is None:
            continue
        shared_part = intersection(hit.span, shared_window)
        if shared_part is None:
            continue

        if not _has_matching_hit(neighbour, shared_part, shared_window):
            return False
        is_seen_twice = True
    return is_seen_twice


def vote_on_spans(votes: Sequence[WindowVote], *, coarse: bool = False) -> list[ScoredSpan]:
    """Return the spans that win the windows' vote, in time order, each with a confidence.

    The windows of a `coarse` search see few frames, so they lose nothing by giving too wide a span.
    """
    if not any(vote.spans for vote in votes):
        return []

    # Segment i runs from edges[i] to edges[i + 1].
    edges = segment_edges(votes)
    wins = _winning_segments(votes, edges)
    spans = _join_segments(edges, wins)
    supports_by_span = _collect_supports(votes, spans, coarse=coarse)

    scored_spans = []
    for span, supports in zip(spans, supports_by_span, strict=True):
        confidence = fmean(supports) if supports else 0.0
        scored_spans.append(ScoredSpan(span, round(confidence, 3)))
    return scored_spans


def _ends_at_an_edge(span: Span, votes: Sequence[WindowVote]) -> bool:
    """Return whether either end of the span is the start or the end of a window."""
    edges: set[float] = set()
    for vote in votes:
        edges.update(vote.window)
    return span.start in edges or span.end in edges


def _has_matching_hit(vote: WindowVote, span: Span, shared_window: Span) -> bool:
    """Return whether a vote has a hit that matches the span, within the time that both saw."""
    for hit in vote.spans:
        visible_part = intersection(hit.span, shared_window) or hit.span
        if iou(span, visible_part) >= _CONFIRMING_IOU:
            return True
    return False


def segment_edges(votes: Sequence[WindowVote]) -> np.ndarray:
    """Return every time at which a window or a hit starts or ends, in order."""
    times: list[float] = []
    for vote in votes:
        times.extend(vote.window)
        for hit in vote.spans:
            times.extend(hit.span)
    return np.unique(times)


def _winning_segments(votes: Sequence[WindowVote], edges: np.ndarray) -> np.ndarray:
    """Return, for each segment, whether the vote says that the event occurs in it."""
    search_votes = []
    refinements = []
    for vote in votes:
        if vote.is_refinement:
            refinements.append(vote)
        else:
            search_votes.append(vote)

    search_yes, search_no = _tally(search_votes, edges)
    refinement_yes, refinement_no = _tally(refinements, edges)

    # Where there are refinements, they alone decide, and a vote against counts half.
    is_refined = refinement_yes + refinement_no > 0
    wins_in_refinements = refinement_yes > refinement_no / 2
    wins_in_search = search_yes > search_no
    return np.where(is_refined, wins_in_refinements, wins_in_search)


def _tally(votes: Sequence[WindowVote], edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each segment's summed confidence for the event, and its number of votes against."""
    segment_count = len(edges) - 1
    yes = np.zeros(segment_count)
    no = np.zeros(segment_count)

    for vote in votes:
        first, last = edges.searchsorted(vote.window)

        # A window votes once on each of its segments, with its most confident hit there.
        weights = np.zeros(last - first)
        for hit in vote.spans:
            hit_first, hit_last = edges.searchsorted(hit.span) - first
            covered = slice(hit_first, hit_last)
            hit_weight = _confidence_of(hit) + _MIN_VOTE
            weights[covered] = np.maximum(weights[covered], hit_weight)

        yes[first:last] += weights
        no[first:last] += weights == 0
    return yes, no


def _join_segments(edges: np.ndarray, wins: np.ndarray) -> list[Span]:
    """Return a span for each unbroken run of winning segments."""
    spans: list[Span] = []
    for index in np.flatnonzero(wins):
        start = float(edges[index])
        end = float(edges[index + 1])
        if spans and spans[-1].end == start:
            start = spans.pop().start
        spans.append(Span(start, end))
    return spans


def _collect_supports(
    votes: Sequence[WindowVote], spans: Sequence[Span], *, coarse: bool
) -> list[list[float]]:
    """Return, for each of the ordered spans, the support of every window that can judge it."""
    starts = []
    ends = []
    supports_by_span: list[list[float]] = []
    for span in spans:
        starts.append(span.start)
        ends.append(span.end)
        supports_by_span.append([])

    for vote in votes:
        # Hours of video have thousands of windows, so each visits only the spans that it overlaps.
        first = bisect_right(ends, vote.window.start)
        last = bisect_left(starts, vote.window.end)

        allows_wider = coarse and not vote.is_refinement
        for index in range(first, last):
            support = _support(vote, spans[index], allows_wider=allows_wider)
            if support is not None:
                supports_by_span[index].append(support)
    return supports_by_span


def _support(vote: WindowVote, span: Span, *, allows_wider: bool) -> float | None:
    """Return a window's best confidence × IoU for a span, or None if it saw too little to tell."""
    visible_part = intersection(span, vote.window)
    min_visible_seconds = min(span.length, vote.window.length) / 2
    if visible_part is None or visible_part.length < min_visible_seconds:
        return None

    scores = []
    for hit in vote.spans:
        hit_span = hit.span
        if allows_wider:
            hit_span = intersection(hit.span, visible_part) or hit.span
        scores.append(_confidence_of(hit) * iou(visible_part, hit_span))
    return max(scores, default=0.0)


def _confidence_of(hit: ScoredSpan) -> float:
    assert hit.confidence is not None, "a search gives each span a confidence before the vote"
    return hit.confidence
