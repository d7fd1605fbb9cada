"""The fast path: the prefix runs once, and every branch reads its keys and values."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from video_opd.devices import to_device
from video_opd.engine.attention import Branches, Decoder, Recorder
from video_opd.engine.session import Branch, Session
from video_opd.inputs.prompter import Prefix
from video_opd.models.model import Model

_ROW_TOKENS = 2048  # the mask among them takes the square of this


class Row(NamedTuple):
    """Branches packed side by side. Rollouts of one query share its tokens too."""

    tokens: list[int]
    positions: Tensor  # counted from the end of the prefix
    visible: Tensor | None  # tokens × tokens; None for a long branch that has the row to itself
    predictors: Tensor  # for each answer token, the index of the token before it


class SharedSession(Session):
    answered_at_once = 64
    scored_at_once = 16

    def __init__(self, model: Model, prefix: Prefix, features: Tensor, train: bool) -> None:
        super().__init__(model, train)
        assert model.family
        self._decoder, self._head = model.network.get_decoder(), model.network.get_output_embeddings()
        self._device, recorder = model.network.device, Recorder()
        with self._running(gradient=train):
            inputs = model.family.text_inputs(model.network, prefix.inputs, features)
            self._first_position = int(inputs["position_ids"][..., -1].max()) + 1  # a prefix ends in a text token
            inputs["position_ids"] = to_device(inputs["position_ids"], self._device)
            self._decoder(**inputs, use_cache=False, shared=recorder)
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
        if reached:
            torch.autograd.backward([tensor for tensor, _ in reached], [grad for _, grad in reached])

    def _logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = [
            self._run(row.tokens, row.positions, Branches(self._prefix, row.visible))[
                to_device(row.predictors, self._device)
            ]
            for row in self._rows(branches)
        ]
        return self._head(torch.cat(hidden) if len(hidden) > 1 else hidden[0])

    def _answer(self, queries: list[str], temperature: float, rngs: list[Random | None]) -> list[list[int]]:
        rows, each = self._rows([Branch(query, ()) for query in queries]), iter(rngs)
        return [
            answer for row in rows for answer in self._decode(row, temperature, [*islice(each, len(row.predictors))])
        ]

    def _decode(self, row: Row, temperature: float, rngs: list[Random | None]) -> list[list[int]]:
        memory = Decoder(self._prefix, row.visible)
        hidden = self._run(row.tokens, row.positions, memory)[to_device(row.predictors, self._device)]
        positions, live = row.positions[row.predictors], list(range(len(rngs)))
        visible = (
            torch.ones(len(live), len(row.tokens), dtype=torch.bool)
            if row.visible is None
            else row.visible[row.predictors]
        )
        answers: list[list[int]] = [[] for _ in live]
        while True:
            tokens = self.vocabulary.choose(self._next_logits(hidden), temperature, [rngs[i] for i in live])
            for index, token in zip(live, tokens, strict=True):
                answers[index].append(token)
            going = [place for place, token in enumerate(tokens) if token != self.vocabulary.ends[0]]
            if not going or len(answers[live[0]]) == self.prompter.spec.max_new_tokens:
                return answers
            live, positions = [live[place] for place in going], positions[going] + 1
            visible = torch.cat([visible[going], torch.eye(len(going), dtype=torch.bool)], 1)
            memory.show(visible)
            hidden = self._run([tokens[place] for place in going], positions, memory)

    def _next_logits(self, hidden: Tensor) -> Tensor:
        if not hidden.is_cpu or self._head.bias is not None:
            return self._head(hidden)
        return (self._head.weight @ hidden.T).T.contiguous()  # for a few rows, a CPU is twice as fast this way round

    def _run(self, tokens: list[int], positions: Tensor, shared: Branches) -> Tensor:
        return self._decoder(
            input_ids=to_device(tokens, self._device)[None],
            position_ids=to_device(positions + self._first_position, self._device)[None],
            use_cache=False,
            shared=shared,
        ).last_hidden_state[0]

    def _rows(self, branches: Sequence[Branch]) -> Iterator[Row]:
        """As many to a row as fit, so that memory does not grow with the square of all their tokens."""
        asked = {query: self.prompter.question(query) for query in dict.fromkeys(query for query, _ in branches)}
        row: dict[str, int] = {}  # the tokens of each query in it, with those of its answers
        start = 0
        for index, (query, answer) in enumerate(branches):
            more = len(answer[:-1]) + (0 if query in row else len(asked[query]))
            if row and more and sum(row.values()) + more > _ROW_TOKENS:
                yield self._pack(branches[start:index], asked)
                start, row = index, {}
            row[query] = row.get(query, len(asked[query])) + len(answer[:-1])
        yield self._pack(branches[start:], asked)

    def _pack(self, branches: Sequence[Branch], asked: dict[str, list[int]]) -> Row:
        tokens: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        questions: dict[str, range] = {}
        blocks: list[tuple[range, range]] = []  # some tokens, and the earlier ones that they all see

        def add(ids: Sequence[int], after: range) -> range:
            blocks.append((range(len(tokens), len(tokens) + len(ids)), after))
            tokens.extend(ids)
            positions.extend(range(len(after), len(after) + len(ids)))
            return blocks[-1][0]

        for query, answer in branches:
            if query not in questions:
                questions[query] = add(asked[query], range(0))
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
