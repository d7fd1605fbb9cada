"""Plug-ins: a user's own reward, teacher loss or sampler, as MODULE:FUNCTION or as the function.

A name is imported only when the function is needed, so opening a stored run executes no code.
"""

import ast
import dis
import functools
import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from video_opd.utils.errors import UserError, first_line

# MODULE:FUNCTION, where both may hold dots. A function that was given directly is stored under a
# name of this form too, which is where angle brackets come from: "__main__:main.<locals>.<lambda>".
_PLUGIN_NAME = re.compile(r"[\w.<>-]+:[\w.<>]+")
_CONSTANT_TYPES = (bool, int, float, str, type(None))

Function = Callable[..., Any]


def plugin_name(choice: str | Function) -> str:
    """Return the name under which a run stores a built-in choice or a plug-in."""
    if isinstance(choice, str):
        return choice
    if isinstance(choice, functools.partial):
        return plugin_name(choice.func)

    # An object with `__call__` has no name of its own, so its class names it.
    named = choice if hasattr(choice, "__qualname__") else type(choice)
    return f"{named.__module__}:{named.__qualname__}"


# The type of a setting that takes a plug-in. It holds the function, and is stored as its name.
Choice = Annotated[str | Function, PlainSerializer(plugin_name, when_used="json")]


def built_in_or_plugin(built_in: Collection[str]) -> BeforeValidator:
    """Return a validator for a setting that takes one of these names, or a plug-in."""

    def validate(choice: Any) -> Any:
        is_known_name = isinstance(choice, str) and choice in built_in
        if is_known_name or is_plugin(choice):
            return choice
        # `Settings` turns this into a message that names the setting too.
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
        # Importing runs the user's module, which can raise anything.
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
    # `seen` keeps helpers that call each other from being followed forever.
    text = "\n".join(_source_parts(function, seen=set()))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _source_parts(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield the text that defines a value, and then that of the values that it refers to."""
    if _is_constant(value):
        yield repr(value)
        return

    # The content of a list or a dict is left out, since a plug-in may keep a log or a cache in it.
    if id(value) in seen or not callable(value):
        return
    seen.add(id(value))

    if isinstance(value, FunctionType | type):
        yield _source_text(value)
    for referenced in _referenced_values(value):
        yield from _source_parts(referenced, seen)


def _referenced_values(function: Any) -> list[Any]:
    """Return what a callable's behaviour depends on, other than its own text."""
    if isinstance(function, functools.partial):
        keywords = function.keywords
        return [function.func, *function.args, *keywords.keys(), *keywords.values()]
    if inspect.ismethod(function):
        return [function.__func__, *_attribute_values(function.__self__)]
    if isinstance(function, type):
        return _methods_of(function)
    if not isinstance(function, FunctionType):  # an object with `__call__`
        return [type(function), *_attribute_values(function)]

    positional_defaults = function.__defaults__ or ()
    keyword_defaults = function.__kwdefaults__ or {}
    return [
        *positional_defaults,
        *keyword_defaults.values(),
        *_closure_values(function),
        *_global_values(function),
    ]


def _attribute_values(instance: object) -> list[Any]:
    attributes = getattr(instance, "__dict__", {})
    return list(attributes.values())


def _methods_of(cls: type) -> list[FunctionType]:
    methods = []
    for member in vars(cls).values():
        if isinstance(member, FunctionType):
            methods.append(member)
    return methods


def _closure_values(function: FunctionType) -> list[Any]:
    """Return the values that a function takes from the functions around it."""
    code = function.__code__

    # A variable that the function assigns to, such as a count of its calls, is no constant.
    assigned_names = _names_in(code, "STORE_DEREF")

    values = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned_names:
            with suppress(ValueError):  # the variable has not been given a value yet
                values.append(cell.cell_contents)
    return values


def _global_values(function: FunctionType) -> list[Any]:
    """Return the constants and helpers that a function takes from its own module."""
    assigned_names = _names_in(function.__code__, "STORE_GLOBAL")

    values = []
    for name in _names_in(function.__code__, "LOAD_GLOBAL"):
        if name not in function.__globals__:  # a built-in
            continue
        value = function.__globals__[name]

        # What was imported is a library, whose new release should not stop a run from resuming.
        is_own_helper = callable(value) and (
            isinstance(value, functools.partial)
            or getattr(value, "__module__", None) == function.__module__
        )
        if is_own_helper or (_is_constant(value) and name not in assigned_names):
            values.append(value)
        else:
            # A value that can change as the run goes counts by the statement that first made it.
            values += _assignments_to(name, function)
    return values


def _names_in(code: CodeType, operation: str) -> list[str]:
    """Return the variables that a bytecode operation is applied to, in inner functions too."""
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            names.append(instruction.argval)

    # The code of an inner function or a comprehension is one of the outer code's constants.
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant, operation)
    return list(dict.fromkeys(names))


def _assignments_to(name: str, function: FunctionType) -> list[str]:
    """Return the statements such as `WEIGHTS = {...}` at the top level of a function's file."""
    statements = []
    for statement in _parse_file_of(function).body:
        targets: list[ast.expr] = []
        if isinstance(statement, ast.Assign):
            targets = statement.targets
        elif isinstance(statement, ast.AnnAssign):
            targets = [statement.target]

        for target in targets:
            if isinstance(target, ast.Name) and target.id == name:
                statements.append(ast.unparse(statement))
    return statements


def _source_text(definition: FunctionType | type) -> str:
    """Return the text of a function or a class, or the best that stands in for it."""
    if isinstance(definition, FunctionType) and definition.__code__.co_name == "<lambda>":
        return _lambda_text(definition) or _bytecode_text(definition)

    try:
        return inspect.getsource(definition)
    except (OSError, TypeError):  # it was typed at a prompt
        if isinstance(definition, FunctionType):
            return _bytecode_text(definition)
        return definition.__qualname__


def _lambda_text(function: FunctionType) -> str:
    """Return the lambdas on a lambda's line, or nothing if its file cannot be read."""
    # `inspect.getsource` gives the whole line, as in `train(reward=lambda spans: 1, steps=9)`.
    texts = []
    for node in ast.walk(_parse_file_of(function)):
        if isinstance(node, ast.Lambda) and node.lineno == function.__code__.co_firstlineno:
            texts.append(ast.unparse(node))
    return "\n".join(texts)


def _bytecode_text(function: FunctionType) -> str:
    """Return a function's bytecode with the names and constants that it refers to."""
    code = function.__code__
    # Inner functions' code is left out, since its `repr` holds a memory address.
    constants = [value for value in code.co_consts if _is_constant(value)]
    return repr((code.co_code, code.co_names, constants))


def _parse_file_of(function: FunctionType) -> ast.Module:
    """Return the syntax tree of a function's file, which is empty if there is no such file."""
    try:
        lines, _ = inspect.findsource(function.__code__)
        return ast.parse("".join(lines))
    except (OSError, SyntaxError):
        return ast.parse("")


def _is_constant(value: Any) -> bool:
    """Return whether a value cannot change, and has a `repr` that is the same in every process."""
    if isinstance(value, tuple):
        return all(_is_constant(item) for item in value)
    return isinstance(value, _CONSTANT_TYPES)
