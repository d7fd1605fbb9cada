"""A teacher behind a chat API, played on loopback by a server that reads the pictures it gets."""

import base64
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import helpers
import numpy as np
import pytest
from PIL import Image

from video_opd import train
from video_opd.demo.videos import COLOURS
from video_opd.utils.errors import UserError

PROBE_COUNT = 2  # the requests that a backend makes when it connects


class Request(NamedTuple):
    """What the server notes of a request."""

    route: str
    model: str
    authorization: str | None
    temperature: float
    answer_count: int


class ChatServer(ThreadingHTTPServer):
    """Answers a query that names a colour with the times at which a frame's centre has it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.settings = {"teacher": self.url, "teacher_model": "seer"}
        self.requests = []

        # A test can change these.
        self.fixed_reply = None
        self.max_answers = 8  # it refuses a request for more
        self.start_delay = 0.0  # seconds by which every span starts too late

    def answer(self, content):
        *video_parts, question = content
        colour = (0, 0, 0)
        for name, rgb in COLOURS.items():
            if name in question["text"]:
                colour = rgb
                break

        matching_times = []
        for time, centre in timed_centres(video_parts):
            if abs(centre - colour).max() < 40:
                matching_times.append(time)

        if not matching_times:
            return "I cannot see it."
        start = matching_times[0] + self.start_delay
        end = matching_times[-1] + 0.5
        return f"It happens in {start} - {end} seconds."


def timed_centres(video_parts):
    """Yield the time and the centre pixel of each picture that follows a time stamp."""
    time = None
    for part in video_parts:
        stamp = re.match(r"At (\S+) seconds", part.get("text", ""))
        if stamp:
            time = float(stamp[1])
        elif "image_url" in part and time is not None:
            _, text = part["image_url"]["url"].split(",")
            frame = np.array(Image.open(io.BytesIO(base64.b64decode(text))), int)
            yield time, frame[len(frame) // 2, len(frame) // 2]


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        authorization = self.headers["Authorization"]
        request = Request(self.path, body["model"], authorization, body["temperature"], body["n"])
        self.server.requests.append(request)

        text = self.server.answer(body["messages"][0]["content"])
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        # As some real servers do, it gives fewer answers than it is asked for.
        reply = self.server.fixed_reply or {"choices": [choice] * min(request.answer_count, 3)}

        content = json.dumps(reply).encode()
        self.send_response(400 if request.answer_count > self.server.max_answers else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with ChatServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def chat_session(chat, teacher_session, demo):
    """Return a function that connects to the chat API, and opens a session on the demo's video."""
    return lambda: teacher_session(demo.student, chat.url, demo.video, teacher_model="seer")


@pytest.fixture
def unlabelled_job(chat, demo, tmp_path):
    """Return the settings of a run on a video's 4 events, unlabelled, and on one that it lacks."""
    queries = [row["query"] for row in helpers.read_rows(demo.one)] + ["a cat"]
    rows = [{"video": str(demo.video), "query": query} for query in queries]
    data = helpers.write_rows(tmp_path / "unlabelled.jsonl", rows)
    return {"student": demo.student, "method": "mixed", "data": data, **chat.settings}


@pytest.fixture(scope="module")
def run_on_labels(demo, tmp_path_factory):
    """Return the folder of a run on the labels of those 4 queries."""
    out = tmp_path_factory.mktemp("labels") / "run"
    train(student=demo.student, method="sft", data=demo.one, out=out)
    return out


@pytest.mark.parametrize("max_answers", [1, 8])
def test_its_checked_spans_supervise_as_labels_would(
    max_answers, chat, unlabelled_job, run_on_labels, assert_same_weights, tmp_path
):
    chat.max_answers = max_answers

    check = train(**unlabelled_job, out=tmp_path / "run")["teacher_check"]

    assert check["passed"] == 4
    assert check["failed"] == {"no span": 1}
    assert_same_weights(tmp_path / "run", run_on_labels)


def test_a_second_run_pays_for_no_answer_again(chat, unlabelled_job, tmp_path):
    train(**unlabelled_job, out=tmp_path / "first")
    chat.requests.clear()

    train(**unlabelled_job, out=tmp_path / "second", seed=1)

    assert len(chat.requests) == PROBE_COUNT


def test_it_is_sent_its_own_key_and_never_the_one_for_vllm(chat, chat_session, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", "for-chat")
    monkeypatch.setenv("VLLM_API_KEY", "for-vllm")

    chat_session().answer(["the red square"])

    assert {request.authorization for request in chat.requests} == {"Bearer for-chat"}
    assert {request.route for request in chat.requests} == {"/v1/chat/completions"}
    assert {request.model for request in chat.requests} == {"seer"}


def test_a_seed_of_none_asks_for_a_greedy_answer_among_sampled_ones(chat, chat_session):
    completions = chat_session().answer(["the red square"] * 4, 0.7, [None, "a", "b", "c"])

    requests = chat.requests[PROBE_COUNT:]
    counts = sorted((request.temperature, request.answer_count) for request in requests)
    assert counts == [(0, 1), (0.7, 3)]
    assert len(completions) == 4


def test_the_labels_correct_its_late_starts(chat, demo, tmp_path):
    chat.start_delay = 0.25
    rows = helpers.read_rows(demo.test)
    labelled_rows = rows[:4]
    other_rows = rows[4:8]
    unlabelled_rows = [{"video": row["video"], "query": row["query"]} for row in other_rows]

    summary = train(
        student=demo.student,
        method="mixed",
        data=helpers.write_rows(tmp_path / "a.jsonl", labelled_rows + unlabelled_rows),
        videos=demo.folder,
        teacher_check="none",
        out=tmp_path / "run",
        **chat.settings,
    )

    (teacher_report,) = summary["teacher_check"]["vetting"]["teachers"]
    assert teacher_report["offsets"] == {"start": -0.25, "end": 0}

    verdicts = json.loads((tmp_path / "run" / "teacher-check.json").read_text())["verdicts"]
    teacher_spans = [spans[0] for _, _, spans in verdicts.values() if spans]
    assert teacher_spans == [[row["start"], row["end"]] for row in other_rows]


def test_a_method_that_needs_token_scores_is_refused(chat, demo, tmp_path):
    with pytest.raises(UserError, match="only its spans"):
        train(student=demo.student, data=demo.one, method="op-rkd", out=tmp_path, **chat.settings)


@pytest.mark.parametrize("reply", [{"hello": 1}, {"choices": []}])
def test_a_server_that_is_no_chat_api_is_refused(reply, chat, demo, tmp_path):
    chat.fixed_reply = reply

    with pytest.raises(UserError, match="no chat completion"):
        train(student=demo.student, data=demo.one, out=tmp_path, **chat.settings)
