"""Plug-ins: a user's own reward, teacher loss or sampler, as MODULE:FUNCTION or as the function.

A name is imported only when the function is needed, so opening a stored run executes no code.
"""

import functools
import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from video_opd.utils.errors import UserError, first_line

# Angle brackets come from functions that were given directly, as in "__main__:<lambda>".
_PLUGIN_NAME = re.compile(r"[\w.]+:[\w.<>]+")
_CONSTANT_TYPES = (bool, int, float, str, type(None))

Function = Callable[..., Any]


def plugin_name(choice: str | Function) -> str:
    """Return the name under which a run stores a built-in choice or a plug-in."""
    if isinstance(choice, str):
        return choice
    if isinstance(choice, functools.partial):
        return plugin_name(choice.func)

    named = choice if hasattr(choice, "__qualname__") else type(choice)
    return f"{named.__module__}:{named.__qualname__}"


Choice = Annotated[str | Function, PlainSerializer(plugin_name, when_used="json")]


def built_in_or_plugin(built_in: Collection[str]) -> BeforeValidator:
    """Return a validator for a setting that takes one of these names, or a plug-in."""

    def validate(choice: Any) -> Any:
        is_known_name = isinstance(choice, str) and choice in built_in
        if is_known_name or is_plugin(choice):
            return choice
        raise ValueError(f"It is one of {', '.join(built_in)}, or package.module:function")

    return BeforeValidator(validate)


def is_plugin(choice: object) -> bool:
    """Return whether a setting's value is a user's function, and not a built-in choice."""
    if isinstance(choice, str):
        return bool(_PLUGIN_NAME.fullmatch(choice))
    return callable(choice)


def load_plugin(choice: str | Function, flag: str) -> Function:
    """Return a plug-in's function. `flag` names its setting in an error."""
    if not isinstance(choice, str):
        return choice

    # The current folder comes last, so that a file in it cannot stand in for a library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(choice)
    except Exception as error:
        raise UserError(
            f"{flag} {choice} cannot be loaded: {first_line(error)}. "
            "Is it in this folder, or installed? In Python, give the function itself."
        ) from error

    if not callable(function):
        raise UserError(f"{flag} {choice} is a {type(function).__name__}. Give a function.")
    return function


def source_hash(function: Function) -> str:
    """Return a hash of a function's source, with the helpers and constants of its module it uses.

    The rest of its file is left out, so a script can raise `steps` and still resume its run.
    """
    text = "\n".join(_source_parts(function, seen=set()))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _source_parts(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield the text that defines a value, and then that of the values that it refers to."""
    if _is_constant(value):
        yield repr(value)
        return
    if id(value) in seen or not callable(value):  # such as a list, which may change as a run goes
        return
    seen.add(id(value))

    if isinstance(value, FunctionType | type):
        yield _source_text(value)
    for referenced in _referenced_values(value):
        yield from _source_parts(referenced, seen)


def _referenced_values(function: Any) -> list[Any]:
    """Return what a callable's behaviour depends on, other than its own text."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__func__, *getattr(function.__self__, "__dict__", {}).values()]
    if isinstance(function, type):
        return [member for member in vars(function).values() if isinstance(member, FunctionType)]
    if not isinstance(function, FunctionType):  # an object with `__call__`
        return [type(function), *getattr(function, "__dict__", {}).values()]

    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += inspect.getclosurevars(function).nonlocals.values()
    for name in _names_used(function.__code__):
        value = function.__globals__.get(name)
        if _is_constant(value) or getattr(value, "__module__", None) == function.__module__:
            values.append(value)
    return values


def _names_used(code: CodeType) -> Iterator[str]:
    """Yield the names that a function looks up, in its comprehensions and inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _source_text(definition: FunctionType | type) -> str:
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):  # it was typed at a prompt, and only its bytecode is left
        code = getattr(definition, "__code__", None)
        if code is None:
            return definition.__qualname__
        constants = [value for value in code.co_consts if _is_constant(value)]
        return repr((code.co_code, code.co_names, constants))


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_constant(item) for item in value)
    return isinstance(value, _CONSTANT_TYPES)
