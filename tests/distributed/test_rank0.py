"""Work that only the first rank does, with the other ranks stood in for."""

from contextlib import nullcontext
from unittest import mock

import pytest

from video_opd.distributed.rank0 import (
    Peers,
    on_rank0,
    on_rank0_and_broadcast,
    rank0_context,
    working_with,
)


def first_rank():
    return Peers(is_main_process=True, gather=mock.Mock(side_effect=lambda value: [value, None]))


def second_rank():
    return Peers(is_main_process=False, gather=lambda value: ["the first rank's result", value])


@pytest.mark.parametrize(
    ("peers", "call_count"),
    [(None, 1), (first_rank(), 1), (second_rank(), 0)],
    ids=["alone", "first rank", "second rank"],
)
@pytest.mark.parametrize("decorator", [on_rank0, on_rank0_and_broadcast])
def test_only_the_first_rank_does_the_work(decorator, peers, call_count):
    work = mock.Mock()

    with working_with(peers):
        decorator(work)()

    assert work.call_count == call_count


def test_another_rank_gets_the_first_ranks_result():
    read = on_rank0_and_broadcast(lambda: "its own result")

    with working_with(second_rank()):
        assert read() == "the first rank's result"


@pytest.mark.parametrize(
    ("decorator", "gather_count"), [(on_rank0, 0), (on_rank0_and_broadcast, 1)]
)
def test_a_nested_broadcast_does_not_wait_for_the_other_ranks(decorator, gather_count):
    peers = first_rank()
    inner = on_rank0_and_broadcast(lambda: "result")

    with working_with(peers):
        decorator(inner)()

    assert peers.gather.call_count == gather_count


@pytest.mark.parametrize(
    ("peers", "entered"),
    [(None, "lock"), (first_rank(), "lock"), (second_rank(), None)],
    ids=["alone", "first rank", "second rank"],
)
def test_only_the_first_rank_enters_a_context(peers, entered):
    with working_with(peers), rank0_context(nullcontext("lock")) as resource:
        assert resource == entered
