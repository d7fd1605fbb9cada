"""A teacher that vLLM serves. It gets our frames with their true times, and scores our token ids.

A video is sent as soon as it is decoded, so the server reads it while the student works. Later requests
find its keys and values in the server's prefix cache.
"""

import base64
import io
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from video_opd.data.video import Video
from video_opd.engine.session import Branch
from video_opd.errors import Stopped
from video_opd.inputs.vocabulary import Vocabulary
from video_opd.models.source import ModelSource
from video_opd.teachers.server import Server

log = logging.getLogger(__name__)

_RENDER, _GENERATE = "/v1/chat/completions/render", "/inference/v1/generate"
_REQUESTS_AT_ONCE = 8
_NOT_FINITE = -9999  # how vLLM writes minus infinity and NaN


class ServedModel:
    def __init__(self, server: Server, like: ModelSource, vocabulary: Vocabulary) -> None:
        """`like` lends its processor, since the server's files are not at hand. The probe checks that it fits."""
        self.server, self.name, self.vocabulary = server, server.url, vocabulary
        self.prompter, self.source = like.prompter, like
        self.requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="teacher")
        with self.reading():
            card = server.ask("/v1/models", retries=1)["data"][0]
            self.id, self._root = card["id"], card.get("root")
            if (card.get("max_model_len") or np.inf) < like.spec.video_tokens + like.spec.max_new_tokens:
                log.warning("A long video will not fit the teacher at %s. Raise its --max-model-len.", self.name)
            self._probe()

    def protocol(self) -> dict[str, Any]:
        return {"weights": f"{self.id} from {self._root}", "dtype": "served", **self.source.spec.protocol()}

    def prepare(self, video: Video) -> "ServedSession":
        return ServedSession(self, video)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except (LookupError, TypeError, ValueError, EOFError) as error:
            raise self.server.error(f"sent a reply that is not vLLM 0.35's ({error!r:.100}).") from error

    def _probe(self) -> None:
        """Uneven times show whether the server keeps ours. Its prompt may lack an outer pair of markers."""
        width, height = self.prompter.plan(10.0, (64, 64)).size
        video = Video(np.zeros((4, height, width, 3), np.uint8), [0.0, 1.0, 8.0, 9.0], 10.0)
        session, markers = self.prepare(video), self.source.token_ids("vision_start", "vision_end")
        prompts = session.prefix, self.prompter.prefix(video).inputs["input_ids"][0].tolist()
        theirs, ours = ([token for token in prompt if token not in markers] for prompt in prompts)
        if theirs != ours:
            raise self.server.error("writes a video's prompt in other tokens. Serve a model of the student's family.")
        rows = session.generate(self.prompter.question("x"), max_tokens=1, prompt_logprobs=5)["prompt_logprobs"]
        if any(np.logaddexp.reduce([entry["logprob"] for entry in row.values()]) > 0.01 for row in rows if row):
            raise self.server.error("sends logits. Start it with --logprobs-mode raw_logprobs.")
        session.token_log_probs([Branch("x", (*self.prompter.answer("1 - 2"), self.vocabulary.ends[0]))])


class ServedSession:
    """What selection and the sampled estimator need of a `Session`."""

    def __init__(self, model: ServedModel, video: Video) -> None:
        self._model, self.prompter, self.duration, self.passes = model, model.prompter, video.duration, 1
        self._scores: dict[Branch, Future[list[float]]] = {}
        with model.reading():
            rendered = model.server.ask(_RENDER, json.dumps(_chat(model, video)).encode())
            ids, last = rendered["token_ids"], rendered["features"]["mm_placeholders"]["video"][-1]
            end, control = last["offset"] + last["length"], set(model.source.tokenizer.get_added_vocab().values())
            self.prefix = ids[: next(index for index in range(end, len(ids) + 1) if ids[index] not in control)]
            # The tensors go with every request. Their hash alone would end a server that has no cache for them.
            self._features = json.dumps(rendered["features"]).encode()
            self.generate(ids[len(self.prefix) :], max_tokens=1)

    def answer(self, queries: Sequence[str], temperature: float = 0, seeds: Sequence[str] = ()) -> list[Branch]:
        vocabulary, prompter = self._model.vocabulary, self._model.prompter
        sampling: dict[str, Any] = {
            "temperature": temperature,
            "top_k": 0,
            "top_p": 1.0,
            "max_tokens": prompter.spec.max_new_tokens,
        }
        sampling |= {"stop_token_ids": vocabulary.ends, "logit_bias": dict.fromkeys(map(str, vocabulary.banned), -100)}

        def one(query: str, seed: str) -> Branch:
            with self._model.reading():
                reply = self.generate(prompter.question(query), seed=zlib.crc32(seed.encode()), **sampling)
                return Branch(query, tuple(reply["choices"][0]["token_ids"]))

        return list(self._model.requests.map(one, queries, seeds or queries))

    def log_probs(self, branches: Sequence[Branch], temperature: float = 1) -> Tensor:
        raise AssertionError("The settings allow a served teacher only where single tokens are scored.")

    def expect(self, branch: Branch) -> None:
        if branch not in self._scores:
            self._scores[branch] = self._model.requests.submit(self._score, branch)

    def token_log_probs(self, branches: Sequence[Branch], temperature: float = 1) -> Tensor:
        """Always at temperature 1: vLLM applies no other to a prompt."""
        for branch in branches:
            self.expect(branch)
        return torch.tensor([score for branch in branches for score in self._scores[branch].result()])

    def generate(self, tokens: list[int], **sampling: Any) -> dict[str, Any]:
        body = {"model": self._model.id, "token_ids": self.prefix + tokens, "return_token_ids": True}
        body["sampling_params"] = {"detokenize": False, "skip_reading_prefix_cache": False, **sampling}
        return self._model.server.ask(
            _GENERATE, b'{"features": %s, %s' % (self._features, json.dumps(body).encode()[1:])
        )

    def _score(self, branch: Branch) -> list[float]:
        """As `Vocabulary` would: all ways to stop count as one, and the banned tokens' share goes to the rest."""
        vocabulary, answer = self._model.vocabulary, branch.answer
        question = self._model.prompter.question(branch.query)
        with self._model.reading():
            reply = self.generate(
                [*question, *answer],
                max_tokens=1,
                prompt_logprobs=0,
                prompt_logprob_start=len(self.prefix) + len(question) - 1,
                prompt_logprob_token_ids=[vocabulary.ends + vocabulary.banned] * len(answer),
            )
            rows = reply["prompt_logprobs"][-len(answer) :]
            scored = [token for token, row in zip(answer, rows, strict=True) if str(token) in (row or ())]
            if not list(answer) == scored == reply["prompt_token_ids"][-len(answer) :]:
                raise self._model.server.error("scored other tokens than the student wrote.")
            own = np.array([row[str(token)]["logprob"] for token, row in zip(answer, rows, strict=True)], float)
            special = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])), allow_pickle=False)
            ends, banned = np.split(special.astype(float), [len(vocabulary.ends)], axis=1)
            scores = np.where(np.isin(answer, vocabulary.ends), np.logaddexp.reduce(ends, axis=1), own)
            scores -= np.log1p(-np.exp(banned).sum(axis=1))
        if not (np.isfinite(scores) & (scores > _NOT_FINITE / 2)).all():
            raise self._model.server.error(f"gave a score that is not finite, for the query {branch.query!r}.")
        return scores.tolist()


def _chat(model: ServedModel, video: Video) -> dict[str, Any]:
    """Left to itself, the server would cut the frames to 32, resize them, and take them for one a second."""
    frames, timing = model.prompter.timed_frames(video)
    url = "data:video/jpeg;base64," + ",".join(map(_png, frames))  # its name for a list of pictures of any kind
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "x"}]
    return {
        "model": model.id,
        "messages": [{"role": "user", "content": content}],
        "media_io_kwargs": {"video": {"num_frames": -1, **timing}},
        "mm_processor_kwargs": {"do_resize": False},
        "max_tokens": 1,
    }


def _png(frame: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
