"""A model that has read one video, and can now answer and score any number of queries about it.

A wrong gradient is silent, so there is one way to get one: `backward`, once, on a session opened to train.
Everything else gives values alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.models.model import Model

T = TypeVar("T")
Temperature = float | Sequence[float]  # for all branches, or for each
Seeds = Sequence[str | None]  # None is for a greedy answer, in the same passes as the sampled ones
Loss = Callable[[slice, Tensor], Tensor]  # of a slice of the branches, from their `log_probs`

LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 26}


class Completion(NamedTuple):
    """A query and an answer. Each model renders the query itself; only the answer's ids are shared."""

    query: str
    answer: tuple[int, ...]  # with the end token, unless it was cut at the length cap


class LocalSession(ABC):
    # How many branches go through the model together. This bounds memory and changes no result.
    answered_at_once: int
    scored_at_once: int

    def __init__(self, model: Model, train: bool) -> None:
        self.network, self.prompt_builder, self.vocabulary = (
            model.network,
            model.prompt_builder,
            model.vocabulary,
        )
        self._model, self._revision, self.trains = model, model.revision, train
        self.passes = 0  # over the video's tokens

    def answer(
        self, queries: Sequence[str], temperature: float = 0, seeds: Seeds = ()
    ) -> list[Completion]:
        """One answer for each entry; repeat a query for more. Sampling takes a seed for each."""
        rngs = (
            [None if seed is None else Random(seed) for seed in seeds]
            if temperature
            else [None] * len(queries)
        )
        asked = list(zip(queries, rngs, strict=True))
        self._refuse_if_stale()
        answers = [
            answer
            for chunk in _chunks(asked, self.answered_at_once)
            for answer in self._answer(
                [query for query, _ in chunk], temperature, [rng for _, rng in chunk]
            )
        ]
        return [
            Completion(query, tuple(answer)) for query, answer in zip(queries, answers, strict=True)
        ]

    def log_probs(self, branches: Sequence[Completion], temperature: Temperature = 1) -> Tensor:
        """The distribution at every answer token, branch after branch: tokens × vocabulary."""
        with self._running():
            return self._log_probs(branches, temperature)

    def token_log_probs(self, branches: Sequence[Completion], temperature: float = 1) -> Tensor:
        """Of the answers' own tokens alone."""
        tokens = to_device(
            [[token] for branch in branches for token in branch.answer], self.network.device
        )
        return self.log_probs(branches, temperature).gather(1, tokens)[:, 0]

    def expect(self, branch: Completion) -> None:  # noqa: B027
        """Notice of a branch that will be scored, for a teacher that works elsewhere."""

    def total(
        self, loss: Loss, branches: Sequence[Completion], temperature: Temperature = 1
    ) -> Tensor:
        """Sums `loss` over slices of the branches."""
        with self._running():
            return self._sum(list(self._parts(loss, branches, temperature)))

    def backward(
        self, loss: Loss, branches: Sequence[Completion], temperature: Temperature = 1
    ) -> Tensor:
        """Returns the `total`, and adds its gradient to the weights', through the video's pass too."""
        if not self.trains:
            raise RuntimeError(
                "backward needs a session from prefill(train=True), and takes all its losses at once."
            )
        self.trains, values = False, []
        with self._running(gradient=True):
            for part in self._parts(loss, branches, temperature):
                if self._model.shards:
                    self._model.shards.begin_backward()
                part.backward()
                values.append(part.detach())
            self._backward_prefix()
        return self._sum(values)

    def _sum(self, parts: list[Tensor]) -> Tensor:
        return (
            torch.stack(parts).sum(dtype=torch.float64)
            if parts
            else torch.zeros((), device=self._model.device)
        )

    def _refuse_if_stale(self) -> None:
        if self._revision != self._model.revision:
            raise RuntimeError(
                "The model's weights have changed since it read this video. Prefill it again."
            )

    @contextmanager
    def _running(self, gradient: bool = False) -> Iterator[None]:
        self._refuse_if_stale()
        with torch.inference_mode(False), torch.set_grad_enabled(gradient):
            yield

    def _log_probs(self, branches: Sequence[Completion], temperature: Temperature) -> Tensor:
        parts = [self._logits(chunk) for chunk in _chunks(branches, self.scored_at_once)]
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        each = temperature if isinstance(temperature, Sequence) else [temperature]
        if len(set(each)) == 1:
            return self.vocabulary.log_probs(logits, each[0])
        column = [
            [heat] for branch, heat in zip(branches, each, strict=True) for _ in branch.answer
        ]
        return self.vocabulary.log_probs(logits, to_device(column, logits.device, torch.float32))

    def _parts(
        self, loss: Loss, branches: Sequence[Completion], temperature: Temperature
    ) -> Iterator[Tensor]:
        for some in self._slices(branches):
            its = temperature[some] if isinstance(temperature, Sequence) else temperature
            yield loss(some, self._log_probs(branches[some], its))

    def _slices(self, branches: Sequence[Completion]) -> Iterator[slice]:
        """A loss holds several rows of the vocabulary for each token, so long answers go fewer at a time."""
        room = LOGITS_AT_ONCE[self.network.device.type] // self.vocabulary.size
        start = tokens = 0
        for index, (_, answer) in enumerate(branches):
            if index > start and (
                tokens + len(answer) > room or index - start == self.scored_at_once
            ):
                yield slice(start, index)
                start, tokens = index, 0
            tokens += len(answer)
        if branches:
            yield slice(start, len(branches))

    def _backward_prefix(self) -> None:  # noqa: B027
        """For a session whose branches stop their gradient at the prefix."""

    @abstractmethod
    def _answer(
        self, queries: list[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]: ...

    @abstractmethod
    def _logits(self, branches: Sequence[Completion]) -> Tensor: ...


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
