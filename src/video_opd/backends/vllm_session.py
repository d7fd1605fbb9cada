"""A session on a vLLM server: answers and token scores, as a local model would give them."""

import base64
import io
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from video_opd.backends.vllm_video import Endpoint, ServedVideo
from video_opd.engine.session import Completion, Seeds
from video_opd.utils.batching import batched_call
from video_opd.utils.files import JsonObject
from video_opd.video.decoding import Video

_MAX_ANSWERS_PER_REQUEST = 16
_NOT_FINITE = -9999  # how vLLM writes minus infinity and NaN
_BANNED_BIAS = -100  # the lowest logit bias that the API takes

# These sample from the model's whole distribution, whatever its generation config says.
_NEUTRAL_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

_Request = Callable[[], list[Completion]]


class VllmSession:
    """A `Session` without gradients, and with scores only for the answers' own tokens."""

    def __init__(self, endpoint: Endpoint, video: Video, *, for_scoring: bool) -> None:
        self.video = ServedVideo(endpoint, video, for_scoring=for_scoring)
        self.passes = 1

        self._server = endpoint.server
        self._prompt_builder = endpoint.prompt_builder
        self._vocabulary = endpoint.vocabulary
        self._request_pool = endpoint.request_pool
        self._drops_cut_answers = endpoint.drops_cut_answers
        self._scores: dict[Completion, Future[list[float]]] = {}

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Return one answer for each query.

        The random draws are vLLM's, so sampled answers differ from those of a local model.
        """
        if not temperature:
            seeds = [None] * len(queries)

        # Sampled answers to the same query, one after another, can share a request.
        requests: list[_Request] = []
        seeded_queries = zip(queries, seeds, strict=True)
        for (query, is_greedy), group in groupby(seeded_queries, _request_key):
            group_seeds = [str(seed) for _, seed in group]
            own_temperature = 0.0 if is_greedy else temperature
            max_answers = 1 if is_greedy else _MAX_ANSWERS_PER_REQUEST

            for start in range(0, len(group_seeds), max_answers):
                request_seeds = group_seeds[start : start + max_answers]
                requests.append(
                    partial(self._request_answers, query, own_temperature, request_seeds)
                )

        # Under `run_batched`, this waits for other videos' requests, and all are sent together.
        return batched_call(_send_together, requests, self._request_pool)

    def expect(self, completions: Sequence[Completion]) -> None:
        """Have the server start to score the completions, while the student works."""
        for completion in completions:
            if completion not in self._scores:
                request = self._request_pool.submit(self._request_scores, completion)
                self._scores[completion] = request

    def log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Raise, since a server does not send the whole vocabulary's scores."""
        raise AssertionError(
            "The settings allow a served teacher only where single tokens are scored."
        )

    def token_log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Return the log-probability of each answer token itself.

        The temperature is always 1, since vLLM applies no other to a prompt.
        """
        self.expect(completions)

        scores = []
        for completion in completions:
            scores += self._scores[completion].result()
        return torch.tensor(scores)

    def _request_answers(
        self, query: str, temperature: float, seeds: list[str]
    ) -> list[Completion]:
        """Return an answer to the query for each seed, from one request."""
        end_tokens = self._vocabulary.ends
        logit_bias = {str(token): _BANNED_BIAS for token in self._vocabulary.banned}
        sampling = {
            "temperature": temperature,
            "seed": zlib.crc32(seeds[0].encode()),  # a request takes a single integer
            "n": len(seeds),
            **_NEUTRAL_SAMPLING,
            "max_tokens": self._prompt_builder.spec.max_new_tokens,
            "stop_token_ids": end_tokens,
            "logit_bias": logit_bias,
        }
        question = self._prompt_builder.question(query)

        completions = []
        with self._server.parsing_replies():
            choices = self._ask_question(query, question, sampling)["choices"]
            for index in range(len(seeds)):
                completions.append(Completion(query, self._answer_tokens(choices[index])))
        return completions

    def _answer_tokens(self, choice: JsonObject) -> tuple[int, ...]:
        """Return the tokens of one of a reply's answers, or none if it must not be taught."""
        # "2 - 18" that is cut to "2 - 1" or to "2" would still be read as times.
        if self._drops_cut_answers and choice["finish_reason"] == "length":
            self._server.warn_once(
                "cut an answer short. Such an answer counts as no span. "
                "If there are many, raise --max-new-tokens."
            )
            return ()

        end_tokens = self._vocabulary.ends
        answer = []
        for token in choice["token_ids"]:
            # As in `Vocabulary`, the first end token stands for all of them.
            answer.append(end_tokens[0] if token in end_tokens else token)
        return tuple(answer)

    def _ask_question(self, query: str, question: list[int], sampling: JsonObject) -> JsonObject:
        """Return the reply to exactly the `question` tokens, by chat if that gives the same."""
        # There is no text if the server's tokenizer would find a control token in the query.
        text = self._prompt_builder.plain_text(query)
        if text is not None:
            reply = self.video.chat(text, sampling)
            if reply and reply["prompt_token_ids"] == self.video.prefix + question:
                return reply
        return self.video.generate(question, sampling)

    def _request_scores(self, completion: Completion) -> list[float]:
        """Return the log-probability of each of an answer's tokens, from one request."""
        query, answer = completion
        question = self._prompt_builder.question(query)
        special_tokens = self._vocabulary.ends + self._vocabulary.banned

        # The answer is sent as part of the prompt. At each of its positions the server scores the
        # token that is there, and also the special tokens.
        sampling = {
            "max_tokens": 1,
            "prompt_logprobs": 0,
            "prompt_logprob_start": len(self.video.prefix) + len(question) - 1,
            "prompt_logprob_token_ids": [special_tokens] * len(answer),
        }
        with self._server.parsing_replies():
            reply = self.video.generate([*question, *answer], sampling)
            answer_scores = self._answer_scores(reply, answer)
            scores = self._in_our_vocabulary(answer, answer_scores, _special_scores(reply))

        # The corrections move a score a little, so the mark is not compared exactly.
        is_finite = np.isfinite(scores) & (scores > _NOT_FINITE / 2)
        if not is_finite.all():
            raise self._server.error(f"gave a score that is not finite, for the query {query!r}.")
        return scores.tolist()

    def _answer_scores(self, reply: JsonObject, answer: tuple[int, ...]) -> np.ndarray:
        """Return the server's log-probabilities of the answer, and raise if they are misaligned."""
        # A row is None, or like {"1734": {"logprob": -0.2}}, with token ids as its keys.
        length = len(answer)
        rows = reply["prompt_logprobs"][-length:]

        scores = []
        for token, row in zip(answer, rows, strict=True):
            if row and str(token) in row:
                scores.append(row[str(token)]["logprob"])

        if len(scores) < length or reply["prompt_token_ids"][-length:] != list(answer):
            raise self._server.error("scored other tokens than the student wrote.")
        return np.array(scores, float)

    def _in_our_vocabulary(
        self, answer: tuple[int, ...], answer_scores: np.ndarray, special_scores: np.ndarray
    ) -> np.ndarray:
        """Correct the server's log-probabilities to those that `Vocabulary.log_probs` gives."""
        end_tokens = self._vocabulary.ends
        end_scores, banned_scores = np.split(special_scores, [len(end_tokens)], axis=1)

        # All ways to stop count as one.
        stop_scores = np.logaddexp.reduce(end_scores, axis=1)
        scores = np.where(np.isin(answer, end_tokens), stop_scores, answer_scores)

        # The banned tokens' share goes to the rest: p / (1 - p(banned)).
        banned_share = np.exp(banned_scores).sum(axis=1)
        scores -= np.log1p(-banned_share)
        return scores


def _request_key(query_and_seed: tuple[str, str | None]) -> tuple[str, bool]:
    """Return the query, and whether its answer is to be greedy."""
    query, seed = query_and_seed
    return query, seed is None


def _special_scores(reply: JsonObject) -> np.ndarray:
    """Return answer tokens × special tokens, which the reply holds as a .npy file in base64."""
    file = io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"]))
    return np.load(file, allow_pickle=False).astype(float)


def _send_together(
    requests_by_video: list[list[_Request]], pool: ThreadPoolExecutor
) -> list[list[Completion]]:
    """Send several videos' requests at once, so that the server can batch them."""
    futures_by_video = []
    for requests in requests_by_video:
        futures_by_video.append([pool.submit(request) for request in requests])

    completions_by_video = []
    for futures in futures_by_video:
        completions = []
        for future in futures:
            completions += future.result()
        completions_by_video.append(completions)
    return completions_by_video
