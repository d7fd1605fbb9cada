"""One video on a vLLM server, with our frames and their true times.

Answers are asked for as chat, since only that route can name a video that the server has already. Scores need token
ids, and that route takes the video's tensors with every request. Both find its keys and values in the prefix cache.
"""

import base64
import hashlib
import io
import json
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from threading import Lock
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from video_opd.backends.server import Refusal, Server
from video_opd.engine.session import Completion, Seeds
from video_opd.models.files import ModelFiles
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.processing.vocabulary import Vocabulary
from video_opd.utils.batching import batched_call
from video_opd.video.decoding import Video

_CHAT, _RENDER, _GENERATE = (
    "/v1/chat/completions",
    "/v1/chat/completions/render",
    "/inference/v1/generate",
)
_NOT_FINITE = -9999  # how vLLM writes minus infinity and NaN
_MOST_CHOICES = 16
_AS_IS = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}  # whatever the model's files say


@dataclass(frozen=True)
class Endpoint:
    """A served model, as a session needs it."""

    server: Server
    id: str  # the model's name on the server
    files: ModelFiles
    vocabulary: Vocabulary
    requests: ThreadPoolExecutor

    @property
    def prompt_builder(self) -> PromptBuilder:
        """How the model's prompts are made."""
        return self.files.prompt_builder


Request = Callable[[], list[Completion]]


def _send_together(
    requests_by_video: list[list[Request]], pool: ThreadPoolExecutor
) -> list[list[list[Completion]]]:
    """Send the requests of several videos at once, so that the server can batch them."""
    sent = [[pool.submit(request) for request in requests] for requests in requests_by_video]
    return [[future.result() for future in futures] for futures in sent]


class VllmSession:
    """What a `Session` does without a gradient or the whole vocabulary."""

    def __init__(self, model: Endpoint, video: Video, scores: bool) -> None:
        """Returns when the server has read the video, by the route for `scores` or by that for answers."""
        self._model, self.prompt_builder, self.duration, self.passes = (
            model,
            model.prompt_builder,
            video.duration,
            1,
        )
        self._scores: dict[Completion, Future[list[float]]] = {}
        frames, timing = model.prompt_builder.timed_frames(video)
        self._url = "data:video/jpeg;base64," + ",".join(
            map(_png, frames)
        )  # its name for pictures of any kind
        self._uuid = hashlib.sha256(self._url.encode()).hexdigest()
        # Left to itself, the server would cut the frames to 32, resize them, and take them for one a second.
        self._view: dict[str, Any] = {"media_io_kwargs": {"video": {"num_frames": -1, **timing}}}
        self._view |= {"mm_processor_kwargs": {"do_resize": False}}
        self._features, self._rendering = b"", Lock()
        with model.server.reading():
            ids = (
                self._render()
                if scores
                else self._ask(_CHAT, "x", self._url, max_tokens=1)["prompt_token_ids"]
            )
            visual, control = (
                model.files.token_ids("video", "image"),
                model.files.tokenizer.get_added_vocab().values(),
            )
            end = 1 + max(index for index, token in enumerate(ids) if token in visual)
            self.prefix = ids[
                : next(index for index in range(end, len(ids) + 1) if ids[index] not in control)
            ]
            if scores:
                self.generate(ids[len(self.prefix) :], max_tokens=1)

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Its draws are vLLM's, so sampled answers are not a local model's."""
        asked = zip(queries, seeds if temperature else [None] * len(queries), strict=True)
        works = []
        for (query, is_greedy), equal in groupby(asked, lambda pair: (pair[0], pair[1] is None)):
            heat, most = (0.0, 1) if is_greedy else (temperature, _MOST_CHOICES)
            while some := [str(seed) for _, seed in islice(equal, most)]:
                seed = zlib.crc32(some[0].encode())
                works.append(partial(self._write, query, temperature=heat, seed=seed, n=len(some)))
        return [
            branch
            for branches in batched_call(_send_together, works, self._model.requests)
            for branch in branches
        ]

    def log_probs(self, branches: Sequence[Completion], temperature: float = 1) -> Tensor:
        raise AssertionError(
            "The settings allow a served teacher only where single tokens are scored."
        )

    def expect(self, branch: Completion) -> None:
        if branch not in self._scores:
            self._scores[branch] = self._model.requests.submit(self._score, branch)

    def token_log_probs(self, branches: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Always at temperature 1: vLLM applies no other to a prompt."""
        for branch in branches:
            self.expect(branch)
        return torch.tensor(
            [score for branch in branches for score in self._scores[branch].result()]
        )

    def generate(self, tokens: list[int], **sampling: Any) -> dict[str, Any]:
        with self._rendering:
            if not self._features:
                self._render()
        body = {
            "model": self._model.id,
            "token_ids": self.prefix + tokens,
            "return_token_ids": True,
        }
        body["sampling_params"] = {
            "detokenize": False,
            "skip_reading_prefix_cache": False,
            **sampling,
        }
        rest = json.dumps(body).encode()[1:]
        return self._model.server.ask(_GENERATE, b'{"features": %s, %s' % (self._features, rest))

    def _write(self, query: str, **sampling: Any) -> list[Completion]:
        """Where the server's tokens of our text are not ours, it gets ours."""
        vocabulary, question, reply = (
            self._model.vocabulary,
            self.prompt_builder.question(query),
            {},
        )
        sampling |= _AS_IS | {
            "max_tokens": self.prompt_builder.spec.max_new_tokens,
            "stop_token_ids": vocabulary.ends,
        }
        sampling["logit_bias"] = dict.fromkeys(map(str, vocabulary.banned), -100)
        with self._model.server.reading():
            if (text := self.prompt_builder.plain_text(query)) is not None:
                with suppress(Refusal):  # it has dropped the video, or keeps none
                    reply = self._ask(_CHAT, text, None, **sampling)
                reply = reply or self._ask(_CHAT, text, self._url, **sampling)
            if not reply or reply["prompt_token_ids"] != self.prefix + question:
                reply = self.generate(question, **sampling)
            written = (reply["choices"][index]["token_ids"] for index in range(sampling["n"]))
            return [
                Completion(
                    query, tuple(vocabulary.ends[0] if t in vocabulary.ends else t for t in w)
                )
                for w in written
            ]

    def _render(self) -> list[int]:
        rendered = self._ask(_RENDER, "x", self._url, max_tokens=1)
        # Their hash alone would end a server that has no cache for them.
        self._features = json.dumps(rendered["features"]).encode()
        return rendered["token_ids"]

    def _ask(self, route: str, text: str, url: str | None, **sampling: Any) -> dict[str, Any]:
        video = {"type": "video_url", "video_url": url and {"url": url}, "uuid": self._uuid}
        body = {
            "model": self._model.id,
            "messages": [{"role": "user", "content": [video, {"type": "text", "text": text}]}],
        }
        body |= {
            "chat_template_kwargs": self.prompt_builder.chat_switches,
            "return_token_ids": True,
            **self._view,
        }
        return self._model.server.ask(route, json.dumps(body | sampling).encode())

    def _score(self, branch: Completion) -> list[float]:
        """As `Vocabulary` would: all ways to stop count as one, and the banned tokens' share goes to the rest."""
        vocabulary, answer = self._model.vocabulary, branch.answer
        question = self._model.prompt_builder.question(branch.query)
        with self._model.server.reading():
            reply = self.generate(
                [*question, *answer],
                max_tokens=1,
                prompt_logprobs=0,
                prompt_logprob_start=len(self.prefix) + len(question) - 1,
                prompt_logprob_token_ids=[vocabulary.ends + vocabulary.banned] * len(answer),
            )
            rows = reply["prompt_logprobs"][-len(answer) :]
            scored = [
                token for token, row in zip(answer, rows, strict=True) if str(token) in (row or ())
            ]
            if not list(answer) == scored == reply["prompt_token_ids"][-len(answer) :]:
                raise self._model.server.error("scored other tokens than the student wrote.")
            own = np.array(
                [row[str(token)]["logprob"] for token, row in zip(answer, rows, strict=True)], float
            )
            special = np.load(
                io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])), allow_pickle=False
            )
            ends, banned = np.split(special.astype(float), [len(vocabulary.ends)], axis=1)
            scores = np.where(
                np.isin(answer, vocabulary.ends), np.logaddexp.reduce(ends, axis=1), own
            )
            scores -= np.log1p(-np.exp(banned).sum(axis=1))
        if not (np.isfinite(scores) & (scores > _NOT_FINITE / 2)).all():
            raise self._model.server.error(
                f"gave a score that is not finite, for the query {branch.query!r}."
            )
        return scores.tolist()


def _png(frame: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
