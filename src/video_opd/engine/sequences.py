"""The decoder's bookkeeping, on the host: what each answer has so far, and which slots it uses.

kv_cache.py explains slots and owners.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import NamedTuple

from video_opd.engine.states import PrefixState, prefix_length
from video_opd.processing.vocabulary import GREEDY

# Only for the first estimate of the cache's size. The cache grows if answers are longer.
_USUAL_ANSWER_TOKENS = 32


# The owners of free slots and of the prefix's. Questions and answers are numbered from FIRST_OWNER.
NOBODY = -1
EVERYBODY = 0
FIRST_OWNER = 1


class Token(NamedTuple):
    """A token that is fed to a decoding pass, with its place in its video's row."""

    id: int
    position: int
    slot: int  # where its keys and values are written
    owner: int  # the question or answer that it is part of
    parent: int  # an answer's question; a question is its own parent


# Fills the shorter rows of a pass. Slot 0 is for this alone, so no real token ever sees it.
PADDING = Token(id=0, position=0, slot=0, owner=NOBODY, parent=NOBODY)


def first_free_slot(prefix: PrefixState) -> int:
    """Return the slot that follows the padding's and the prefix's."""
    return 1 + prefix_length(prefix)


class DecodeRequest(NamedTuple):
    """The answers that are wanted about one video."""

    prefix: PrefixState
    position: int  # the first after the prefix
    questions: list[tuple[int, ...]]  # one for each answer
    rngs: list[Random | None]  # one for each answer; None is for a greedy one


@dataclass
class SequenceState:
    """An answer that is being generated.

    Its inputs are numbered by *step*: the output at step n chooses the answer's token n. The input
    at step 0 is the question's last token, and the input at step n is the answer's token n - 1.
    """

    first_input: int
    first_position: int
    owner: int  # its number in the cache
    parent: int  # its question's number
    rng: Random | None

    tokens: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # a guess at the tokens that come next

    # By step. A step that is fed again, after a wrong draft, keeps its slot and its random draw.
    # So the answer is the one that sampling token by token would give.
    _slots: list[int] = field(default_factory=list)
    _draws: list[float] = field(default_factory=list)

    def next_inputs(self, free_slots: Iterator[int]) -> tuple[list[Token], list[float]]:
        """Return the latest token and the draft, and the draws that choose their successors."""
        latest_token = self.tokens[-1] if self.tokens else self.first_input
        token_ids = [latest_token, *self.draft]
        first_step = len(self.tokens)
        end_step = first_step + len(token_ids)

        while len(self._slots) < end_step:
            self._slots.append(next(free_slots))
            self._draws.append(self.rng.random() if self.rng else GREEDY)

        inputs = []
        for step, token_id in enumerate(token_ids, first_step):
            position = self.first_position + step
            slot = self._slots[step]
            inputs.append(Token(token_id, position, slot, self.owner, self.parent))
        return inputs, self._draws[first_step:end_step]

    def accept(self, chosen: Sequence[int]) -> None:
        """Append the model's choices after `next_inputs`, as far as the draft led it correctly."""
        correct_count = 0
        for chosen_token, drafted_token in zip(chosen, self.draft, strict=False):
            if chosen_token != drafted_token:
                break
            correct_count += 1

        # The next choice is valid too, since all the inputs before it were correct.
        self.tokens += chosen[: correct_count + 1]


class VideoRow:
    """One video's questions and answers, which share a row of the cache."""

    def __init__(self, request: DecodeRequest) -> None:
        first_slot = first_free_slot(request.prefix)
        self.free_slots = count(first_slot)
        owners = count(FIRST_OWNER)

        # Equal questions are read once, all but their last token. Each answer feeds its own copy
        # of that, since the output there chooses its first token.
        self.unread_tokens: list[Token] = []
        owner_of_question = {}
        for question in dict.fromkeys(request.questions):
            owner = next(owners)
            owner_of_question[question] = owner
            for position, token_id in enumerate(question[:-1], request.position):
                slot = next(self.free_slots)
                self.unread_tokens.append(Token(token_id, position, slot, owner, owner))

        self.answers = []
        for question, rng in zip(request.questions, request.rngs, strict=True):
            answer = SequenceState(
                first_input=question[-1],
                first_position=request.position + len(question) - 1,
                owner=next(owners),
                parent=owner_of_question[question],
                rng=rng,
            )
            self.answers.append(answer)
        self.unfinished = list(self.answers)

        answer_slots = _USUAL_ANSWER_TOKENS * len(self.answers)
        self.expected_slots = first_slot + len(self.unread_tokens) + answer_slots

    def take_question_tokens(self, max_tokens: int) -> list[Token]:
        """Remove and return the next question tokens that the model has not read."""
        tokens = self.unread_tokens[:max_tokens]
        del self.unread_tokens[:max_tokens]
        return tokens

    def drop_finished(self, end_token: int, max_tokens: int) -> None:
        """Stop feeding the answers that have ended, or have reached the length limit."""
        unfinished = []
        for answer in self.unfinished:
            has_ended = answer.tokens[-1:] == [end_token]
            if not has_ended and len(answer.tokens) < max_tokens:
                unfinished.append(answer)
        self.unfinished = unfinished
