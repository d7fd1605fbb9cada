"""Packing completions side by side into one row, so that a single pass scores them all.

A batch with a row for each completion would need a copy of the prefix's keys and values in each
row. One row needs one copy. Its positions and its mask make every completion behave as if it alone
followed the prefix.

Take two answers, `a b c` and `d e`, to the question `P Q`, and the answer `f g` to the question
`R S`. A question is packed once. An answer's last token is left out, since it predicts nothing.

    token       P  Q  a  b  d  R  S  f
    position    0  1  2  3  2  0  1  2      counted from the end of the prefix

    P sees      x
    Q sees      x  x                        its output predicts a, and also d
    a sees      x  x  x                     predicts b
    b sees      x  x  x  x                  predicts c
    d sees      x  x  .  .  x               predicts e
    R sees      .  .  .  .  .  x
    S sees      .  .  .  .  .  x  x         predicts f
    f sees      .  .  .  .  .  x  x  x      predicts g

Every token also sees the whole prefix.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from video_opd.engine.session import Completion
from video_opd.processing.prompt_builder import PromptBuilder

# The mask among a row's tokens takes the square of this.
MAX_ROW_TOKENS = 2048


class PackedRow(NamedTuple):
    """The inputs of one pass over some completions. The tensors are on the CPU."""

    tokens: list[int]
    positions: Tensor  # of each token, counted from the end of the prefix
    visible: Tensor | None  # tokens × tokens; None for a long completion, which has its own row
    predictors: Tensor  # for each answer token, the index of the token whose output predicts it
    branches: list[list[int]]  # for each completion, the indices of its question and its answer


class _Segment(NamedTuple):
    """A question or an answer, as indices into its row."""

    indices: range
    context: range  # the question that an answer follows; a question has none


class RowPacker:
    """Divides completions among rows, and packs each row."""

    def __init__(self, prompt_builder: PromptBuilder) -> None:
        self._prompt_builder = prompt_builder
        self._questions: dict[str, tuple[int, ...]] = {}

    def question(self, query: str) -> tuple[int, ...]:
        """Return the tokens between the prefix and the answer. Each query is tokenized once."""
        if query not in self._questions:
            self._questions[query] = tuple(self._prompt_builder.question(query))
        return self._questions[query]

    def split(self, completions: Sequence[Completion]) -> Iterator[slice]:
        """Yield the completions of each row, with as many in a row as fit.

        Memory then does not grow with the square of all their tokens.
        """
        start = 0
        row_queries: set[str] = set()
        row_length = 0

        for index, completion in enumerate(completions):
            added_length = self._added_length(completion, row_queries)
            overflows = added_length > 0 and row_length + added_length > MAX_ROW_TOKENS

            # An empty row takes a completion of any length.
            if row_queries and overflows:
                yield slice(start, index)
                start = index
                row_queries = set()
                row_length = 0

            row_length += self._added_length(completion, row_queries)
            row_queries.add(completion.query)

        yield slice(start, len(completions))

    def pack(self, completions: Sequence[Completion]) -> PackedRow:
        """Pack the completions that `split` has put into one row."""
        tokens: list[int] = []
        positions: list[int] = []
        segments: list[_Segment] = []

        def append(segment_tokens: Sequence[int], context: range) -> range:
            """Add a segment whose positions go on from its context's, and return its indices."""
            length = len(segment_tokens)
            first_index = len(tokens)
            first_position = len(context)

            indices = range(first_index, first_index + length)
            tokens.extend(segment_tokens)
            positions.extend(range(first_position, first_position + length))
            segments.append(_Segment(indices, context))
            return indices

        predictors: list[int] = []
        branches = []
        indices_by_query: dict[str, range] = {}
        for query, answer in completions:
            if query not in indices_by_query:
                indices_by_query[query] = append(self.question(query), context=range(0))
            question_indices = indices_by_query[query]
            answer_indices = append(answer[:-1], context=question_indices)
            predictors += [question_indices[-1], *answer_indices]
            branches.append([*question_indices, *answer_indices])

        # A row over the limit holds the tokens of just one completion, so it needs no mask.
        visible = None
        if len(tokens) <= MAX_ROW_TOKENS:
            visible = _visibility(segments, len(tokens))
        return PackedRow(
            tokens=tokens,
            positions=torch.tensor(positions),
            visible=visible,
            predictors=torch.tensor(predictors),
            branches=branches,
        )

    def _added_length(self, completion: Completion, row_queries: set[str]) -> int:
        """Return how many tokens a completion adds to a row that holds these queries."""
        length = len(completion.answer[:-1])
        if completion.query not in row_queries:
            length += len(self.question(completion.query))
        return length


def _visibility(segments: Sequence[_Segment], row_length: int) -> Tensor:
    """Return the matrix in the module's docstring: whether token i sees token j."""
    visible = torch.zeros(row_length, row_length, dtype=torch.bool)
    for indices, context in segments:
        own = slice(indices.start, indices.stop)
        question = slice(context.start, context.stop)
        visible[own, own] = True
        visible[own, question] = True

    # No token sees a later one.
    return visible.tril()
