"""A flag for each field of a settings class, so that a setting is declared once."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags(settings: type[BaseModel], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `**settings` receives each flag: None if it was not given, else its text.

    Pydantic reads that text, so a value means the same here as in a YAML file.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        fields = sorted(settings.model_fields.items(), key=lambda item: _place(settings, item[0]))
        flags = [_flag(name, field) for name, field in fields if name not in without]
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _place(settings: type[BaseModel], name: str) -> int:
    """Models and data first, then the command's own settings, then those that it inherits."""
    if name in ("student", "teacher", "data", "videos"):
        return 0
    return sum(name in getattr(ancestor, "model_fields", {}) for ancestor in settings.__mro__[:-2])


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = {field.annotation, *get_args(field.annotation)}
    text = field.description or ""
    if not field.is_required() and field.default not in (None, "auto", {}) and bool not in kinds:
        text += f" Default: {field.default}."
    if bool in kinds:
        annotation: Any = Annotated[bool | None, typer.Option(help=text, show_default=False)]
    else:
        choices = "|".join(map(str, get_args(field.annotation))) if get_origin(field.annotation) is Literal else None
        shown = choices or ("N" if int in kinds else "X" if float in kinds else "TEXT")
        flag = "--" + name.replace("_", "-")
        annotation = Annotated[str | None, typer.Option(flag, help=text, metavar=shown, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
