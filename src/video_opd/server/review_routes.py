"""The routes that list items and save decisions. Each answers only once its decision is saved."""

from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from video_opd.grounding.spans import Span
from video_opd.review.items import Item, Moment
from video_opd.server.records import (
    AcceptBody,
    AddBody,
    DecisionBody,
    ItemPage,
    ItemRecord,
    MomentBody,
    Outcome,
    StatusRecord,
    TabBody,
)
from video_opd.server.workspace import CurrentWorkspace, Workspace

MAX_PAGE_SIZE = 200
_MAX_OFFSET = 10**9

router = APIRouter(prefix="/api")


@router.get("/status")
async def status(workspace: CurrentWorkspace) -> StatusRecord:
    """Say what the server offers, and how far the review has come."""
    search: Literal["off", "loading", "ready"] = "off"
    if workspace.index:
        search = "ready" if workspace.models_loaded.is_set() else "loading"

    return StatusRecord(
        search=search,
        has_labels=workspace.has_labels,
        counts=await workspace.decisions.run(workspace.review.counts),
        saved_file=str(workspace.saved_file),
        train_command=workspace.train_command,
    )


@router.get("/items")
async def items(
    workspace: CurrentWorkspace,
    *,
    offset: Annotated[int, Query(ge=0, le=_MAX_OFFSET)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 50,
    pending_only: bool = False,
) -> ItemPage:
    """Return a page of the items, least confident first."""

    def read_page() -> ItemPage:
        page = workspace.review.items(offset, limit, pending_only=pending_only)
        records = [ItemRecord.of(item, workspace.catalog) for item in page]

        counts = workspace.review.counts()
        total = counts.pending
        if not pending_only:
            total += counts.accepted + counts.rejected
        return ItemPage(items=records, total=total)

    return await workspace.decisions.run(read_page)


@router.post("/accept")
async def accept(workspace: CurrentWorkspace, body: AcceptBody) -> Outcome:
    """Say that the query happens in the item's span, or in the corrected one."""
    target = _target_of(body, workspace)
    span = Span(*body.span) if body.span else None
    return await _save(
        lambda: workspace.review.accept(target, body.version, span, tab=body.tab), workspace
    )


@router.post("/reject")
async def reject(workspace: CurrentWorkspace, body: DecisionBody) -> Outcome:
    """Say that the query does not happen in the item's span."""
    target = _target_of(body, workspace)
    return await _save(
        lambda: workspace.review.reject(target, body.version, tab=body.tab), workspace
    )


@router.post("/add")
async def add(workspace: CurrentWorkspace, body: AddBody) -> Outcome:
    """Add an accepted span."""
    moment = _moment_of(body, workspace)
    return await _save(lambda: workspace.review.add(moment, tab=body.tab), workspace)


@router.post("/undo")
async def undo(workspace: CurrentWorkspace, body: TabBody) -> Outcome:
    """Take back the tab's last decision."""
    return await _save(lambda: workspace.review.undo(tab=body.tab), workspace)


@router.post("/undo-item")
async def undo_item(workspace: CurrentWorkspace, body: DecisionBody) -> Outcome:
    """Take back the last decision on one item, whoever made it."""
    target = _target_of(body, workspace)
    return await _save(lambda: workspace.review.undo_item(target, body.version), workspace)


async def _save(decide: Callable[[], Item | None], workspace: Workspace) -> Outcome:
    """Make a decision in its turn, even if the tab is closed meanwhile."""

    def decide_and_count() -> Outcome:
        item = decide()
        record = ItemRecord.of(item, workspace.catalog) if item else None
        return Outcome(item=record, counts=workspace.review.counts())

    return await workspace.decisions.run(decide_and_count)


def _target_of(body: DecisionBody, workspace: Workspace) -> str | Moment:
    if isinstance(body.item, str):
        return body.item
    return _moment_of(body.item, workspace)


def _moment_of(body: MomentBody, workspace: Workspace) -> Moment:
    video = workspace.catalog.video(body.video)
    return Moment(video.path, body.query, Span(*body.span))
