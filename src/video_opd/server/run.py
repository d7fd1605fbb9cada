"""Running the server until it is stopped, while its models load."""

import logging
import threading
from contextlib import suppress

import uvicorn

from video_opd.server.address import access_for, link_to, listen
from video_opd.server.app import make_app
from video_opd.server.workspace import Workspace
from video_opd.utils.errors import printable
from video_opd.utils.progress import console

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 2  # for the requests that are under way at Ctrl-C


def run_server(workspace: Workspace, host: str, port: int) -> None:
    """Serve until Ctrl-C. If the models cannot be loaded, stop and raise their error."""
    with listen(host, port) as listener:
        bound_address, bound_port, *_ = listener.getsockname()
        access = access_for(host, bound_address)
        config = uvicorn.Config(
            make_app(workspace, access),
            http="h11",  # which limits the size of the headers
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,  # which would hold the token
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = uvicorn.Server(config)

        # This is no log message, since a program that calls `serve` may show none.
        console.print(f"Open {link_to(access, bound_port)} in a browser. Ctrl-C stops the server.")
        console.print(printable(f"Decisions are saved in {workspace.review.path}"))

        loading_errors: list[Exception] = []
        threading.Thread(
            target=_load_models, args=(workspace, server, loading_errors), daemon=True
        ).start()

        with suppress(KeyboardInterrupt):
            server.run([listener])

    if loading_errors:
        raise loading_errors[0]
    if workspace.review.path.exists():
        log.info("To train on the decisions, run: %s", workspace.train_command)


def _load_models(workspace: Workspace, server: uvicorn.Server, errors: list[Exception]) -> None:
    try:
        workspace.load_models()
    except Exception as error:
        errors.append(error)
        server.should_exit = True
