"""The routes that show the videos."""

import re
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response

from video_opd.server import media
from video_opd.server.records import MAX_SECONDS, VideoRecord
from video_opd.server.workspace import CurrentWorkspace

# This is "bytes=FIRST-", "bytes=FIRST-LAST" or "bytes=-COUNT". HTTP lets a server ignore the rest.
_BYTE_RANGE = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))")

router = APIRouter(prefix="/api/videos/{video_id}")


@router.get("")
async def video(workspace: CurrentWorkspace, request: Request, video_id: str) -> VideoRecord:
    """Return a video's true length, and the length of its segments."""
    duration = await workspace.playback.run(
        lambda: media.duration(workspace.catalog.footage(video_id)), wanted_by=request
    )
    return VideoRecord(duration=duration, segment_seconds=media.SEGMENT_SECONDS)


@router.get("/thumbnail", response_class=Response)
async def thumbnail(
    workspace: CurrentWorkspace,
    request: Request,
    video_id: str,
    time: Annotated[float, Query(ge=0, le=MAX_SECONDS, allow_inf_nan=False)] = 0,
) -> Response:
    """Return the frame that is on screen at a time, as a small JPEG."""
    content = await workspace.thumbnails.run(
        lambda: media.thumbnail(workspace.catalog.footage(video_id), time), wanted_by=request
    )
    return Response(content, media_type="image/jpeg")


@router.get("/segments/{number}", response_class=Response)
async def segment(
    workspace: CurrentWorkspace,
    request: Request,
    video_id: str,
    number: Annotated[int, Path(ge=0, le=MAX_SECONDS)],
) -> Response:
    """Return the footage from `number * segment_seconds` on, as one segment of H.264 in MP4."""
    content = await workspace.playback.run(
        lambda: media.segment(workspace.catalog.footage(video_id), number), wanted_by=request
    )
    return _ranged_response(content, request.headers.get("range", ""))


def _ranged_response(content: bytes, range_header: str) -> Response:
    """Return the bytes that the header asks for. Starlette does this only for files on disk."""
    headers = {"Accept-Ranges": "bytes"}
    match = _BYTE_RANGE.fullmatch(range_header)
    if not match:
        return Response(content, HTTPStatus.OK, headers, "video/mp4")

    first_text, last_text, count_text = match.groups()
    size = len(content)
    last = size - 1
    if last_text:
        last = min(last, int(last_text))
    first = int(first_text) if first_text else max(0, size - int(count_text))

    if first > last:
        raise HTTPException(
            HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
            f"The segment has {size:,} bytes.",
            {"Content-Range": f"bytes */{size}"},
        )
    headers["Content-Range"] = f"bytes {first}-{last}/{size}"
    return Response(content[first : last + 1], HTTPStatus.PARTIAL_CONTENT, headers, "video/mp4")
