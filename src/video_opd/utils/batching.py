"""Work that is written for one video, run for several at once so that they share the model's passes.

Each piece of work is a coroutine. It runs until it needs `together`, and then waits for the others to get there.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable
from itertools import islice
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

Request = TypeVar("Request")
Result = TypeVar("Result")


class _Work(greenlet):
    """Once it is dead, `last` is its result. Until then it is the call that it waits for, and its request."""

    last: Any


def batched_call(run: Callable[..., list[Result]], request: Request, *shared: Hashable) -> Result:
    """`run(requests, *shared)` gives a result for each. Set none of torch's modes around this: all work shares them."""
    if isinstance(work := getcurrent(), _Work) and work.parent is not None:
        return work.parent.switch(((run, *shared), request))
    return run([request], *shared)[0]


def run_batched(works: Iterable[Callable[[], Result]], width: int) -> Generator[Result]:
    """Their results in order, `width` at a time. The next is taken from `works` only when the last has had to wait."""
    works = iter(works)
    while True:
        wave: list[_Work] = []
        try:
            for each in islice(works, width):
                wave.append(work := _Work(each))
                work.last = work.switch()
            while waiting := [work for work in wave if not work.dead]:
                _serve(waiting)
        finally:
            for work in wave:
                if not work.dead:
                    work.throw()
        if not wave:
            return
        yield from (work.last for work in wave)


def _serve(waiting: list[_Work]) -> None:
    calls: dict[Any, list[_Work]] = defaultdict(list)
    for work in waiting:
        calls[work.last[0]].append(work)
    for (run, *shared), its in calls.items():
        try:
            results = run([work.last[1] for work in its], *shared)
        except Exception as error:  # in the work, which knows what to say of it
            its[0].last = its[0].throw(error)
        else:
            for work, result in zip(its, results, strict=True):
                work.last = work.switch(result)
