"""The fast path: the prefix runs once, and every completion reads what the layers kept of it.

The model is causal, so the prefix does not depend on what follows it, and all that a later token
needs of it is each layer's state. A session records those when it opens. Scoring (packing.py) and
generating (decoding.py) then run only the few tokens after the video.

The backward pass has stages, so that it too goes through the video only once:

1. The losses are backpropagated through the output head, for as many logits as fit in memory.
2. Those gradients go back through the completions' pass. It has read detached views of the recorded
   states, so it stops at those, adds to their `.grad`, and frees its activations.
3. The summed gradients of the views are sent back through the prefill.

By the chain rule this is the gradient of the whole loss, and memory does not grow with the number
of completions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from video_opd.engine.decoding import decode
from video_opd.engine.packing import RowPacker
from video_opd.engine.passes import (
    MAX_PACK_TOKENS,
    PrefixRequest,
    ScoringRow,
    fill,
    plan_row_passes,
    run_prefixes,
    run_rows,
)
from video_opd.engine.sequences import DecodeRequest
from video_opd.engine.session import Completion, LocalSession, LossRequest, torch_modes
from video_opd.engine.states import LayerState, PrefixState
from video_opd.models.kernels import join
from video_opd.models.model import Model
from video_opd.processing.prompt_builder import Prefix
from video_opd.utils.batching import batched_call

# With linear attention, each answer that is being generated holds tens of megabytes of state.
MAX_RECURRENT_ANSWERS = 16


@dataclass(frozen=True)
class _LossSlice:
    """The completions of one row, with the loss that is wanted of them."""

    request: LossRequest
    part: slice
    row: ScoringRow
    values: list[Tensor]  # collects the losses of all the request's slices

    @property
    def answer_tokens(self) -> int:
        """How many tokens its answers have."""
        return len(self.row.packed.predictors)


class SharedSession(LocalSession):
    """A session that runs the prefix when it opens. `features` is the vision tower's output.

    Under `run_batched`, it shares its passes with the sessions of the other tasks.
    """

    answered_at_once = 64
    scored_at_once = 16

    def __init__(self, model: Model, prefix: Prefix, features: Tensor, *, train: bool) -> None:
        super().__init__(model, train=train)
        self._packer = RowPacker(model.prompt_builder)
        self._first_position: int = prefix.layout["next_position"]
        self._expected: dict[Completion, Tensor] = {}  # the hidden states that predict each answer
        if model.is_recurrent:
            self.answered_at_once = min(self.answered_at_once, MAX_RECURRENT_ANSWERS)

        # A long video gains nothing by waiting for others, and its features take much memory.
        request = PrefixRequest(prefix, features)
        if 2 * prefix.length > MAX_PACK_TOKENS:
            (self._prefilled,) = run_prefixes([request], model, train)
        else:
            self._prefilled = batched_call(run_prefixes, request, model, train)
        self.passes = 1

        # Completions read these views, where their gradients wait for the last stage.
        self._prefix: PrefixState = []
        with self._running(gradient=train):
            for state in self._prefilled.states:
                self._prefix.append(_detached_state(state))

    def expect(self, completions: Sequence[Completion]) -> None:
        """Run the completions through the layers now, in passes that other videos can share."""
        self._require_current_weights()
        hidden = batched_call(_hidden_states, self._rows(completions), self._model)

        lengths = [len(completion.answer) for completion in completions]
        self._expected = dict(zip(completions, hidden.split(lengths), strict=True))

    def _answer(
        self, queries: Sequence[str], temperature: float, rngs: list[Random | None]
    ) -> list[list[int]]:
        # The limit on a row's length also bounds the questions of one request.
        unanswered = [Completion(query, ()) for query in queries]

        answers = []
        for row in self._packer.split(unanswered):
            questions = [self._packer.question(query) for query in queries[row]]
            request = DecodeRequest(self._prefix, self._first_position, questions, rngs[row])
            answers += batched_call(decode, request, self._model, temperature)
        return answers

    def _logits(self, completions: Sequence[Completion]) -> Tensor:
        are_all_expected = self._expected.keys() >= set(completions)
        if are_all_expected:
            hidden = join([self._expected[completion] for completion in completions], 0)
        else:
            (hidden,) = _hidden_states([self._rows(completions)], self._model)

        # The head is as wide as the vocabulary, so it sees only the tokens that predict an answer.
        return self._model.logits(hidden)

    def _rows(self, completions: Sequence[Completion]) -> list[ScoringRow]:
        rows = []
        for part in self._packer.split(completions):
            packed = self._packer.pack(completions[part])
            rows.append(ScoringRow(packed, self._prefix, self._first_position))
        return rows

    def _loss_slices(self, completions: Sequence[Completion]) -> Iterator[slice]:
        """Cut the slices further, so that each is a single row."""
        for outer in super()._loss_slices(completions):
            for row in self._packer.split(completions[outer]):
                yield slice(outer.start + row.start, outer.start + row.stop)

    def _backpropagate(self, requests: Sequence[LossRequest]) -> list[list[Tensor]]:
        sessions = []
        values_by_request: list[list[Tensor]] = []
        slices_by_request = []
        for request in requests:
            session = request.session
            assert isinstance(session, SharedSession)
            sessions.append(session)

            values: list[Tensor] = []  # filled as the request's slices are backpropagated
            values_by_request.append(values)
            slices_by_request.append(session._slices_of(request, values))

        for slices in plan_row_passes(slices_by_request, lambda loss_slice: loss_slice.row):
            self._backward_through_rows(slices)

        # A graph can be gone through only once, so the videos of one prefill go together.
        sessions_by_prefill = defaultdict(list)
        for session in sessions:
            prefill_id = id(session._prefilled.output)
            sessions_by_prefill[prefill_id].append(session)
        for sharing_sessions in sessions_by_prefill.values():
            self._backward_through_prefill(sharing_sessions)
        return values_by_request

    def _slices_of(self, request: LossRequest, values: list[Tensor]) -> list[_LossSlice]:
        slices = []
        for part in self._loss_slices(request.completions):
            (row,) = self._rows(request.completions[part])
            slices.append(_LossSlice(request, part, row, values))
        return slices

    def _backward_through_rows(self, slices: Sequence[_LossSlice]) -> None:
        """Do the first two stages for the rows of one pass."""
        rows = [loss_slice.row for loss_slice in slices]
        hidden = run_rows(rows, self._model)

        gradients = []
        start = 0
        for group in fill(slices, lambda loss_slice: loss_slice.answer_tokens, self._max_tokens):
            end = start + sum(_answer_token_counts(group))
            gradients.append(self._backward_through_head(group, hidden[start:end]))
            start = end

        # One backward pass follows each forward pass, as the other ranks of a sharded model expect.
        if self._model.shards:
            self._model.shards.begin_backward()
        hidden.backward(join(gradients, 0))

    def _backward_through_head(self, slices: Sequence[_LossSlice], hidden: Tensor) -> Tensor:
        """Compute the slices' losses from hidden states, and return those states' gradient."""
        view = _detached(hidden)

        # This ends up with one tensor of logits for each slice.
        logits = [self._model.logits(view)]
        if len(slices) > 1:  # `split` would copy the large gradient of a single one
            token_counts = _answer_token_counts(slices)
            logits = list(logits[0].split(token_counts))

        losses = []
        for loss_slice in slices:
            # Taking the logits out of the list lets them be freed before the loss is computed.
            request = loss_slice.request.of_part(loss_slice.part)
            log_probs = self._normalize(logits.pop(0), request.completions, request.temperature)
            losses.append(request.loss(loss_slice.part, log_probs))
            loss_slice.values.append(losses[-1].detach())
            del log_probs

        torch.autograd.backward(losses)
        assert view.grad is not None
        return view.grad

    def _backward_through_prefill(self, sessions: Sequence["SharedSession"]) -> None:
        """Do the last stage: send the views' summed gradients back through one prefill."""
        outputs = []
        gradients = []
        for session in sessions:
            for recorded, view in session._recorded_with_views():
                if view.grad is not None:
                    outputs.append(recorded)
                    gradients.append(view.grad)
        if not outputs:
            return

        if self._model.shards:
            # The ranks exchange a gradient for every weight, even if it is zero. The last layer's
            # weights that come after its keys and values are reached only from the output.
            output = sessions[0]._prefilled.output
            outputs.append(output)
            gradients.append(torch.zeros_like(output))
            self._model.shards.begin_backward(of_prefix=True)
        torch.autograd.backward(outputs, gradients)

    def _recorded_with_views(self) -> Iterator[tuple[Tensor, Tensor]]:
        for recorded_state, view_state in zip(self._prefilled.states, self._prefix, strict=True):
            yield from zip(recorded_state, view_state, strict=True)


def _answer_token_counts(slices: Sequence[_LossSlice]) -> list[int]:
    return [loss_slice.answer_tokens for loss_slice in slices]


def _hidden_states(rows_by_video: list[list[ScoringRow]], model: Model) -> list[Tensor]:
    """Return the states that predict each video's answers, without a gradient."""
    # A pass mixes the rows of several videos, so each row carries its video's index.
    numbered_rows = []
    for index, rows in enumerate(rows_by_video):
        numbered_rows.append([(index, row) for row in rows])

    parts_by_video: list[list[Tensor]] = [[] for _ in rows_by_video]
    with torch_modes(gradient=False):
        for numbered in plan_row_passes(numbered_rows, lambda pair: pair[1]):
            indices, rows_of_pass = zip(*numbered, strict=True)
            lengths = [len(row.packed.predictors) for row in rows_of_pass]
            parts = run_rows(rows_of_pass, model).split(lengths)
            for index, part in zip(indices, parts, strict=True):
                parts_by_video[index].append(part)
        return [join(parts, 0) for parts in parts_by_video]


def _detached_state(state: LayerState) -> LayerState:
    """Return a state of the same kind, with `_detached` views of its two tensors."""
    first, second = state
    return type(state)(_detached(first), _detached(second))


def _detached(tensor: Tensor) -> Tensor:
    """Return a view of the same memory, at which a backward pass stops and leaves its gradient."""
    return tensor.detach().requires_grad_(tensor.requires_grad)
