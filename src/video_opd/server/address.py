"""Opening the server's port, and deciding who may use it."""

import errno
import ipaddress
import os
import re
import secrets
import socket

from video_opd.server.guards import Access
from video_opd.utils.errors import UserError, first_line

_MAX_PORT = 65535
_TOKEN_VARIABLE = "VIDEO_OPD_TOKEN"

# Such a token can stand in a link and in a cookie as it is, and is too long to be guessed.
_TOKEN = re.compile(r"[A-Za-z0-9_-]{16,200}")


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on the address. Port 0 is any free port."""
    if not 0 <= port <= _MAX_PORT:
        raise UserError(f"There is no port {port}. Give a --port from 0 to {_MAX_PORT}.")
    # To a socket, an empty host is every address. An unset shell variable must not open those.
    if not host:
        raise UserError("--host is empty. Leave it out to serve only this machine.")

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use, perhaps by another `video-opd serve`. "
                "Stop that program, or give another --port."
            ) from None
        raise UserError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. "
            "Give a --host that is an address of this machine, and a --port above 1023."
        ) from None


def access_for(host: str, bound_address: str) -> Access:
    """Return who may use a server, from the address that its `host` turned out to be."""
    token = os.environ.get(_TOKEN_VARIABLE) or None
    if token and not _TOKEN.fullmatch(token):
        raise UserError(
            f"{_TOKEN_VARIABLE} must be 16 to 200 letters, digits, - or _. Change it, or unset it."
        )

    if not token and not ipaddress.ip_address(bound_address).is_loopback:
        token = secrets.token_urlsafe()
    return Access(host, token)


def link_to(access: Access, port: int) -> str:
    """Return the link that opens the page."""
    host = access.host
    if host in ("0.0.0.0", "::"):  # which stand for all addresses, and cannot be opened
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"

    link = f"http://{host}:{port}/"
    if access.token:
        return f"{link}?token={access.token}"
    return link
