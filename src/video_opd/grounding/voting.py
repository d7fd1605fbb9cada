"""From what a model said of overlapping windows to the moments of one query.

The looks vote on every stretch of time. So a moment that a window's edge cuts in two comes out whole.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np

from video_opd.grounding.spans import ScoredSpan, Span, hull, intersection, iou

_CONFIRMED = 0.7  # the IoU at which two windows have seen the same


class WindowVote(NamedTuple):
    window: Span  # what it speaks for
    hits: Sequence[ScoredSpan]
    closer: bool = False  # then it overrules the others

    @classmethod
    def at(cls, target: Span, window: Span, hits: Sequence[ScoredSpan]) -> "WindowVote":
        """A closer look speaks only of the hit that it was taken for, since a model may name just one of several."""
        near = [hit for hit in hits if intersection(hit.span, target)]
        return cls(
            hull([intersection(target, window) or target, *(hit.span for hit in near)]),
            near,
            closer=True,
        )


def is_confirmed(hit: ScoredSpan, own: WindowVote, neighbours: Sequence[WindowVote]) -> bool:
    """Whether the other windows that hold some of a hit agree with it there.

    A model that must name a span likes a window's first or last second, so a short hit at an edge proves nothing.
    """
    edges = {time for look in (own, *neighbours) for time in look.window}
    if hit.span.length <= own.window.length / 2 and not edges.isdisjoint(hit.span):
        return False
    both = ((look, intersection(look.window, own.window)) for look in neighbours)
    parts = [
        (look, part, common)
        for look, common in both
        if common and (part := intersection(hit.span, common))
    ]
    return bool(parts) and all(
        any(
            iou(part, intersection(other.span, common) or other.span) >= _CONFIRMED
            for other in look.hits
        )
        for look, part, common in parts
    )


def vote_on_spans(looks: Sequence[WindowVote], coarse: bool = False) -> list[ScoredSpan]:
    """In order of time. The windows of a `coarse` search are not blamed for giving too wide a span."""
    if not any(look.hits for look in looks):
        return []
    edges = np.unique(
        [span for look in looks for span in (look.window, *(hit.span for hit in look.hits))]
    )
    yes, no = np.zeros(
        (2, 2, len(edges) - 1)
    )  # of the windows and of the closer looks, for each stretch
    for look in looks:
        first, last = edges.searchsorted(look.window)
        votes = np.zeros(last - first)
        for span, confidence in look.hits:
            inside = slice(*edges.searchsorted(span) - first)
            votes[inside] = np.maximum(votes[inside], confidence + 1e-6)
        yes[int(look.closer), first:last] += votes
        no[int(look.closer), first:last] += votes == 0
    wins = np.where(yes[1] + no[1] > 0, yes[1] > no[1] / 2, yes[0] > no[0])
    runs = ([*run] for won, run in groupby(range(len(wins)), wins.__getitem__) if won)
    spans = [Span(float(edges[run[0]]), float(edges[run[-1] + 1])) for run in runs]
    starts, ends = [span.start for span in spans], [span.end for span in spans]
    scores: list[list[float]] = [[] for _ in spans]
    for look in looks:
        for at in range(
            bisect_right(ends, look.window.start), bisect_left(starts, look.window.end)
        ):
            if (score := _support(look, spans[at], coarse and not look.closer)) is not None:
                scores[at].append(score)
    return [
        ScoredSpan(span, round(fmean(its or [0.0]), 3))
        for span, its in zip(spans, scores, strict=True)
    ]


def _support(look: WindowVote, moment: Span, lenient: bool) -> float | None:
    """None from a look that holds too little of the moment to tell."""
    part = intersection(moment, look.window)
    if not part or part.length < min(moment.length, look.window.length) / 2:
        return None
    fits = (
        its * iou(part, (lenient and intersection(span, part)) or span) for span, its in look.hits
    )
    return max(fits, default=0.0)
