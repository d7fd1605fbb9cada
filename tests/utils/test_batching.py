from functools import partial

import pytest

from video_opd.utils.batching import batched_call, run_batched


def test_work_waits_for_the_others_and_results_keep_their_order():
    calls = []

    def times(requests, factor):
        calls.append((requests, factor))
        return [factor * request for request in requests]

    def work(number):
        return [batched_call(times, number, factor) for factor in range(2, 2 + number % 3)]

    assert list(run_batched((partial(work, n) for n in range(1, 6)), 4)) == [
        [2],
        [4, 6],
        [],
        [8],
        [10, 15],
    ]
    assert calls == [([1, 2, 4], 2), ([2], 3), ([5], 2), ([5], 3)]
    assert work(2) == [4, 6]


def test_an_error_is_raised_in_the_work_and_the_rest_is_unwound():
    ended = []

    def work(name):
        try:
            batched_call(lambda requests: 1 / 0, name)
        except ZeroDivisionError:
            raise KeyError(name) from None
        finally:
            ended.append(name)

    with pytest.raises(KeyError, match="a"):
        list(run_batched((partial(work, name) for name in "abc"), 2))
    assert ended == ["a", "b"]
