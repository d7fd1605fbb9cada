"""Packed rows, drafts and the cache's slots, checked by hand with no model."""

from itertools import count
from random import Random
from types import SimpleNamespace

import pytest
import torch

from video_opd.engine.packing import RowPacker
from video_opd.engine.sequences import DecodeRequest, SequenceState, VideoRow
from video_opd.engine.session import Completion
from video_opd.engine.states import KeysAndValues


def tokens_of(text):
    return tuple(text.encode())


@pytest.fixture
def packer():
    """Return a packer whose question for a query is that query's letters."""
    return RowPacker(SimpleNamespace(question=tokens_of))


@pytest.fixture
def row(packer):
    """Return the row in the docstring of packing.py."""
    completions = [
        Completion("PQ", tokens_of("abc")),
        Completion("PQ", tokens_of("de")),
        Completion("RS", tokens_of("fg")),
    ]
    return packer.pack(completions)


def test_a_row_holds_each_question_once_and_no_answers_last_token(row):
    assert bytes(row.tokens) == b"PQabdRSf"


def test_each_answers_positions_follow_its_questions(row):
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 0, 1, 2]


def test_a_token_sees_only_its_own_question_and_answer_so_far(row):
    tokens = torch.tensor(row.tokens)
    seen_by_token = [bytes(tokens[visible].tolist()) for visible in row.visible]
    assert seen_by_token == [b"P", b"PQ", b"PQa", b"PQab", b"PQd", b"R", b"RS", b"RSf"]


def test_each_answer_token_is_predicted_by_the_token_before_it(row):
    assert bytes(row.tokens[index] for index in row.predictors) == b"QabQdSf"


def test_a_completion_that_is_longer_than_a_row_is_alone_and_has_no_mask(packer, monkeypatch):
    monkeypatch.setattr("video_opd.engine.packing.MAX_ROW_TOKENS", 6)
    short = Completion("PQ", tokens_of("abc"))
    long = Completion("RS", tokens_of("abcdefg"))

    assert list(packer.split([short, short, long, short])) == [
        slice(0, 2),
        slice(2, 3),
        slice(3, 4),
    ]
    assert packer.pack([long]).visible is None


@pytest.fixture
def answer():
    """Return a sampled answer with no tokens yet, and a draft of three."""
    return SequenceState(
        first_input=9, first_position=100, owner=2, parent=1, rng=Random(0), draft=[1, 2, 3]
    )


@pytest.mark.parametrize(
    ("chosen", "accepted"),
    [([7, 2, 3, 4], [7]), ([1, 7, 3, 4], [1, 7]), ([1, 2, 3, 4], [1, 2, 3, 4])],
)
def test_choices_are_accepted_up_to_the_first_that_leaves_the_draft(answer, chosen, accepted):
    answer.accept(chosen)
    assert answer.tokens == accepted


def test_a_step_keeps_its_slot_and_its_draw_after_a_wrong_draft(answer):
    free_slots = count(50)
    first_inputs, first_draws = answer.next_inputs(free_slots)

    answer.accept([7, 2, 3, 4])
    answer.draft = []
    (second_input,), second_draws = answer.next_inputs(free_slots)

    assert second_input == first_inputs[1]._replace(id=7)
    assert second_draws == first_draws[1:2]


def test_answers_to_one_question_share_its_slots():
    keys = torch.zeros(1, 1, 10, 4)  # a prefix of 10 tokens
    questions = [tokens_of("PQR"), tokens_of("ST"), tokens_of("PQR")]
    row = VideoRow(DecodeRequest([KeysAndValues(keys, keys)], 10, questions, [None] * 3))

    assert bytes(token.id for token in row.unread_tokens) == b"PQS"
    assert [token.slot for token in row.unread_tokens] == [11, 12, 13]
    assert [answer.parent for answer in row.answers] == [1, 2, 1]
    assert [answer.owner for answer in row.answers] == [3, 4, 5]
