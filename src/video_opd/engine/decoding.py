"""Generating answers, with as much work in each pass as possible.

A pass over a few tokens costs about as much as a pass over one, since the time goes into reading
the weights. So one pass serves:

- several videos, each in its own row of the cache;
- all the answers about a video, side by side in that row's slots (kv_cache.py);
- several tokens of each answer: its latest token, and a draft of the next ones (drafts.py).

The model's output at each of those tokens chooses the token after it. An answer keeps the choices
up to the first that differs from its draft (sequences.py). Each step of an answer has its own
random draw, so the result is exactly that of sampling one answer alone, token by token.
"""

from dataclasses import dataclass, field

from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine import session
from video_opd.engine.drafts import Drafter
from video_opd.engine.kv_cache import KVCache
from video_opd.engine.language import LanguageModel
from video_opd.engine.recurrent_cache import RecurrentCache
from video_opd.engine.sequences import (
    PADDING,
    DecodeRequest,
    SequenceState,
    Token,
    VideoRow,
    first_free_slot,
)
from video_opd.models.model import Model

# For one video in one pass, since the mask has a line over all slots for each of them.
_MAX_QUESTION_TOKENS = 512
# The cache grows by so many slots at a time, since each move costs a copy.
_SLOT_STEP = 512


@dataclass
class _PassPlan:
    """What one pass is fed, and where in its output tokens are to be chosen."""

    tokens_by_row: list[list[Token]] = field(default_factory=list)
    answers: list[SequenceState] = field(default_factory=list)

    # Both have an entry for each token that those answers feed, in the answers' order.
    cells: list[tuple[int, int]] = field(default_factory=list)  # its row and column
    draws: list[float] = field(default_factory=list)


def decode(
    requests: list[DecodeRequest], model: Model, temperature: float
) -> list[list[list[int]]]:
    """Return, for each request, the tokens of each of its answers."""
    with session.torch_modes(gradient=False):
        return Decoder(model, requests).decode(temperature)


class Decoder:
    """Generates the answers of one batch of videos."""

    def __init__(self, model: Model, requests: list[DecodeRequest]) -> None:
        self._model = model
        self._language = LanguageModel(model)
        self._drafter = Drafter(model.prompt_builder)
        self._vocabulary = model.vocabulary
        self._max_new_tokens = model.prompt_builder.spec.max_new_tokens
        self._device = model.device
        self._rows = [VideoRow(request) for request in requests]

        prefixes = [request.prefix for request in requests]
        self._used_slots = max(map(first_free_slot, prefixes))  # in the fullest row
        self._recurrent_cache = RecurrentCache(prefixes, model.device)

        expected_slots = max(row.expected_slots for row in self._rows)
        self._cache = KVCache(like=prefixes[0])
        self._cache.grow(len(prefixes), expected_slots, _SLOT_STEP)
        for row_index, prefix in enumerate(prefixes):
            self._cache.load(row_index, prefix)

    def decode(self, temperature: float) -> list[list[list[int]]]:
        """Return, for each video, the tokens of each of its answers."""
        while any(row.unfinished for row in self._rows):
            self._advance(self._rows, temperature)

        tokens_by_video = []
        for row in self._rows:
            tokens_by_video.append([answer.tokens for answer in row.answers])
        return tokens_by_video

    def step(self, tokens: Tensor) -> Tensor:
        """Run one pass, and return its hidden states as rows × tokens × hidden size.

        `tokens` is the fields of `Token` × rows × tokens.
        """
        attention = self._cache.begin_pass(tokens, self._used_slots, self._recurrent_cache)
        token_ids = tokens[0]
        positions = tokens[1]
        return self._language.run_few_tokens(token_ids, positions, attention)

    def _advance(self, rows: list[VideoRow], temperature: float) -> None:
        """Run one pass, which adds at least one token to each answer that it feeds."""
        plan = self._plan_pass(rows)
        hidden = self._run_pass(plan.tokens_by_row)
        chosen = self._choose_tokens(hidden, plan, temperature)

        start = 0
        for answer in plan.answers:
            end = start + 1 + len(answer.draft)
            answer.accept(chosen[start:end])
            start = end

        end_token = self._vocabulary.ends[0]
        for row in rows:
            row.drop_finished(end_token, self._max_new_tokens)

    def _plan_pass(self, rows: list[VideoRow]) -> _PassPlan:
        plan = _PassPlan()
        for row_index, row in enumerate(rows):
            row_tokens = row.take_question_tokens(_MAX_QUESTION_TOKENS)
            plan.tokens_by_row.append(row_tokens)

            # A video's answers start in the pass that reads the last of its questions' tokens.
            if row.unread_tokens:
                continue

            for answer in row.unfinished:
                answer.draft = self._draft(answer.tokens)
                inputs, draws = answer.next_inputs(row.free_slots)
                plan.answers.append(answer)
                plan.draws += draws
                for token in inputs:
                    plan.cells.append((row_index, len(row_tokens)))
                    row_tokens.append(token)
        return plan

    def _draft(self, written: list[int]) -> list[int]:
        """Return a draft that cannot carry an answer past its end token or its length limit."""
        # A wrong token could not be taken out of a recurrent state again.
        if self._model.is_recurrent:
            return []

        # A draft that is all correct adds one token more than its own length.
        max_length = self._max_new_tokens - len(written) - 1
        draft = self._drafter.draft(written)[:max_length]

        end_token = self._vocabulary.ends[0]
        if end_token in draft:
            return draft[: draft.index(end_token)]
        return draft

    def _run_pass(self, tokens_by_row: list[list[Token]]) -> Tensor:
        """Pad the rows to one width, and return their hidden states: rows × width × hidden size."""
        for row_tokens in tokens_by_row:
            if row_tokens:
                last_slot = max(token.slot for token in row_tokens)
                self._used_slots = max(self._used_slots, last_slot + 1)
        self._cache.grow(len(tokens_by_row), self._used_slots, _SLOT_STEP)

        width = max(map(len, tokens_by_row))
        if self._model.is_recurrent:
            self._recurrent_cache.begin_pass(tokens_by_row, width)

        padded_rows = []
        for row_tokens in tokens_by_row:
            padding = [PADDING] * (width - len(row_tokens))
            padded_rows.append(row_tokens + padding)

        # One upload takes all that the pass needs: the fields of `Token` × rows × width.
        tokens = to_device(padded_rows, self._device).permute(2, 0, 1)
        return self.step(tokens)

    def _choose_tokens(self, hidden: Tensor, plan: _PassPlan, temperature: float) -> list[int]:
        """Return the token that the model chooses at each of the plan's cells."""
        width = hidden.shape[1]
        flat_indices = [row * width + column for row, column in plan.cells]
        max_logits = session.MAX_LOGITS[self._device.type]
        chunk_size = max(1, max_logits // self._vocabulary.size)

        chosen = []
        for start in range(0, len(flat_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            cell_indices = to_device(flat_indices[chunk], self._device)
            cell_states = hidden.flatten(0, 1)[cell_indices]  # cells × hidden size
            logits = self._model.logits(cell_states)

            # This is the only place where decoding waits for the device.
            chosen += self._vocabulary.choose(logits, temperature, plan.draws[chunk])
        return chosen
