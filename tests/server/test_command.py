"""`serve` refuses a mistake with a remedy, and ends cleanly."""

import asyncio
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from fastapi import HTTPException
from server import servers

from video_opd.server import workspace
from video_opd.server.work_queue import WorkQueue
from video_opd.utils.errors import UserError


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "Give --index"),
        (["--labels", "labels.jsonl", "--model", "."], "needs --index"),
        (["--index", "absent"], "video-opd index"),
        (["--index", "absent", "--videos", "."], "give --labels"),
        (["--labels", "absent.jsonl"], "absent.jsonl"),
        (["--labels", "labels.jsonl", "--out", "labels.jsonl"], "--out"),
        (["--labels", "labels.jsonl", "--port", "70000"], "Give a --port"),
        (["--labels", "labels.jsonl", "--host", ""], "--host is empty"),
        (["--labels", "labels.jsonl", "--fps", "0"], "greater than 0"),
    ],
    ids=str,
)
def test_a_mistake_exits_2_with_its_remedy(flags, remedy, cli, labels, monkeypatch):
    monkeypatch.chdir(labels.parent)
    done = cli("serve", *flags)

    assert done.code == 2
    assert remedy in done.err


def test_a_busy_port_exits_2_and_names_the_flag(cli, labels):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        done = cli("serve", "--labels", labels, "--port", other_program.getsockname()[1])

    assert done.code == 2
    assert "another --port" in done.err


def test_a_short_token_is_refused(cli, labels, monkeypatch):
    monkeypatch.setenv("VIDEO_OPD_TOKEN", "1234")
    assert "VIDEO_OPD_TOKEN must be" in cli("serve", "--labels", labels, "--port", 0).err


def test_a_model_that_fails_to_load_stops_the_server(cli, index, tmp_path, monkeypatch):
    def fail():
        raise UserError("The model is too large.")

    index.load = fail
    monkeypatch.setattr(workspace, "Index", lambda *_: index)
    done = cli("serve", "--index", tmp_path, "--out", tmp_path / "out.jsonl", "--port", 0)

    assert done.code == 2
    assert "too large" in done.err


def test_a_request_that_a_stop_cuts_short_is_answered_without_a_traceback():
    release = threading.Event()

    async def stop_during_work():
        request = asyncio.create_task(WorkQueue(workers=1).run(release.wait))
        await asyncio.sleep(0)
        request.cancel()
        await request

    # Playwright may have left its event loop running in this thread.
    with ThreadPoolExecutor(1) as pool, pytest.raises(HTTPException, match="has stopped"):
        pool.submit(asyncio.run, stop_during_work()).result()
    release.set()


@pytest.mark.slow
def test_labels_are_reviewed_without_torch_and_ctrl_c_names_the_next_command(labels):
    with servers.in_process("--labels", labels, "--port", 0) as server:
        with httpx.Client(base_url=server.link, trust_env=False) as client:
            item = client.get("api/items").json()["items"][0]
            client.get(f"api/videos/{item['video']}/segments/0").raise_for_status()
            client.post("api/accept", json={"item": item["id"], "version": 0}).raise_for_status()

        libraries = [Path(part.path).name for part in psutil.Process(server.pid).memory_maps()]
        server.send_signal(signal.SIGINT)
        last_words = server.stderr.read()
        exit_code = server.wait()

    assert server.link.startswith("http://127.0.0.1:")
    assert not any(name.startswith("libtorch") for name in libraries)
    assert exit_code == 0
    assert "video-opd train" in last_words
