"""A session is a model that has read one video, and can answer and score any queries about it.

A wrong gradient gives no sign of itself, so there is just one way to get a gradient: call
`backward`, once, on a session that was opened to train, or `backward_together` on sessions that
were opened in one batch. Every other method gives values alone, whatever torch's grad mode is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.models.kernels import join
from video_opd.models.model import Model

# One for all completions, or one for each.
Temperature = float | Sequence[float]
# One for each answer. None gives a greedy answer, in the same passes as the sampled ones.
Seeds = Sequence[str | None]
# Takes a slice of the completions and the `log_probs` of that slice, and returns a scalar.
Loss = Callable[[slice, Tensor], Tensor]

# The most logits (tokens × vocabulary) to hold at one time, by the type of device.
MAX_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 26}


class Completion(NamedTuple):
    """A query and an answer. Models share the answer's ids, but each words the query itself."""

    query: str
    answer: tuple[int, ...]  # with the end token, unless it was cut at the length limit


@dataclass(frozen=True)
class LossRequest:
    """A loss over some completions of one session's video."""

    session: "LocalSession"
    loss: Loss
    completions: Sequence[Completion]
    temperature: Temperature = 1

    def of_part(self, part: slice) -> "LossRequest":
        """Return the request for a slice of the completions."""
        temperature = self.temperature
        if isinstance(temperature, Sequence):
            temperature = temperature[part]
        return replace(self, completions=self.completions[part], temperature=temperature)


@contextmanager
def torch_modes(*, gradient: bool) -> Iterator[None]:
    """Set torch's modes for a pass, whatever modes the caller is in."""
    with torch.inference_mode(mode=False), torch.set_grad_enabled(gradient):
        yield


class LocalSession(ABC):
    """The part of a session that is the same on the fast path and on the plain one."""

    # How many completions go through the model together. This bounds memory, and changes no result.
    answered_at_once: int
    scored_at_once: int

    def __init__(self, model: Model, *, train: bool) -> None:
        self.network = model.network
        self.prompt_builder = model.prompt_builder
        self.vocabulary = model.vocabulary
        self.passes = 0  # over the video's tokens

        self._model = model
        self._revision = model.revision
        self._can_backward = train
        # A loss holds several rows of the vocabulary for each token, so only so many go together.
        self._max_tokens = MAX_LOGITS[model.device.type] // self.vocabulary.size

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """Return one answer for each query. Repeat a query to get more.

        At temperature 0 all answers are greedy. Otherwise each query needs a seed, or None.
        """
        rngs: list[Random | None] = [None] * len(queries)
        if temperature:
            rngs = [_rng_for(seed) for seed in seeds]
        if len(rngs) != len(queries):
            raise ValueError(f"Sampling {len(queries)} answers needs as many seeds.")
        self._require_current_weights()

        completions = []
        for chunk in _chunks(len(queries), self.answered_at_once):
            answers = self._answer(queries[chunk], temperature, rngs[chunk])
            for query, answer in zip(queries[chunk], answers, strict=True):
                completions.append(Completion(query, tuple(answer)))
        return completions

    def log_probs(self, completions: Sequence[Completion], temperature: Temperature = 1) -> Tensor:
        """Return the distribution at every answer token, in order: answer tokens × vocabulary."""
        with self._running():
            return self._log_probs(completions, temperature)

    def token_log_probs(self, completions: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Return the log-probability of each answer token itself."""
        answer_tokens: list[int] = []
        for completion in completions:
            answer_tokens += completion.answer

        token_ids = to_device(answer_tokens, self.network.device)[:, None]
        return self.log_probs(completions, temperature).gather(1, token_ids)[:, 0]

    def expect(self, completions: Sequence[Completion]) -> None:  # noqa: B027
        """Start on completions that are about to be scored, if that saves this session time."""

    def total(
        self, loss: Loss, completions: Sequence[Completion], temperature: Temperature = 1
    ) -> Tensor:
        """Return the sum of `loss` over slices of the completions, without a gradient."""
        request = LossRequest(self, loss, completions, temperature)
        with self._running():
            return self._sum(list(self._slice_losses(request)))

    def backward(
        self, loss: Loss, completions: Sequence[Completion], temperature: Temperature = 1
    ) -> Tensor:
        """Return the `total`, and backpropagate it to the weights, through the prefill as well."""
        (total,) = self.backward_together([LossRequest(self, loss, completions, temperature)])
        return total

    @staticmethod
    def backward_together(requests: Sequence[LossRequest]) -> list[Tensor]:
        """Do `backward` for several sessions of one model, in passes that they share."""
        for request in requests:
            request.session._claim_backward()

        first = requests[0].session
        with torch_modes(gradient=True):
            losses_by_request = first._backpropagate(requests)
            return [first._sum(losses) for losses in losses_by_request]

    @abstractmethod
    def _answer(
        self, queries: Sequence[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        """Return the answer's tokens for each of at most `answered_at_once` queries."""

    @abstractmethod
    def _logits(self, completions: Sequence[Completion]) -> Tensor:
        """Return answer tokens × vocabulary, for at most `scored_at_once` completions."""

    @abstractmethod
    def _backpropagate(self, requests: Sequence[LossRequest]) -> list[list[Tensor]]:
        """Backpropagate each request's losses, and return their values, slice by slice."""

    def _claim_backward(self) -> None:
        """Raise unless this session can still backpropagate, and note that it is about to."""
        if not self._can_backward:
            raise RuntimeError(
                "backward needs a session from prefill(train=True), "
                "and takes all its losses at once."
            )
        self._require_current_weights()

        # The prefill's graph is freed by the first backward pass through it.
        self._can_backward = False

    @contextmanager
    def _running(self, *, gradient: bool = False) -> Iterator[None]:
        """Check that the weights are those that read the video, and set torch's modes."""
        self._require_current_weights()
        with torch_modes(gradient=gradient):
            yield

    def _require_current_weights(self) -> None:
        if self._revision != self._model.revision:
            raise RuntimeError(
                "The model's weights have changed since it read this video. Prefill it again."
            )

    def _log_probs(self, completions: Sequence[Completion], temperature: Temperature) -> Tensor:
        """Return `log_probs` in the current grad mode."""
        chunk_logits = []
        for chunk in _chunks(len(completions), self.scored_at_once):
            chunk_logits.append(self._logits(completions[chunk]))
        return self._normalize(join(chunk_logits, 0), completions, temperature)

    def _normalize(
        self, logits: Tensor, completions: Sequence[Completion], temperature: Temperature
    ) -> Tensor:
        """Return the log-probabilities for these completions' logits."""
        if not isinstance(temperature, Sequence):
            return self.vocabulary.log_probs(logits, temperature)
        if len(set(temperature)) == 1:
            return self.vocabulary.log_probs(logits, temperature[0])

        token_temperatures = []
        for completion, own_temperature in zip(completions, temperature, strict=True):
            token_temperatures += [own_temperature] * len(completion.answer)

        # answer tokens × 1
        column = to_device(token_temperatures, logits.device, torch.float32)[:, None]
        return self.vocabulary.log_probs(logits, column)

    def _slice_losses(self, request: LossRequest) -> Iterator[Tensor]:
        """Yield the loss of each slice, running the model only when that slice is asked for."""
        for part in self._loss_slices(request.completions):
            sliced = request.of_part(part)

            # A variable for the log-probabilities would keep them in memory during the next slice.
            yield request.loss(part, self._log_probs(sliced.completions, sliced.temperature))

    def _loss_slices(self, completions: Sequence[Completion]) -> Iterator[slice]:
        """Yield the slices of the completions whose losses are computed together."""
        start = 0
        token_count = 0
        for index, completion in enumerate(completions):
            is_full = index - start == self.scored_at_once
            overflows = token_count + len(completion.answer) > self._max_tokens
            if index > start and (is_full or overflows):
                yield slice(start, index)
                start = index
                token_count = 0
            token_count += len(completion.answer)

        if completions:
            yield slice(start, len(completions))

    def _sum(self, losses: list[Tensor]) -> Tensor:
        if not losses:
            return torch.zeros((), device=self._model.device)
        return torch.stack(losses).sum(dtype=torch.float64)


def _rng_for(seed: str | None) -> Random | None:
    """Return the source of an answer's random draws, or None for a greedy answer."""
    if seed is None:
        return None
    return Random(seed)


def _chunks(length: int, size: int) -> Iterator[slice]:
    for start in range(0, length, size):
        yield slice(start, start + size)
