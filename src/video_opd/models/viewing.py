"""A model that has watched one video, and can now answer and score any number of queries about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from video_opd.methods.losses import at
from video_opd.models.devices import send
from video_opd.models.prompter import Prompter
from video_opd.models.vocabulary import Vocabulary

T = TypeVar("T")

LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 26}


class Branch(NamedTuple):
    """A query and an answer. Each model renders the query itself; only the answer's ids are shared."""

    query: str
    answer: tuple[int, ...]  # with the end token, unless it was cut at the length cap


class Viewing(ABC):
    # How many branches go through the model together. This bounds memory and changes no result.
    answered_at_once: int
    scored_at_once: int

    def __init__(self, network: Any, prompter: Prompter, vocabulary: Vocabulary) -> None:
        self.network, self.prompter, self.vocabulary = network, prompter, vocabulary
        self.passes = 0  # over the video's tokens

    @torch.no_grad()
    def answer(self, queries: Sequence[str], temperature: float = 0, seeds: Sequence[str] = ()) -> list[Branch]:
        """One answer for each entry; repeat a query for more. Sampling takes a seed for each."""
        asked = list(zip(queries, map(Random, seeds if temperature else queries), strict=True))
        answers = [
            answer
            for chunk in _chunks(asked, self.answered_at_once)
            for answer in self._answer([query for query, _ in chunk], temperature, [rng for _, rng in chunk])
        ]
        return [Branch(query, tuple(answer)) for query, answer in zip(queries, answers, strict=True)]

    def text(self, branch: Branch) -> str:
        return self.prompter.text(list(branch.answer))

    def log_probs(self, branches: Sequence[Branch], temperature: float = 1) -> Tensor:
        """The distribution at every answer token, branch after branch: tokens × vocabulary."""
        logits = [self._logits(chunk) for chunk in _chunks(branches, self.scored_at_once)]
        return self.vocabulary.log_probs(torch.cat(logits) if len(logits) > 1 else logits[0], temperature)

    def expect(self, branch: Branch) -> None:  # noqa: B027
        """Notice of a branch that will be scored, for a teacher that works elsewhere."""

    def token_log_probs(self, branches: Sequence[Branch], temperature: float = 1) -> Tensor:
        """Of the answers' own tokens alone."""
        log_probs = self.log_probs(branches, temperature)
        return at(log_probs, send([token for branch in branches for token in branch.answer], log_probs.device))

    def total(self, loss: Callable[[slice], Tensor], branches: Sequence[Branch]) -> float:
        """Sums `loss` over slices of the branches. With gradient on, it also backpropagates."""
        parts = []
        for some in self._slices(branches):
            part = loss(some)
            if part.requires_grad:
                part.backward()
            parts.append(part.detach())
        return sum(part.item() for part in parts)

    def _slices(self, branches: Sequence[Branch]) -> Iterator[slice]:
        """A loss holds several rows of the vocabulary for each token, so long answers go fewer at a time."""
        room = LOGITS_AT_ONCE[self.network.device.type] // self.vocabulary.size
        start = tokens = 0
        for index, (_, answer) in enumerate(branches):
            if index > start and (tokens + len(answer) > room or index - start == self.scored_at_once):
                yield slice(start, index)
                start, tokens = index, 0
            tokens += len(answer)
        if branches:
            yield slice(start, len(branches))

    @abstractmethod
    def _answer(self, queries: list[str], temperature: float, rngs: list[Random]) -> list[list[int]]: ...

    @abstractmethod
    def _logits(self, branches: Sequence[Branch]) -> Tensor: ...


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
