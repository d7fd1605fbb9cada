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
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine import session
from video_opd.engine.drafts import Drafter
from video_opd.engine.graphs import Graphs
from video_opd.engine.kv_cache import PADDING, KVCache, Token, first_free_slot
from video_opd.engine.language import LanguageModel
from video_opd.engine.sequences import DecodeRequest, SequenceState, VideoRow
from video_opd.models.model import Model

# For one video in one pass, since the mask has a line over all slots for each of them.
_MAX_QUESTION_TOKENS = 512
# A static pass is padded to a power of two of tokens, and at least to this, so few shapes occur.
_MIN_STATIC_WIDTH = 16
# The cache grows by so many slots at a time, since each move costs a copy and new graphs.
_SLOT_STEP = 512


@dataclass
class _PassPlan:
    """What one pass is fed, and where in its output tokens are to be chosen."""

    tokens_by_row: list[list[Token]] = field(default_factory=list)
    answers: list[SequenceState] = field(default_factory=list)

    # Both have an entry for each token that those answers feed, in the answers' order.
    cells: list[tuple[int, int]] = field(default_factory=list)  # its row and column
    draws: list[float] = field(default_factory=list)


class Decoder:
    """Generates one model's answers.

    If it is `static`, every pass has one of a few shapes, and the cache stays in place for the next
    videos. On a GPU its passes are then replayed as CUDA graphs.
    """

    def __init__(self, model: Model) -> None:
        # The model itself is not kept, or `_decoders` would never let go of it.
        self._language = LanguageModel(model)
        self._drafter = Drafter(model.prompt_builder)
        self._vocabulary = model.vocabulary
        self._max_new_tokens = model.prompt_builder.spec.max_new_tokens
        self._device = model.device
        self._weight_addresses = _weight_addresses(model)

        self.static = model.compiles and not _asks_host_during_pass(model)
        self._graphs = Graphs()
        self._cache: KVCache | None = None
        self._used_slots = 0  # in the fullest row

    def is_stale(self, model: Model) -> bool:
        """Return whether its graphs would read weights that the model has since replaced."""
        return self.static and self._weight_addresses != _weight_addresses(model)

    @torch.inference_mode(mode=False)
    @torch.no_grad()
    def decode(self, requests: list[DecodeRequest], temperature: float) -> list[list[list[int]]]:
        """Return, for each request, the tokens of each of its answers."""
        rows = [VideoRow(request) for request in requests]
        if self._cache is None:
            self._cache = KVCache(like=requests[0].prefix)

        try:
            self._make_room(len(rows), max(row.expected_slots for row in rows))
            self._used_slots = 0
            for row_index, request in enumerate(requests):
                self._cache.load(row_index, request.prefix)
                self._used_slots = max(self._used_slots, first_free_slot(request.prefix))

            while any(row.unfinished for row in rows):
                self._advance(rows, temperature)
        except BaseException:
            # The cache may hold values that are not finite, which no mask can hide.
            self._cache = None
            raise

        if not self.static:
            self._cache = None

        tokens_by_request = []
        for row in rows:
            tokens_by_request.append([answer.tokens for answer in row.answers])
        return tokens_by_request

    def step(self, tokens: Tensor) -> Tensor:
        """Run one pass, from the fields of `Token` × rows × tokens to rows × tokens × hidden size.

        This is what a CUDA graph captures, so it must never wait for the device.
        """
        assert self._cache is not None

        # A static pass reads the unused slots too, so that its shape stays the same.
        max_slots = None if self.static else self._used_slots
        attention = self._cache.begin_pass(tokens, max_slots)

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

        for row in rows:
            row.drop_finished(self._vocabulary.ends[0], self._max_new_tokens)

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
        self._make_room(len(tokens_by_row), self._used_slots)

        width = max(map(len, tokens_by_row))
        if self.static:
            next_power_of_two = 1 << (width - 1).bit_length()
            width = max(_MIN_STATIC_WIDTH, next_power_of_two)

        padded_rows = []
        for row_tokens in tokens_by_row:
            padded_rows.append(row_tokens + [PADDING] * (width - len(row_tokens)))

        # One upload takes all that the pass needs: the fields of `Token` × rows × width.
        tokens = to_device(padded_rows, self._device).permute(2, 0, 1)
        if self.static and tokens.is_cuda:
            return self._graphs.run(self.step, tokens)
        return self.step(tokens)

    def _choose_tokens(self, hidden: Tensor, plan: _PassPlan, temperature: float) -> list[int]:
        """Return the token that the model chooses at each of the plan's cells."""
        width = hidden.shape[1]
        flat_indices = [row * width + column for row, column in plan.cells]
        chunk_size = max(1, session.MAX_LOGITS[self._device.type] // self._vocabulary.size)

        chosen = []
        for start in range(0, len(flat_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            # cells × hidden size
            cell_states = hidden.flatten(0, 1)[to_device(flat_indices[chunk], self._device)]
            logits = self._logits(cell_states)

            # This is the only place where decoding waits for the device.
            chosen += self._vocabulary.choose(logits, temperature, plan.draws[chunk])
        return chosen

    def _logits(self, hidden: Tensor) -> Tensor:
        """Apply the output head, from cells × hidden size to cells × vocabulary."""
        head = self._language.head
        if hidden.is_cpu and head.bias is None:
            # For a few rows, a CPU multiplies twice as fast in this order.
            return (head.weight @ hidden.T).T.contiguous()
        return head(hidden)

    def _make_room(self, rows: int, slots: int) -> None:
        assert self._cache is not None
        has_moved = self._cache.grow(rows, slots, _SLOT_STEP)
        if has_moved:
            # The old graphs would still read and write the cache's old memory.
            self._graphs = Graphs()


_decoders: WeakKeyDictionary[Model, Decoder] = WeakKeyDictionary()


def decoder_of(model: Model) -> Decoder:
    """Return the model's decoder. It is kept, so that its graphs serve one video after another."""
    decoder = _decoders.get(model)
    if decoder is None or decoder.is_stale(model):
        decoder = Decoder(model)
        _decoders[model] = decoder
    return decoder


def release_decoder(model: Model) -> None:
    """Free the decoder's cache, which has grown to the most videos that were decoded together."""
    _decoders.pop(model, None)


def _asks_host_during_pass(model: Model) -> bool:
    """Return whether a pass needs the CPU part way through, which rules out a CUDA graph."""
    # These kinds of rotary embedding change their frequencies with the length of the sequence.
    rope_type = getattr(model.network.get_decoder().rotary_emb, "rope_type", None)
    rope_follows_length = rope_type in ("dynamic", "longrope")

    # Collectives, bitsandbytes and the routing of experts ask the host as well.
    return bool(model.shards or model.placement.bits or model.has_experts or rope_follows_length)


def _weight_addresses(model: Model) -> list[int]:
    if model.shards:
        return []
    return [weight.data_ptr() for weight in model.network.get_decoder().parameters()]
