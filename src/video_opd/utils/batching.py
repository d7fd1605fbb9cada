"""Running code that is written for one video on several at once, so that they share forward passes.

Each task runs in a greenlet, which is a coroutine that needs no `await`. It runs until it reaches a
`batched_call`, and pauses there. Once all tasks have paused, their requests are served as a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from greenlet import getcurrent, greenlet

Request = TypeVar("Request")
Result = TypeVar("Result")


class _Call(NamedTuple):
    """A function and its shared arguments. Requests can be batched only if these are equal."""

    function: Callable[..., list[Any]]
    shared_arguments: tuple[Hashable, ...]


class _Task(greenlet):
    """One task. While it is paused it has a `call` and a `request`, and once dead a `result`."""

    call: _Call
    request: Any
    result: Any

    def record(self, handed_back: Any) -> None:
        """Keep what the task handed back when it paused or ended."""
        if self.dead:
            self.request = None  # it may hold large tensors
            self.result = handed_back
        else:
            self.call, self.request = handed_back


def batched_call(run: Callable[..., list[Result]], request: Request, *shared: Hashable) -> Result:
    """Return the result of one request, batched with those of the other tasks if there are any.

    `run(requests, *shared)` must return a result for each request. Set none of torch's modes, such
    as `no_grad`, around this call: they belong to the thread, which all tasks share.
    """
    task = getcurrent()
    if isinstance(task, _Task) and task.parent is not None:
        # This pauses the task. It continues when `_serve` switches back with the result.
        return task.parent.switch((_Call(run, shared), request))
    return run([request], *shared)[0]


def run_batched(works: Iterable[Callable[[], Result]], width: int) -> Generator[Result]:
    """Run the functions as tasks, `width` at a time, and yield their results in order.

    The next function is taken from `works` only once the one before it has paused or ended.
    """
    remaining = iter(works)
    while True:
        results = _run_together(islice(remaining, width))
        if not results:
            return
        yield from results
        del results  # or they would stay in memory while the next batch runs


def _run_together(functions: Iterator[Callable[[], Result]]) -> list[Result]:
    """Run the functions as tasks until all have ended, and return their results."""
    tasks: list[_Task] = []
    try:
        for function in functions:
            task = _Task(function)
            tasks.append(task)
            task.record(task.switch())

        while _paused(tasks):
            _serve(_paused(tasks))
    finally:
        # After an error, unwind the tasks that are still paused, so that they clean up.
        for task in _paused(tasks):
            task.throw()
    return [task.result for task in tasks]


def _paused(tasks: list[_Task]) -> list[_Task]:
    return [task for task in tasks if not task.dead]


def _serve(paused_tasks: list[_Task]) -> None:
    """Make each call that tasks wait for, and let those tasks run until they pause again."""
    tasks_by_call: dict[_Call, list[_Task]] = defaultdict(list)
    for task in paused_tasks:
        tasks_by_call[task.call].append(task)

    for call, tasks in tasks_by_call.items():
        try:
            results = call.function([task.request for task in tasks], *call.shared_arguments)
        except Exception as error:
            # It is raised inside a task, which can explain it. The others stay paused.
            first_task = tasks[0]
            first_task.record(first_task.throw(error))
        else:
            for task, result in zip(tasks, results, strict=True):
                task.record(task.switch(result))
