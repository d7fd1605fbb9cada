"""The stretches of a video that could not be read: putting them in order, and describing them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence

from video_opd.grounding.spans import Span

# Frames in memory are written to a file, which keeps their unread stretches under this tag.
UNREAD_TAG = "video_opd_unread"

_MAX_SPANS_DESCRIBED = 3


def unread_within(spans: Iterable[Span], start: float, stop: float = math.inf) -> tuple[Span, ...]:
    """Return the parts of the spans from `start` to `stop`, merged, with times from `start`.

    An empty span is kept, since it stands for a loss of unknown length.
    """
    merged: list[Span] = []
    for span in sorted(set(spans)):
        is_before = span.end <= start and span.start < start
        if is_before or span.start >= stop:
            continue

        inside_start = max(span.start, start)
        inside_end = min(span.end, stop)
        inside = Span(inside_start, inside_end).shifted(-start)

        if merged and _continues(merged[-1], inside):
            previous = merged.pop()
            end = max(previous.end, inside.end)
            merged.append(Span(previous.start, end))
        else:
            merged.append(inside)
    return tuple(merged)


def _continues(earlier: Span, later: Span) -> bool:
    """Return whether the later span overlaps the earlier, or adjoins it and is not empty."""
    if later.start == earlier.end:
        return later.length > 0
    return later.start < earlier.end


def tagged_unread(tags: Mapping[str, str]) -> list[Span]:
    """Return the unread stretches that a file's tags list, if they list any."""
    tag = tags.get(UNREAD_TAG, "[]")

    spans = []
    try:
        for start, end in json.loads(tag):
            spans.append(Span(float(start), float(end)))
    except (ValueError, TypeError, RecursionError):
        return []
    return spans


def describe_unread(spans: Sequence[Span]) -> str | None:
    """Return a clause such as "it cannot be read from 4.0 to 9.5 s", or None if all was read."""
    if not spans:
        return None

    places = []
    for span in spans[:_MAX_SPANS_DESCRIBED]:
        if span.length:
            places.append(f"from {span.start:.1f} to {span.end:.1f} s")
        else:
            places.append(f"after {span.start:.1f} s")

    omitted_count = len(spans) - _MAX_SPANS_DESCRIBED
    if omitted_count > 0:
        places.append(f"in {omitted_count} more places")
    return "it cannot be read " + ", or ".join(places)
