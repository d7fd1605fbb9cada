"""Running the server until it is stopped, while its models load."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from socket import socket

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

        with suppress(KeyboardInterrupt):
            _serve_in_a_thread(server, listener, workspace)

    if workspace.review.path.exists():
        log.info("To train on the decisions, run: %s", workspace.train_command)


def _serve_in_a_thread(server: uvicorn.Server, listener: socket, workspace: Workspace) -> None:
    """Load the models while the server runs, and stop it when this thread is interrupted."""
    # In a notebook, this thread runs an event loop already, and so cannot run the server's.
    with ThreadPoolExecutor(1, thread_name_prefix="server") as pool:
        serving = pool.submit(server.run, [listener])
        try:
            workspace.load_models()
            serving.result()
        finally:
            server.should_exit = True
