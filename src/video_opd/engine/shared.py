"""The fast path: the prefix runs once, and every branch reads its keys and values."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine.attention import Branches, Recorder
from video_opd.engine.decoding import DecodeRequest, decoder_of
from video_opd.engine.language import LanguageModel
from video_opd.engine.session import Completion, LocalSession
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import Prefix
from video_opd.utils.batching import batched_call

_ROW_TOKENS = 2048  # the mask among them takes the square of this


class Row(NamedTuple):
    """Branches packed side by side. Rollouts of one query share its tokens too."""

    tokens: list[int]
    positions: Tensor  # counted from the end of the prefix
    visible: Tensor | None  # tokens × tokens; None for a long branch that has the row to itself
    predictors: Tensor  # for each answer token, the index of the token before it


class SharedSession(LocalSession):
    answered_at_once = 64
    scored_at_once = 16

    def __init__(self, model: Model, prefix: Prefix, features: Tensor, train: bool) -> None:
        super().__init__(model, train)
        assert model.family
        self._language, self._device, layout = LanguageModel(model), model.device, prefix.layout
        self._first_position, recorder = (
            layout["next_position"],
            Recorder(len(self._language.layers)),
        )
        self._questions: dict[str, tuple[int, ...]] = {}
        with self._running(gradient=train):
            embedded, *deeper = model.family.levels(features)
            hidden = self._language.embed(layout["input_ids"]).index_copy(
                1, layout["visual"], embedded[None]
            )
            self._output = self._language.run(
                hidden, layout["positions"], recorder, layout["visual"], deeper
            )
            self._recorded, self.passes = recorder.take(), 1
            # Branches read detached views. Their gradients add up there, and go through the prefix once.
            self._prefix = [(_detached(key), _detached(value)) for key, value in self._recorded]

    def _backward_prefix(self) -> None:
        reached = [
            (tensor, view.grad)
            for recorded, views in zip(self._recorded, self._prefix, strict=True)
            for tensor, view in zip(recorded, views, strict=True)
            if view.grad is not None
        ]
        if (
            reached and self._model.shards
        ):  # the ranks exchange a gradient for every weight, even if it is zero
            reached.append((self._output, torch.zeros_like(self._output)))
            self._model.shards.begin_backward(of_prefix=True)
        if reached:
            torch.autograd.backward(
                [tensor for tensor, _ in reached], [grad for _, grad in reached]
            )

    def _logits(self, branches: Sequence[Completion]) -> Tensor:
        hidden = [self._run(self._pack(branches[some])) for some in self._rows(branches)]
        return self._language.head(torch.cat(hidden) if len(hidden) > 1 else hidden[0])

    def _answer(
        self, queries: list[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        answers = []
        for some in self._rows([Completion(query, ()) for query in queries]):
            request = DecodeRequest(
                self._prefix,
                self._first_position,
                [*map(self._question, queries[some])],
                rngs[some],
            )
            answers += batched_call(decoder_of(self._model).decode, request, temperature)
        return answers

    def _run(self, row: Row) -> Tensor:
        tokens = to_device(row.tokens, self._device)[None]
        rest = (
            to_device(row.positions + self._first_position, self._device)[None],
            Branches(self._prefix, row.visible),
        )
        language, has_gradient = self._language, torch.is_grad_enabled()
        hidden = (
            language.run(language.embed(tokens), *rest)
            if has_gradient
            else language.run_few(tokens, *rest)
        )
        return hidden[0, to_device(row.predictors, self._device)]

    def _slices(self, branches: Sequence[Completion]) -> Iterator[slice]:
        """A backward pass follows each row, which frees its activations, and is what a sharded model's ranks expect."""
        for outer in super()._slices(branches):
            yield from (
                slice(outer.start + r.start, outer.start + r.stop)
                for r in self._rows(branches[outer])
            )

    def _rows(self, branches: Sequence[Completion]) -> Iterator[slice]:
        """As many to a row as fit, so that memory does not grow with the square of all their tokens."""
        row: dict[str, int] = {}  # the tokens of each query in it, with those of its answers
        start = 0
        for index, (query, answer) in enumerate(branches):
            more = len(answer[:-1]) + (0 if query in row else len(self._question(query)))
            if row and more and sum(row.values()) + more > _ROW_TOKENS:
                yield slice(start, index)
                start, row = index, {}
            row[query] = row.get(query, len(self._question(query))) + len(answer[:-1])
        yield slice(start, len(branches))

    def _question(self, query: str) -> tuple[int, ...]:
        if query not in self._questions:
            self._questions[query] = tuple(self.prompt_builder.question(query))
        return self._questions[query]

    def _pack(self, branches: Sequence[Completion]) -> Row:
        tokens: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        questions: dict[str, range] = {}
        blocks: list[
            tuple[range, range]
        ] = []  # some tokens, and the earlier ones that they all see

        def add(ids: Sequence[int], after: range) -> range:
            blocks.append((range(len(tokens), len(tokens) + len(ids)), after))
            tokens.extend(ids)
            positions.extend(range(len(after), len(after) + len(ids)))
            return blocks[-1][0]

        for query, answer in branches:
            if query not in questions:
                questions[query] = add(self._question(query), range(0))
            predictors += [questions[query][-1], *add(answer[:-1], questions[query])]
        if len(tokens) > _ROW_TOKENS:
            return Row(tokens, torch.tensor(positions), None, torch.tensor(predictors))
        visible = torch.zeros(len(tokens), len(tokens), dtype=torch.bool)
        for own, earlier in blocks:
            visible[own.start : own.stop, own.start : own.stop] = True
            visible[own.start : own.stop, earlier.start : earlier.stop] = True
        return Row(tokens, torch.tensor(positions), visible.tril(), torch.tensor(predictors))


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
