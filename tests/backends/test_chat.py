"""A teacher behind a chat API, played on loopback by a server that looks at the pictures it is sent."""

import base64
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import helpers
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import weights

from video_opd import train
from video_opd.demo.videos import COLOURS
from video_opd.utils.errors import UserError


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body["model"], self.headers["Authorization"]))
        *frames, question = body["messages"][0]["content"]
        times = [
            float(t)
            for part in frames
            for t in re.findall(r"At (\S+) seconds", part.get("text", ""))
        ]
        urls = (part["image_url"]["url"].split(",")[1] for part in frames if "image_url" in part)
        centres = [np.array(Image.open(io.BytesIO(base64.b64decode(url))), int) for url in urls]
        colour = next((rgb for name, rgb in COLOURS.items() if name in question["text"]), (0, 0, 0))
        shown = [
            t
            for t, c in zip(times, centres, strict=False)
            if abs(c[len(c) // 2, len(c) // 2] - colour).max() < 40
        ]
        text = (
            f"It happens in {shown[0] + self.server.delay} - {shown[-1] + 0.5} seconds."
            if shown
            else "I cannot see it."
        )
        choices = [{"message": {"content": text}, "finish_reason": "stop"}] * min(body["n"], 3)
        data = json.dumps(self.server.reply or {"choices": choices}).encode()
        self.send_response(400 if body["n"] > self.server.most else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        server.seen, server.reply, server.most = [], None, 8
        server.delay = 0.0  # of every start
        server.settings = {
            "teacher": f"http://127.0.0.1:{server.server_port}/v1",
            "teacher_model": "seer",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("most_answers", [1, 8])
def test_its_checked_spans_teach_as_labels_would_and_are_paid_for_once(
    most_answers, chat, demo, tmp_path, monkeypatch
):
    chat.most = most_answers
    monkeypatch.setenv("TEACHER_API_KEY", "ours")
    monkeypatch.setenv("VLLM_API_KEY", "another server's")
    rows = [
        {"video": str(demo.video), "query": query}
        for query in [*(r["query"] for r in helpers.read_rows(demo.one)), "a cat"]
    ]
    job = {
        "student": demo.student,
        "method": "mixed",
        "data": helpers.write_rows(tmp_path / "a.jsonl", rows),
    }
    check = train(**job, **chat.settings, out=tmp_path / "chat")["teacher_check"]
    assert (check["passed"], check["failed"]) == (4, {"no span": 1})
    assert set(chat.seen) == {("/v1/chat/completions", "seer", "Bearer ours")}
    train(student=demo.student, method="sft", data=demo.one, out=tmp_path / "labels")
    torch.testing.assert_close(
        *(weights(tmp_path / name / "model") for name in ("chat", "labels")), atol=0, rtol=0
    )
    chat.seen.clear()
    train(**job, **chat.settings, out=tmp_path / "again", seed=1)
    assert len(chat.seen) == 2  # the probes


def test_the_labels_correct_its_late_starts(chat, demo, tmp_path):
    chat.delay = 0.25
    rows = helpers.read_rows(demo.test)
    unlabelled = [{"video": row["video"], "query": row["query"]} for row in rows[4:8]]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows[:4] + unlabelled)
    job = {
        "student": demo.student,
        "method": "mixed",
        "data": data,
        "videos": demo.folder,
        "teacher_check": "none",
    }
    check = train(**job, **chat.settings, out=tmp_path / "run")["teacher_check"]

    verdicts = json.loads((tmp_path / "run" / "teacher-check.json").read_text())["verdicts"]
    taught = [guess[0] for _, _, guess in verdicts.values() if guess]
    assert check["vetting"]["teachers"][0]["offsets"] == {"start": -0.25, "end": 0}
    assert taught == [[row["start"], row["end"]] for row in rows[4:8]]


def test_what_it_cannot_do_is_refused_at_the_start(chat, demo, tmp_path):
    job = {"student": demo.student, "data": demo.one, "out": tmp_path, **chat.settings}
    with pytest.raises(UserError, match="only its spans"):
        train(**job, method="op-rkd")
    chat.reply = {"hello": 1}
    with pytest.raises(UserError, match="no chat completion"):
        train(**job)
