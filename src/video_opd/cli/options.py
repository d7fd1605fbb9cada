"""A flag for each field of a settings class, so that a setting is declared once."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from video_opd.config.settings import FIRST_RUN_PANEL, CommandConfig
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

Command = TypeVar("Command", bound=Callable[..., None])


class Checked(TyperCommand):
    """Tells of what the parser would pass over in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        declared = inspect.signature(self.callback).parameters if self.callback else {}
        for parameter, count in Counter(order).items():
            value, flag = values.get(parameter.name or ""), parameter.opts[0]
            kind = str(declared[parameter.name].annotation) if parameter.name in declared else ""
            if count > 1 and "list[" not in kind:
                log.warning("%s is given %d times, and only the last counts.", flag, count)
            if "pathlib." in kind and "" in (value if isinstance(value, list | tuple) else [value]):
                raise UserError(
                    f"{flag} is empty, which would be the current folder. Write . for that."
                )
        return super().parse_args(ctx, args)


class WithPanels(Checked):
    """Typer's own panels cut long flags short on 80 columns, and would put errors in boxes too."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        from rich import console, panel, table  # only --help needs them

        own, rows = "This command", dict[str, list[tuple[str, str]]]({FIRST_RUN_PANEL: []})
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                rows.setdefault(getattr(parameter, "rich_help_panel", None) or own, []).append(
                    record
                )
        screen = console.Console(width=formatter.width, markup=False, highlight=False)
        with screen.capture() as text:
            for title, records in filter(lambda item: item[1], rows.items()):
                grid = table.Table.grid(
                    table.Column(width=30, style="bold"),
                    table.Column(overflow="fold"),
                    padding=(0, 1),
                )
                for record in records:
                    grid.add_row(*record)
                screen.print(panel.Panel(grid, title=title, title_align="left"))
        formatter.write("\n" + text.get())


def with_flags(
    settings: type[CommandConfig], without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """The command's `**settings` receives each flag: None if it was not given, else its text.

    Pydantic reads that text, so a value means the same here as in a YAML file.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        placed = (
            (name, panel)
            for panel, names in settings.panels().items()
            for name in names
            if name not in without
        )
        flags = [_flag(name, settings.flat_fields()[name], panel) for name, panel in placed]
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value not in (None, [], ())}


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    kinds = {field.annotation, *get_args(field.annotation)}
    text = field.description or ""
    if not field.is_required() and field.default not in (None, "auto", {}) and bool not in kinds:
        text += f" Default: {field.default}."
    if bool in kinds:
        annotation: Any = Annotated[
            bool | None, typer.Option(help=text, show_default=False, rich_help_panel=panel)
        ]
    else:
        choices = (
            "|".join(map(str, get_args(field.annotation)))
            if get_origin(field.annotation) is Literal
            else None
        )
        shown = choices or ("N" if int in kinds else "X" if float in kinds else "TEXT")
        flag = "--" + name.replace("_", "-")
        option = typer.Option(
            flag, help=text, metavar=shown, show_default=False, rich_help_panel=panel
        )
        annotation = (
            Annotated[list[str] | None, option]
            if list[Path] in kinds
            else Annotated[str | None, option]
        )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
