"""Footage, labels and servers for the tests. Every server listens on the loopback interface."""

import multiprocessing
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import helpers
import httpx
import numpy as np
import uvicorn

from video_opd.cli import main
from video_opd.demo.videos import COLOURS
from video_opd.retrieval.hits import Hit
from video_opd.server.address import listen

RATE = 10
SECONDS = 20
SIDE = 96
BAR_HEIGHT = 8  # of the strip that shows the frame's number
EVENTS = [("red", 4, 8), ("blue", 10, 12), ("red", 14, 17)]
RED = "the red square"


def _draw(index, _size):
    """Return a frame that shows its number along the top, and a square if one is due."""
    frame = np.full((SIDE, SIDE, 3), 30, np.uint8)
    frame[:BAR_HEIGHT] = helpers.numbered(index, (SIDE, 2 * BAR_HEIGHT))[:BAR_HEIGHT]
    for colour, start, end in EVENTS:
        if start * RATE <= index < end * RATE:
            frame[20:86, 15:81] = COLOURS[colour]
    return frame


def write_recording(path):
    """Write footage that no browser plays: HEVC in a transport stream whose clock begins at 100."""
    times = 100 + np.arange(SECONDS * RATE) / RATE
    options = {"preset": "ultrafast", "x265-params": "log-level=none:keyint=20:pools=none"}
    return helpers.write_clip(path, times, (SIDE, SIDE), _draw, "libx265", RATE, options)


def label_row(video, start, end, confidence, query=RED):
    row = {"video": str(video), "query": query, "start": start, "end": end}
    return row | {"confidence": confidence, "labelled_by": "model:m"}


class ScriptedIndex:
    """Finds the red squares of one recording. A test can hold up its loading and its searches."""

    def __init__(self, video):
        self.videos = [video]
        self.message = None
        self.queries = []
        self.may_load = threading.Event()
        self.may_answer = threading.Event()
        self.may_load.set()
        self.may_answer.set()

    def load(self):
        self.may_load.wait()

    def changes(self):
        return SimpleNamespace(message=self.message)

    def search(self, query, top, labels):
        self.queries.append(query)
        self.may_answer.wait()
        if "red" not in query:
            return []

        video = str(self.videos[0])
        best = Hit(query, video, 4.0, 8.0, 0.9, 6.0, SECONDS, None)
        second = Hit(query, video, 14.0, 17.0, 0.8, 15.0, SECONDS, None)
        return [best, second][:top]


@contextmanager
def in_thread(app, port=0):
    """Serve an app from this process, and yield its address."""
    with listen("127.0.0.1", port) as listener:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def in_fork(port, *flags):
    """Run `video-opd serve` until its models are loaded, and yield its link. It ends with SIGKILL.

    A fork need not import torch again, which takes longer than all the rest.
    """
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    command = ["serve", "--port", str(port), *map(str, flags)]
    process = context.Process(target=_run_on_one_thread, args=(command,))
    process.start()

    link = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=link, trust_env=False) as client:
            while not _is_ready(client):
                assert process.is_alive()
                time.sleep(0.2)
        yield link
    finally:
        process.kill()
        process.join()


def _run_on_one_thread(command):
    import torch

    # The parent's pool of threads does not exist in a fork.
    torch.set_num_threads(1)
    main(command)


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/api/status").json()["search"] == "ready"
    return False


@contextmanager
def in_process(*flags):
    """Run `video-opd serve`, and yield the process with its `link`. It ends with SIGKILL."""
    command = [sys.executable, "-m", "video_opd", "serve", *map(str, flags)]

    # Tests that run in a shell's background ignore Ctrl-C, and the server would inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as process:
        try:
            output = ""
            while "Ctrl-C" not in output:
                line = process.stderr.readline()
                assert line, output
                output += line

            process.link = re.search(r"Open (\S+)", output)[1]
            yield process
        finally:
            process.kill()
