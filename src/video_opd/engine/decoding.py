"""Writing answers: those about several videos in the same passes, and several tokens of each where a draft holds."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from random import Random
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from video_opd.distributed.devices import to_device
from video_opd.engine import session
from video_opd.engine.attention import KeysAndValues
from video_opd.engine.drafts import Drafter
from video_opd.engine.graphs import Graphs
from video_opd.engine.kv_cache import PADDING, KVCache, Token
from video_opd.engine.language import LanguageModel
from video_opd.models.model import Model
from video_opd.processing.vocabulary import GREEDY

_QUESTION_TOKENS = 512  # of a video in one pass, since the mask is as many rows of all keys
_NARROWEST, _SLOTS_AT_A_TIME, _USUAL_ANSWER = 16, 512, 32


class DecodeRequest(NamedTuple):
    """What is asked about one video."""

    prefix: KeysAndValues
    position: int  # the first after the prefix
    questions: list[tuple[int, ...]]  # one for each answer
    rngs: list[Random | None]  # None is for a greedy answer


@dataclass
class SequenceState:
    first: Token  # its question's last, which it has a copy of
    rng: Random | None
    tokens: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    _slots: list[int] = field(default_factory=list)
    _draws: list[float] = field(default_factory=list)

    def fed(self, free: Iterator[int]) -> list[tuple[Token, float]]:
        """Its latest token and the draft, each with the draw for what follows. A place keeps its slot and its draw."""
        at, ids = len(self.tokens), [self.tokens[-1] if self.tokens else self.first.id, *self.draft]
        while len(self._slots) < at + len(ids):
            self._slots.append(next(free))
            self._draws.append(self.rng.random() if self.rng else GREEDY)
        start, whose = self.first.position, self.first[3:]
        return [
            (Token(id_, start + n, self._slots[n], *whose), self._draws[n])
            for n, id_ in enumerate(ids, at)
        ]

    def accept(self, chosen: Sequence[int]) -> None:
        """Each of `chosen` holds if the draft was right up to it."""
        wrong = (
            at
            for at, (ours, drafted) in enumerate(zip(chosen, self.draft, strict=False))
            if ours != drafted
        )
        self.tokens += chosen[: next(wrong, len(self.draft)) + 1]


class _Row:
    """One video's questions and answers. Equal questions share their tokens."""

    def __init__(self, request: DecodeRequest) -> None:
        self.free, owners = count(1 + request.prefix[0][0].shape[2]), count(1)
        asked = dict(zip(dict.fromkeys(request.questions), owners, strict=False))
        self.unread = deque(
            Token(token, position, next(self.free), owner, owner)
            for question, owner in asked.items()
            for position, token in enumerate(question[:-1], request.position)
        )
        self.answers = self.open = [
            SequenceState(
                Token(
                    question[-1],
                    request.position + len(question) - 1,
                    0,
                    next(owners),
                    asked[question],
                ),
                rng,
            )
            for question, rng in zip(request.questions, request.rngs, strict=True)
        ]
        self.likely_slots = (
            1 + request.prefix[0][0].shape[2] + len(self.unread) + _USUAL_ANSWER * len(self.answers)
        )


class Decoder:
    """With `static`, every pass has one of a few shapes, and the cache stays where it is for the next video."""

    def __init__(self, model: Model) -> None:
        self._language, self._drafter = LanguageModel(model), Drafter(model.prompt_builder)
        self._vocabulary, self._most, self._device = (
            model.vocabulary,
            model.prompt_builder.spec.max_new_tokens,
            model.device,
        )
        # Collectives, experts, bitsandbytes and a RoPE that follows the length all ask the host during a pass.
        follows = getattr(model.network.get_decoder().rotary_emb, "rope_type", None) in (
            "dynamic",
            "longrope",
        )
        is_regular = not (model.shards or model.placement.bits or model.has_experts or follows)
        self.static, self._weights = model.compiles and is_regular, _addresses(model)
        self._cache: KVCache | None = None
        self._graphs, self._slots = Graphs(), 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def decode(self, requests: list[DecodeRequest], temperature: float) -> list[list[list[int]]]:
        """For each request, the tokens of each answer."""
        rows, self._cache = list(map(_Row, requests)), self._cache or KVCache(requests[0].prefix)
        try:
            self._make_room(len(rows), max(row.likely_slots for row in rows))
            for index, request in enumerate(requests):
                self._cache.load(index, request.prefix)
            self._slots = 1 + max(request.prefix[0][0].shape[2] for request in requests)
            while any(row.open for row in rows):
                self._advance(rows, temperature)
        except BaseException:
            self._cache = None  # it may hold what is not finite, which no mask hides
            raise
        self._cache = self._cache if self.static else None
        return [[answer.tokens for answer in row.answers] for row in rows]

    def step(self, tokens: Tensor) -> Tensor:
        """One pass, from the fields of a `Token` × rows × tokens. It never waits for the device."""
        assert self._cache is not None
        attention = self._cache.take(tokens, None if self.static else self._slots)
        return self._language.run_few(tokens[0], tokens[1], attention)

    def _advance(self, rows: list[_Row], temperature: float) -> None:
        fed = [
            [row.unread.popleft() for _ in range(min(len(row.unread), _QUESTION_TOKENS))]
            for row in rows
        ]
        writing, wanted, end = [], [], self._vocabulary.ends[0]
        for index, row in enumerate(rows):
            for answer in () if row.unread else row.open:
                words = takewhile(lambda token: token != end, self._drafter.draft(answer.tokens))
                answer.draft = [*islice(words, self._most - len(answer.tokens) - 1)]
                writing.append(answer)
                for token, draw in answer.fed(row.free):
                    wanted.append((index, len(fed[index]), draw))
                    fed[index].append(token)
        hidden = self._run(fed)
        chosen = self._choose(hidden, wanted, temperature)
        for answer in writing:
            answer.accept([*islice(chosen, 1 + len(answer.draft))])
        for row in rows:
            row.open = [
                answer
                for answer in row.open
                if answer.tokens[-1:] != [end] and len(answer.tokens) < self._most
            ]

    def _run(self, fed: list[list[Token]]) -> Tensor:
        self._slots = max(self._slots, 1 + max(token.slot for row in fed for token in row))
        self._make_room(len(fed), self._slots)
        width = max(map(len, fed))
        width = max(_NARROWEST, 1 << (width - 1).bit_length()) if self.static else width
        padded = to_device(
            [row + [PADDING] * (width - len(row)) for row in fed], self._device
        ).permute(2, 0, 1)
        return (
            self._graphs.run(self.step, padded)
            if self.static and padded.is_cuda
            else self.step(padded)
        )

    def _choose(
        self, hidden: Tensor, wanted: list[tuple[int, int, float]], temperature: float
    ) -> Iterator[int]:
        head, at_once = (
            self._language.head,
            max(1, session.LOGITS_AT_ONCE[self._device.type] // self._vocabulary.size),
        )
        for some in (wanted[start : start + at_once] for start in range(0, len(wanted), at_once)):
            rows = hidden.flatten(0, 1)[
                to_device([row * hidden.shape[1] + at for row, at, _ in some], self._device)
            ]
            # For a few rows, a CPU is twice as fast the other way round.
            logits = (
                (head.weight @ rows.T).T.contiguous()
                if rows.is_cpu and head.bias is None
                else head(rows)
            )
            yield from self._vocabulary.choose(logits, temperature, [draw for *_, draw in some])

    def _make_room(self, rows: int, slots: int) -> None:
        assert self._cache is not None
        if self._cache.grow(rows, slots, _SLOTS_AT_A_TIME):
            self._graphs = Graphs()


_decoders: WeakKeyDictionary[Model, Decoder] = WeakKeyDictionary()


def decoder_of(model: Model) -> Decoder:
    """The same one while the weights lie where they did, so that its graphs serve video after video."""
    kept = _decoders.get(model)
    if kept is None or (kept.static and kept._weights != _addresses(model)):
        kept = _decoders[model] = Decoder(model)
    return kept


def release_decoder(model: Model) -> None:
    """Frees the cache, which has grown to the most videos that were decoded at once."""
    _decoders.pop(model, None)


def _addresses(model: Model) -> list[int]:
    return (
        []
        if model.shards
        else [weight.data_ptr() for weight in model.network.get_decoder().parameters()]
    )
