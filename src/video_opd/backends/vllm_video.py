"""The requests about one video on a vLLM server, which is given our frames and their true times.

Three of vLLM's routes are used:

- *chat* takes text. Only it can name a video that the server has already, and not send it again.
- *render* takes the same request, and returns the prompt's token ids and the video's tensors.
- *generate* takes token ids, which scoring needs. The video's tensors go with every request.

Both chat and generate find the video's keys and values in the server's prefix cache.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

from video_opd.backends.server import Server
from video_opd.backends.server_errors import Refusal
from video_opd.models.files import ModelFiles
from video_opd.processing.chat_template import system_messages
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.utils.data_urls import png_base64
from video_opd.utils.files import JsonObject
from video_opd.video.decoding import Video

_CHAT_ROUTE = "/v1/chat/completions"
_RENDER_ROUTE = "/v1/chat/completions/render"
_GENERATE_ROUTE = "/inference/v1/generate"


@dataclass(frozen=True)
class Endpoint:
    """A served model, with the files and the vocabulary by which we read its tokens."""

    server: Server
    files: ModelFiles
    vocabulary: Vocabulary
    request_pool: ThreadPoolExecutor
    drops_cut_answers: bool

    @property
    def prompt_builder(self) -> PromptBuilder:
        """How the model's prompts are made."""
        return self.files.prompt_builder


class ServedVideo:
    """A video that the server has read by the time this is made. Threads can share one.

    With `for_scoring` it is sent by the route that scores, and otherwise by the route that answers.
    """

    def __init__(self, endpoint: Endpoint, video: Video, *, for_scoring: bool) -> None:
        self._endpoint = endpoint
        self._server = endpoint.server

        # vLLM's name for a list of pictures is video/jpeg, whatever their format.
        frames, timing = endpoint.prompt_builder.timed_frames(video)
        self._url = "data:video/jpeg;base64," + ",".join(map(png_base64, frames))
        self._uuid = hashlib.sha256(self._url.encode()).hexdigest()

        # Left to itself, the server would keep only 32 frames, resize them, and take them to be
        # one second apart.
        self._frame_options = {
            "media_io_kwargs": {"video": {"num_frames": -1, **timing}},
            "mm_processor_kwargs": {"do_resize": False},
        }

        self._features_json = b""  # the video's tensors, once they have been rendered
        self._render_lock = Lock()

        with self._server.parsing_replies():
            if for_scoring:
                prompt = self._render()
            else:
                prompt = self._send_video(_CHAT_ROUTE)["prompt_token_ids"]

            # The server's tokens up to the end of the video.
            self.prefix = _prefix_of(prompt, endpoint.files)

            # Rendering does not run the model, so this is what fills the prefix cache.
            if for_scoring:
                self.generate(prompt[len(self.prefix) :], {"max_tokens": 1})

    def chat(self, text: str, sampling: JsonObject) -> JsonObject:
        """Return the reply to a prompt, sending the frames only if the server lacks them."""
        # The server refuses if it has dropped the video, or keeps no videos.
        with suppress(Refusal):
            reply = self._send_message(_CHAT_ROUTE, text, sampling, with_frames=False)
            if reply:
                return reply
        return self._send_message(_CHAT_ROUTE, text, sampling, with_frames=True)

    def generate(self, tokens: list[int], sampling: JsonObject) -> JsonObject:
        """Return the reply to the prefix followed by exactly these tokens."""
        with self._render_lock:
            if not self._features_json:
                self._render()

        body = {
            "model": self._server.card.id,
            "token_ids": self.prefix + tokens,
            "return_token_ids": True,
            # By default, a request for the prompt's log-probabilities bypasses the prefix cache.
            "sampling_params": {
                "detokenize": False,
                "skip_reading_prefix_cache": False,
                **sampling,
            },
        }

        # The features are megabytes, so they are serialised once and spliced into each body.
        other_fields = json.dumps(body).encode().removeprefix(b"{")
        spliced_body = b'{"features": %s, %s' % (self._features_json, other_fields)
        return self._server.ask(_GENERATE_ROUTE, spliced_body)

    def _render(self) -> list[int]:
        """Fetch and keep the video's tensors, and return the token ids of a prompt about it."""
        reply = self._send_video(_RENDER_ROUTE)

        # They are kept whole, since their hash alone would crash a server with no cache for them.
        self._features_json = json.dumps(reply["features"]).encode()
        return reply["token_ids"]

    def _send_video(self, route: str) -> JsonObject:
        """Send the frames with the shortest of prompts, whose answer does not matter."""
        return self._send_message(route, "x", {"max_tokens": 1}, with_frames=True)

    def _send_message(
        self, route: str, text: str, sampling: JsonObject, *, with_frames: bool
    ) -> JsonObject:
        """Send a chat message of the video and a text. The uuid alone can stand for the frames."""
        video_url = {"url": self._url} if with_frames else None
        video_part = {"type": "video_url", "video_url": video_url, "uuid": self._uuid}
        text_part = {"type": "text", "text": text}

        prompt_builder = self._endpoint.prompt_builder
        messages = system_messages(prompt_builder.spec.system_prompt)
        messages.append({"role": "user", "content": [video_part, text_part]})

        body = {
            "model": self._server.card.id,
            "messages": messages,
            "chat_template_kwargs": prompt_builder.chat_switches,
            "return_token_ids": True,
            **self._frame_options,
            **sampling,
        }
        return self._server.ask(route, json.dumps(body).encode())


def _prefix_of(prompt: list[int], files: ModelFiles) -> list[int]:
    """Return a prompt up to its last visual token, with the control tokens that close the video."""
    visual_tokens = files.token_ids("video", "image")
    control_tokens = set(files.tokenizer.get_added_vocab().values())

    visual_indices = []
    for index, token in enumerate(prompt):
        if token in visual_tokens:
            visual_indices.append(index)

    end = max(visual_indices) + 1
    while prompt[end] in control_tokens:
        end += 1
    return prompt[:end]
