"""The web app: its routes, its page, and how its errors are told."""

from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from video_opd.review.items import Conflict
from video_opd.server import media_routes, review_routes, search_routes
from video_opd.server.guards import Access, Guard
from video_opd.server.records import ItemRecord
from video_opd.server.workspace import Workspace
from video_opd.utils.errors import UserError, printable
from video_opd.version import VERSION

_STATIC_FOLDER = Path(__file__).parent / "static"
_MAX_PROBLEMS_TOLD = 3


def make_app(workspace: Workspace, access: Access) -> ASGIApp:
    """Return the app, behind its guard."""
    # FastAPI's pages of documentation load their scripts from another site.
    app = FastAPI(title="video-opd", version=VERSION, docs_url=None, redoc_url=None)
    app.state.workspace = workspace

    app.include_router(search_routes.router)
    app.include_router(review_routes.router)
    app.include_router(media_routes.router)
    app.get("/", include_in_schema=False)(_page)
    app.mount("/static", StaticFiles(directory=_STATIC_FOLDER))

    app.exception_handler(Conflict)(_tell_conflict)
    app.exception_handler(UserError)(_tell_mistake)
    app.exception_handler(OSError)(_tell_disk_error)
    app.exception_handler(RequestValidationError)(_tell_invalid_request)
    return Guard(app, access)


async def _page() -> FileResponse:
    return FileResponse(_STATIC_FOLDER / "index.html")


async def _tell_conflict(request: Request, conflict: Conflict) -> JSONResponse:
    record = ItemRecord.of(conflict.item, request.app.state.workspace.catalog)
    content = {"detail": str(conflict), "item": record.model_dump(mode="json")}
    return JSONResponse(content, HTTPStatus.CONFLICT)


async def _tell_mistake(_request: Request, error: UserError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, HTTPStatus.BAD_REQUEST)


async def _tell_disk_error(_request: Request, error: OSError) -> JSONResponse:
    return JSONResponse({"detail": printable(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)


async def _tell_invalid_request(_request: Request, error: RequestValidationError) -> JSONResponse:
    """Name the faulty fields. FastAPI would repeat their values, which may not even be JSON."""
    sentences = []
    for problem in error.errors()[:_MAX_PROBLEMS_TOLD]:
        field = ".".join(str(part) for part in problem["loc"][1:]) or "The body"
        sentences.append(f"{field}: {problem['msg']}.")

    detail = printable(" ".join(sentences))
    return JSONResponse({"detail": detail}, HTTPStatus.UNPROCESSABLE_ENTITY)
