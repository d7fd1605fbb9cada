"""Telling which hits of a search show a moment that has been decided already."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from video_opd.data.samples import normalize_query
from video_opd.grounding.spans import iou
from video_opd.review.items import Item, Moment, Status
from video_opd.review.table import Table

_MIN_IOU = 0.5


def recognise(hits: Sequence[Moment], table: Table) -> list[Moment]:
    """Return each hit, with the span that names a decided item if it is nearly that item."""
    decided_items = defaultdict(list)
    for entry in table.entries.values():
        item = entry.item
        if item.status != Status.PENDING and item.path:
            question = (table.real_path(item.path), normalize_query(item.query))
            decided_items[question].append(item)

    moments = []
    for hit in hits:
        question = (table.real_path(hit.video), normalize_query(hit.query))
        moments.append(_nearest(hit, decided_items[question]))
    return moments


def _nearest(hit: Moment, items: Sequence[Item]) -> Moment:
    nearest = hit
    best_iou = 0.0
    for item in items:
        # An item is named by its proposed span, wherever the person has moved its edges.
        if item.proposed and item.span:
            overlap = max(iou(hit.span, item.span), iou(hit.span, item.proposed))
            if overlap >= _MIN_IOU and overlap > best_iou:
                nearest = replace(hit, span=item.proposed)
                best_iou = overlap
    return nearest
