"""The routes that ask the index."""

from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from video_opd.retrieval.hits import Hit
from video_opd.retrieval.index import Index
from video_opd.review.items import Item, Moment
from video_opd.server.records import ChangesRecord, HitRecord, MomentBody
from video_opd.server.workspace import CurrentWorkspace, Workspace

MAX_SEARCH_CHARACTERS = 1000
MAX_TOP = 100

router = APIRouter(prefix="/api")


@router.get("/search")
async def search(
    workspace: CurrentWorkspace,
    request: Request,
    query: Annotated[str, Query(min_length=1, max_length=MAX_SEARCH_CHARACTERS)],
    top: Annotated[int, Query(ge=1, le=MAX_TOP)] = 10,
) -> list[HitRecord]:
    """Return the archive's best moments for a query, best first. It learns from the review."""
    index = _index_of(workspace)

    def find_hits() -> list[HitRecord]:
        workspace.models_loaded.wait()
        hits = index.search(query, top=top, labels=workspace.review.samples)
        moments = [Moment(Path(hit.video), hit.query, hit.span) for hit in hits]
        items = workspace.review.items_of(moments)
        return [_record_of(hit, item, workspace) for hit, item in zip(hits, items, strict=True)]

    return await workspace.searches.run(find_hits, wanted_by=request)


@router.get("/changes")
async def changes(workspace: CurrentWorkspace, request: Request) -> ChangesRecord:
    """Say whether videos have changed since they were indexed. This looks at every file."""
    index = _index_of(workspace)
    index_changes = await workspace.thumbnails.run(index.changes, wanted_by=request)
    return ChangesRecord(message=index_changes.message)


def _index_of(workspace: Workspace) -> Index:
    if not workspace.index:
        raise HTTPException(
            HTTPStatus.NOT_FOUND, "There is no index to search. Start the server with --index."
        )
    return workspace.index


def _record_of(hit: Hit, item: Item, workspace: Workspace) -> HitRecord:
    # A hit is in the review only while it is decided, so its id would not always name it.
    name: MomentBody | str = item.id
    if item.proposed:
        video_id = workspace.catalog.admit(Path(hit.video))
        name = MomentBody(video=video_id, query=hit.query, span=item.proposed)

    # The thumbnail must show the span as the person has left it.
    start, end = item.span or hit.span
    best_time = hit.best_time if start <= hit.best_time <= end else (start + end) / 2

    return HitRecord.of(
        item,
        workspace.catalog,
        hit=name,
        score=hit.score,
        best_time=best_time,
        confidence=hit.confidence,
        is_learned=hit.is_learned,
    )
