"""The states of linear attention while answers are generated: one for each question and answer.

A question starts from its video's state, and an answer from its question's. A token cannot be taken
out of such a state again, so these models generate without drafts.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from video_opd.engine.linear_attention import Branches, DeltaRule, stack_states, unstack_states
from video_opd.engine.sequences import Token
from video_opd.engine.states import PrefixState, RecurrentState


class _Writer(NamedTuple):
    """A question or an answer, by its video's row and its numbers there."""

    row: int
    owner: int
    parent: int

    @property
    def is_question(self) -> bool:
        """Whether it is a question, which is its own parent."""
        return self.owner == self.parent


class RecurrentCache:
    """Keeps the states of every layer with linear attention, from one decoding pass to the next."""

    def __init__(self, prefixes: Sequence[PrefixState], device: torch.device) -> None:
        self._prefixes = prefixes
        self._device = device
        self._states: dict[int, dict[_Writer, RecurrentState]] = defaultdict(dict)  # by layer
        self._groups: list[tuple[list[_Writer], Branches]] = []

    def begin_pass(self, tokens_by_row: Sequence[Sequence[Token]], width: int) -> None:
        """Note whose tokens the next pass reads. Its rows are padded to `width`."""
        questions: dict[_Writer, list[int]] = defaultdict(list)
        answers: dict[_Writer, list[int]] = defaultdict(list)
        for row, tokens in enumerate(tokens_by_row):
            for column, token in enumerate(tokens):
                writer = _Writer(row, token.owner, token.parent)
                runs = questions if writer.is_question else answers
                runs[writer].append(row * width + column)

        # An answer can begin in the pass that ends its question, so the questions go first.
        self._groups = []
        for runs in (questions, answers):
            if runs:
                writers = list(runs)
                branches = Branches(list(runs.values()), self._device)
                self._groups.append((writers, branches))

        # An answer that is not fed has ended. Its state would keep its whole last batch in memory.
        for states in self._states.values():
            unfed_writers = states.keys() - answers.keys()
            for writer in unfed_writers:
                if not writer.is_question:
                    del states[writer]

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Advance the states by a pass's inputs, and return rows × tokens × width of outputs."""
        rows, width, _ = inputs.shape
        recalled = inputs.new_zeros(rows * width, rule.width)

        for writers, branches in self._groups:
            before = self._stacked_states(layer, writers)
            outputs, after = rule.advance(branches.gather(inputs), branches.lengths, before)
            for writer, state in zip(writers, unstack_states(after), strict=True):
                self._states[layer][writer] = state
            recalled = branches.scatter(outputs, recalled)
        return recalled.unflatten(0, (rows, width))

    def _stacked_states(self, layer: int, writers: Sequence[_Writer]) -> RecurrentState:
        """Return the writers' states as that of a batch, with a row for each."""
        states = [self._state_of(layer, writer) for writer in writers]
        return stack_states(states)

    def _state_of(self, layer: int, writer: _Writer) -> RecurrentState:
        """Return a writer's own state, or else the one that it starts from."""
        states = self._states[layer]
        question = writer._replace(owner=writer.parent)
        prefix = self._prefixes[writer.row]
        state = states.get(writer) or states.get(question) or prefix[layer]
        assert isinstance(state, RecurrentState)
        return state
