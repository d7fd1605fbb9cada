"""Telling which hits of a search show a moment that a person has labelled or rejected already."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from video_opd.data.samples import normalize_query
from video_opd.grounding.spans import iou
from video_opd.review.items import Item, Status
from video_opd.review.table import Table

_MIN_IOU = 0.5


def recognise(hits: Sequence[Item], table: Table) -> list[Item]:
    """Return each hit, or in its place a person's item that it nearly is. None comes twice."""
    peoples_items = defaultdict(list)
    for entry in table.entries.values():
        if entry.item.status != Status.PENDING or entry.row.sample.by_person:
            peoples_items[_question(entry.item, table)].append(entry.item)

    listed_ids = {hit.id for hit in hits}
    items = []
    for hit in hits:
        item = hit
        if hit.id not in table.entries:
            item = _nearest(hit, peoples_items[_question(hit, table)], listed_ids)
        listed_ids.add(item.id)
        items.append(item)
    return items


def _question(item: Item, table: Table) -> tuple[str, str]:
    video = table.real_path(item.path) if item.path else ""
    return video, normalize_query(item.query)


def _nearest(hit: Item, items: Sequence[Item], listed_ids: Collection[str]) -> Item:
    """Return the unlisted item that overlaps the hit most, or the hit if none does enough."""
    assert hit.span

    nearest = hit
    best_iou = 0.0
    for item in items:
        if item.id in listed_ids:
            continue

        # The person may have moved its edges, and a search can find either span again.
        for span in filter(None, (item.span, item.proposed)):
            overlap = iou(hit.span, span)
            if overlap >= _MIN_IOU and overlap > best_iou:
                nearest = item
                best_iou = overlap
    return nearest
