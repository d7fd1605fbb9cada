"""Tasks that pause at a call, so that their requests are served as one batch."""

from functools import partial

import pytest

from video_opd.utils.batching import batched_call, run_batched


class Multiplier:
    """A batched function that records its batches, and a task that calls it."""

    def __init__(self):
        self.batches = []

    def multiply(self, requests, factor):
        self.batches.append((requests, factor))
        return [factor * request for request in requests]

    def task(self, number):
        """Multiply by 2 and then by 3, making `number % 3` of those calls."""
        factors = [2, 3][: number % 3]
        return [batched_call(self.multiply, number, factor) for factor in factors]

    def run_tasks(self, numbers, width):
        tasks = [partial(self.task, number) for number in numbers]
        return list(run_batched(tasks, width))


def test_results_keep_the_order_of_their_tasks():
    results = Multiplier().run_tasks([1, 2, 3, 4, 5], width=4)

    assert results == [[2], [4, 6], [], [8], [10, 15]]


def test_tasks_that_run_together_share_their_calls():
    multiplier = Multiplier()

    multiplier.run_tasks([1, 2, 3, 4, 5], width=4)

    assert multiplier.batches == [([1, 2, 4], 2), ([2], 3), ([5], 2), ([5], 3)]


def test_requests_with_other_shared_arguments_form_another_batch():
    multiplier = Multiplier()
    tasks = [
        partial(batched_call, multiplier.multiply, 1, 10),
        partial(batched_call, multiplier.multiply, 2, 20),
        partial(batched_call, multiplier.multiply, 3, 10),
    ]

    list(run_batched(tasks, 3))

    assert multiplier.batches == [([1, 3], 10), ([2], 20)]


def test_a_call_outside_any_task_runs_by_itself():
    assert Multiplier().task(2) == [4, 6]


def test_an_error_is_raised_inside_a_task_and_the_paused_ones_are_unwound():
    ended = []

    def fail(requests):
        raise ZeroDivisionError

    def task(name):
        try:
            batched_call(fail, name)
        except ZeroDivisionError:
            raise KeyError(name) from None
        finally:
            ended.append(name)

    with pytest.raises(KeyError, match="a"):
        list(run_batched([partial(task, name) for name in "abc"], 2))
    assert ended == ["a", "b"]
