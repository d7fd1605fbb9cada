"""The checks that every request passes before it reaches a route.

Any page that the user has open can send requests to this machine, and on another address so can
anyone on the network. Neither may see footage, start work or change a label.
"""

import ipaddress
import secrets
import socket
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 128 * 1024  # the longest query that a label can have fits, even if it is escaped

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_RESPONSE_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    host: str = "127.0.0.1"  # the name or address that it was told to listen on
    token: str | None = None  # None if only this machine can reach it

    def answers_to(self, name: str) -> bool:
        """Return whether a request may call the server by this name.

        Another site can point its own name at this machine, and is then told apart by that name.
        """
        own_names = {"localhost", self.host.lower()}
        if self.token:
            machine = socket.gethostname().lower()
            own_names |= {machine, f"{machine}.local"}
        if name in own_names:
            return True

        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or self.token is not None


class Guard:
    """Wraps an ASGI app, refuses what may not reach it, and adds the security headers."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        request = Request(scope, receive)
        added_headers = dict(_RESPONSE_HEADERS)
        handler = self._app
        try:
            _check_host(request, self._access)
            _check_origin(request)
            if self._access.token:
                added_headers |= _check_token(request, self._access.token)

            # No route reads the body of a GET.
            if request.method not in ("GET", "HEAD"):
                receive = _replaying(await _read_body(request), receive)
        except HTTPException as refusal:
            handler = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
        except ClientDisconnect:
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(added_headers)
            await send(message)

        await handler(scope, receive, send_with_headers)


def _check_host(request: Request, access: Access) -> None:
    # The port is not compared, since a tunnel may forward another one.
    try:
        name = urlsplit("//" + request.headers.get("host", "")).hostname
    except ValueError:
        name = None

    if not name or not access.answers_to(name):
        raise HTTPException(
            HTTPStatus.FORBIDDEN,
            "The server does not answer to this name. "
            "Open the address that it printed, or start it with this name as --host.",
        )


def _check_origin(request: Request) -> None:
    """Refuse a request that a page of another site has made, even for a picture."""
    headers = request.headers

    # A link from elsewhere may open the page, which shows nothing to the site that holds the link.
    if request.method == "GET" and request.scope["path"] == "/" and "origin" not in headers:
        return

    own_origin = f"http://{headers['host']}"
    is_own = (
        headers.get("origin", own_origin) == own_origin
        and headers.get("referer", f"{own_origin}/").startswith(f"{own_origin}/")
        and headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    )
    if not is_own:
        raise HTTPException(
            HTTPStatus.FORBIDDEN, "Only the server's own page may ask this, and no other site."
        )


def _check_token(request: Request, token: str) -> dict[str, str]:
    """Refuse a request without the token. Return the header that lets a browser remember it."""
    # A browser shares its cookies among the ports of a machine, so each server names its own.
    port = request.headers["host"].rpartition(":")[2]
    cookie_name = f"video-opd-{port}" if port.isdecimal() else "video-opd"

    if _matches(request.query_params.get("token", ""), token):
        return {"Set-Cookie": f"{cookie_name}={token}; HttpOnly; SameSite=Lax; Path=/"}

    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    if _matches(bearer, token) or _matches(request.cookies.get(cookie_name, ""), token):
        return {}

    raise HTTPException(
        HTTPStatus.UNAUTHORIZED,
        "This server needs its token. Open the whole link that `video-opd serve` printed.",
        {"WWW-Authenticate": "Bearer"},
    )


def _matches(given: str, token: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), token.encode())


async def _read_body(request: Request) -> bytes:
    """Return the request's body, and refuse it once it is too large, whatever its headers say."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request has over {MAX_BODY_BYTES:,} bytes. Send one decision at a time.",
                {"Connection": "close"},
            )
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives the body again, since the guard has consumed it."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return replay
