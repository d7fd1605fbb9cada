"""A chat API on loopback, which reads the pictures that it gets."""

import base64
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
from PIL import Image

from video_opd.demo.videos import COLOURS

TOKENS_PER_PICTURE = 100


class Request(NamedTuple):
    """What the server notes of a request."""

    route: str
    authorization: str | None
    body: dict

    @property
    def parts(self):
        return self.body["messages"][-1]["content"]

    @property
    def picture_count(self):
        return sum("image_url" in part for part in self.parts)

    @property
    def is_probe(self):
        return "black" in self.parts[-1]["text"]


def completion(content, finish_reason="stop"):
    """Return a reply with one answer."""
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def error(message, **fields):
    """Return a reply that reports an error as OpenAI does."""
    return {"error": {"message": message, **fields}}


class ChatServer(ThreadingHTTPServer):
    """Answers a query that names a colour with the times at which a frame's centre has it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/v1"
        self.settings = {"teacher": self.url, "teacher_model": "seer"}
        self.requests = []  # the posts
        self.authorizations = set()  # of the posts and the gets

        # A test can change these.
        self.override = lambda request: None  # may return a status and a reply
        self.pages = {}  # the reply to a get, by its route
        self.redirect_to = None
        self.context_pictures = 1000  # it silently drops any more
        self.start_delay = 0.0  # seconds by which every span starts too late

        threading.Thread(target=self.serve_forever, args=[0.001], daemon=True).start()

    @property
    def footage_requests(self):
        return [request for request in self.requests if not request.is_probe]

    def reply(self, request):
        (choice,) = completion(self.answer(request.parts))["choices"]
        picture_count = min(request.picture_count, self.context_pictures)
        usage = {"prompt_tokens": 30 + TOKENS_PER_PICTURE * picture_count}
        # As some real servers do, it gives fewer answers than it is asked for.
        return 200, {"choices": [choice] * min(request.body.get("n", 1), 3), "usage": usage}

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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in self.server.pages:
            self._send(200, self.server.pages[self.path])
        else:
            self._send(401, error("You did not provide an API key."))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, self.headers["Authorization"], body)
        self.server.requests.append(request)
        self._send(*self.server.override(request) or self.server.reply(request))

    def log_message(self, *_):
        pass

    def _send(self, status, reply):
        self.server.authorizations.add(self.headers["Authorization"])
        content = json.dumps(reply).encode()

        self.send_response(307 if self.server.redirect_to else status)
        if self.server.redirect_to:
            self.send_header("Location", self.server.redirect_to + self.path)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
