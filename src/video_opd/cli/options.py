"""How the commands declare, parse and list their flags.

A settings class gives a flag for each of its fields, so that a setting is declared only once.
"""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from video_opd.config.data import COLUMNS_HELP
from video_opd.config.settings import FIRST_RUN_PANEL, CommandConfig
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

Command = TypeVar("Command", bound=Callable[..., None])

_OWN_FLAGS_PANEL = "This command"
_FLAG_COLUMN_WIDTH = 30

# These defaults stand for a choice that a setting's description explains.
_UNPRINTED_DEFAULTS: tuple[object, ...] = (None, "auto", {})

# The parameters that several commands have.
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
VideosFolder = Annotated[
    Path | None,
    typer.Option(help="Look for the videos in this folder. By default they are beside the data."),
]
ColumnNames = Annotated[str | None, typer.Option(help=COLUMNS_HELP)]


class StrictCommand(TyperCommand):
    """A command that tells of the mistakes that the parser would pass over in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Warn of a flag that is repeated in vain, refuse an empty path, and then parse."""
        # This first pass gives the raw text of each value, and lists a parameter once for each
        # time that it is given. It gets a copy, since the parser consumes its list.
        raw_values, _, given_parameters = self.make_parser(ctx).parse_args(list(args))

        for parameter, count in Counter(given_parameters).items():
            name = parameter.name or ""
            flag = parameter.opts[0]
            annotation = self._annotation_text(name)

            if count > 1 and "list[" not in annotation:
                log.warning("%s is given %d times, and only the last counts.", flag, count)

            # An unset shell variable gives an empty path, and Path("") is the current folder.
            if "pathlib." in annotation and _has_empty_text(raw_values.get(name)):
                raise UserError(
                    f"{flag} is empty, which would be the current folder. Write . for that."
                )
        return super().parse_args(ctx, args)

    def _annotation_text(self, name: str) -> str:
        """Return a parameter's type as text, which has "list[pathlib.Path]" for a list of paths."""
        assert self.callback
        parameters = inspect.signature(self.callback).parameters

        # --help is not a parameter of the command's function.
        if name not in parameters:
            return ""
        return str(parameters[name].annotation)


class PanelledCommand(StrictCommand):
    """A command whose --help lists its many flags in panels, by topic.

    Typer's own panels cut long flags short on 80 columns, and would put errors in boxes too.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write a panel for each topic into the help text."""
        # Only --help needs these, so the other commands do not wait for them.
        from rich.console import Console
        from rich.panel import Panel
        from rich.table import Column, Table

        console = Console(width=formatter.width, markup=False, highlight=False)
        with console.capture() as capture:
            for title, rows in self._help_rows_by_panel(ctx).items():
                flag_column = Column(width=_FLAG_COLUMN_WIDTH, style="bold")
                grid = Table.grid(flag_column, Column(overflow="fold"), padding=(0, 1))
                for flag, help_text in rows:
                    grid.add_row(flag, help_text)
                console.print(Panel(grid, title=title, title_align="left"))
        formatter.write("\n" + capture.get())

    def _help_rows_by_panel(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        # A first run's few flags go on top, if the command has any of them.
        rows_by_panel: dict[str, list[tuple[str, str]]] = {FIRST_RUN_PANEL: []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row:
                title = getattr(parameter, "rich_help_panel", None) or _OWN_FLAGS_PANEL
                rows_by_panel.setdefault(title, []).append(row)

        if not rows_by_panel[FIRST_RUN_PANEL]:
            del rows_by_panel[FIRST_RUN_PANEL]
        return rows_by_panel


def with_flags(
    config_type: type[CommandConfig], without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each setting, but for those `without`.

    The command's `**flags` receives each one's text, or None if it was not given. Pydantic reads
    that text, so a value means the same on the command line as in a YAML file.
    """

    def decorate(command: Command) -> Command:
        # Typer reads the flags from the signature, in which these take the place of `**flags`.
        *parameters, _ = inspect.signature(command).parameters.values()
        fields = config_type.flat_fields()

        for panel, names in config_type.panels().items():
            for name in names:
                if name not in without:
                    parameters.append(_flag_parameter(name, fields[name], panel))

        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def given_settings(flags: Mapping[str, object]) -> JsonObject:
    """Return the flags that the user gave, so that the others do not override a file's settings."""
    settings = {}
    for name, value in flags.items():
        # A flag that may be repeated is empty, and not None, if it was not given.
        if value not in (None, [], ()):
            settings[name] = value
    return settings


def _has_empty_text(raw_value: object) -> bool:
    if isinstance(raw_value, list | tuple):
        return "" in raw_value
    return raw_value == ""


def _flag_parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Return the parameter from which Typer makes a setting's flag."""
    # For `int | None`, this holds the union itself, int and NoneType.
    types = {field.annotation, *get_args(field.annotation)}
    help_text = field.description or ""

    annotation: object
    if bool in types:
        # With no name given, Typer makes both --name and --no-name.
        switch = typer.Option(help=help_text, show_default=False, rich_help_panel=panel)
        annotation = Annotated[bool | None, switch]
    else:
        if not field.is_required() and field.default not in _UNPRINTED_DEFAULTS:
            help_text += f" Default: {field.default}."
        option = typer.Option(
            "--" + name.replace("_", "-"),
            help=help_text,
            metavar=_value_placeholder(field, types),
            show_default=False,
            rich_help_panel=panel,
        )

        # A flag for several files, such as --data, may be repeated.
        annotation = Annotated[str | None, option]
        if list[Path] in types:
            annotation = Annotated[list[str] | None, option]

    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _value_placeholder(field: FieldInfo, types: Collection[object]) -> str:
    """Return what --help shows after a flag for its value, such as N or exact|sampled."""
    if get_origin(field.annotation) is Literal:
        return "|".join(map(str, get_args(field.annotation)))
    if int in types:
        return "N"
    if float in types:
        return "X"
    return "TEXT"
