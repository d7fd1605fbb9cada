"""`--reward package.module:function`: a plain function, which is given what its parameters name."""

import inspect
import math
import numbers
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from video_opd.grounding.answers import parse_spans
from video_opd.objectives.method import Answer
from video_opd.utils.errors import UserError, first_line

_OFFERED: dict[str, Callable[[Answer], Any]] = {
    "answer": lambda a: a.text,
    "spans": lambda a: parse_spans(a.text),
    "labels": lambda a: list(a.sample.spans),
    "absent": lambda a: a.sample.absent,
    "query": lambda a: a.sample.query,
    "video": lambda a: a.sample.video,
    "duration": lambda a: a.duration,
}


@cache
def _load(name: str) -> tuple[Callable[..., Any], list[str]]:
    sys.path.append(str(Path.cwd()))  # last, so that a file here cannot stand in for a library
    try:
        parameters = inspect.signature(function := pkgutil.resolve_name(name)).parameters.values()
    except Exception as error:
        raise UserError(
            f"--reward {name} cannot be loaded: {first_line(error)}. Is it in this folder?"
        ) from error
    if unknown := [
        p.name
        for p in parameters
        if p.name not in _OFFERED and p.default is p.empty and p.kind < p.VAR_KEYWORD
    ]:
        raise UserError(
            f"--reward {name} asks for {unknown[0]!r}. Its parameters may be {', '.join(_OFFERED)}."
        )
    return function, [
        each
        for each in _OFFERED
        if any(p.name == each or p.kind == p.VAR_KEYWORD for p in parameters)
    ]


def asked_for(name: str) -> list[str]:
    return _load(name)[1]


def own_reward(name: str) -> Callable[[Answer], float]:
    function, wanted = _load(name)

    def reward(answer: Answer) -> float:
        about = f"the answer {answer.text[:80]!r} to {answer.sample.query[:80]!r}"
        try:
            value = function(**{each: _OFFERED[each](answer) for each in wanted})
        except Exception as error:
            raise UserError(f"--reward {name} raised {error!r:.200} on {about}.") from error
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise UserError(
                f"--reward {name} gave {value!r:.80} for {about}. It must give a finite number."
            )
        return float(value)

    return reward
