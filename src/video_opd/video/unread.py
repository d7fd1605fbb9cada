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

        inside = Span(max(span.start, start), min(span.end, stop)).shifted(-start)
        overlaps = bool(merged) and inside.start < merged[-1].end
        adjoins = bool(merged) and inside.start == merged[-1].end and inside.length > 0
        if overlaps or adjoins:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, inside.end))
        else:
            merged.append(inside)
    return tuple(merged)


def tagged_unread(tags: Mapping[str, str]) -> list[Span]:
    """Return the unread stretches that a file's tags list, if they list any."""
    try:
        pairs = json.loads(tags.get(UNREAD_TAG, "[]"))
        return [Span(float(start), float(end)) for start, end in pairs]
    except (ValueError, TypeError, RecursionError):
        return []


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

    if len(spans) > _MAX_SPANS_DESCRIBED:
        places.append(f"in {len(spans) - _MAX_SPANS_DESCRIBED} more places")
    return "it cannot be read " + ", or ".join(places)
