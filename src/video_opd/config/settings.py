"""Settings come in groups, each declared once. A command's configuration is composed of those that it takes.

To the user a configuration is flat: `TrainConfig(steps=9).steps`. The code passes groups around: `config.batches`.
"""

import difflib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    InstanceOf,
    PlainSerializer,
    ValidationError,
)

from video_opd.utils.errors import UserError, is_text

log = logging.getLogger(__name__)


def _path(given: Any) -> Any:
    if given == "":  # as a shell variable that is not set gives
        raise ValueError(
            "An empty path would be the current folder. Write . for that, or leave the setting out"
        )
    return given


def _expanded(path: Path) -> Path:
    if not is_text(str(path)):
        raise ValueError("It is not valid UTF-8")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


UserPath = Annotated[Path, BeforeValidator(_path), AfterValidator(_expanded)]


class UnusedSettingError(UserError):
    """A setting that would do nothing is refused."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def warn_of_unused(names: Sequence[str], where: str) -> None:
    if names:
        log.warning("These settings do nothing %s: %s.", where, ", ".join(names))


class InMemory:
    """Rows that a program gives where the command line takes files."""

    NAME = "(samples in memory)"

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    def __str__(self) -> str:
        return self.NAME

    @staticmethod
    def holds(data: Any) -> bool:
        if isinstance(data, list | tuple):
            return not (data and isinstance(data[0], str | os.PathLike))
        return not isinstance(data, str | os.PathLike)

    @classmethod
    def of(cls, data: Any) -> "InMemory":
        if isinstance(data, InMemory):
            return data
        # Those of Polars, Arrow and Hugging Face. Going through a dataset row by row would decode its videos.
        listing = next(
            (name for name in ("to_dicts", "to_pylist", "to_list") if hasattr(data, name)), None
        )
        if isinstance(data, Mapping) or not (listing or isinstance(data, Iterable)):
            kinds = "a file, a list of rows, a DataFrame, or one split of a dataset"
            raise UserError(f"Samples cannot be a {type(data).__name__}. Give {kinds}.")
        return cls(
            list(
                getattr(data, listing)()
                if listing
                else data.to_dict("records")
                if hasattr(data, "iloc")
                else data
            )
        )


def _one_or_more(files: Any) -> Any:
    if InMemory.holds(files):
        return InMemory.of(files)
    paths = [
        _PATH.validate_python(file)
        for file in (files if isinstance(files, list | tuple) else [files])
    ]
    return paths if len(paths) > 1 else paths[0]


def _stored_files(files: Any) -> str | list[str]:
    return list(map(str, files)) if isinstance(files, list) else str(files)


_PATH: pydantic.TypeAdapter[Path] = pydantic.TypeAdapter(UserPath)
DataFiles = Annotated[
    Path | list[Path] | InstanceOf[InMemory],
    BeforeValidator(_one_or_more),
    PlainSerializer(_stored_files, when_used="json"),
]


def model_name(model: Any) -> str:
    """Of a folder, a hub name or a URL; of what `train` returned; or of a `Grounder`."""
    name = model.get("model") if isinstance(model, Mapping) else model
    if not isinstance(name, str | os.PathLike):
        kinds = "a folder, a hub name, a Grounder, or what train returned"
        remedy = " Save it and its processor with save_pretrained first." * hasattr(
            model, "save_pretrained"
        )
        raise UserError(f"A model cannot be a {type(model).__name__}. Give {kinds}.{remedy}")
    return os.fspath(name)


ModelName = Annotated[str, BeforeValidator(model_name)]

FIRST_RUN = "A first run"
_FIRST = (
    "student",
    "teacher",
    "data",
    "videos",
    "val_data",
    "val_share",
    "out",
    "count",
    "method",
    "lora_rank",
)

Group = TypeVar("Group", bound="Settings")


class Part(Generic[Group]):
    """A group within a `composed` configuration."""

    def __init__(self, group: type[Group]) -> None:
        self.group = group

    def __get__(self, config: Any, _: type) -> Group:
        names = self.group.model_fields if config else ()
        return self.group.model_construct(**{name: getattr(config, name) for name in names})


class Settings(BaseModel):
    """Settings whose mistakes come as one readable line. A group's `title` heads its panel in --help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ignored_types=(Part,), defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            message, cause = (
                " ".join(map(self._explain, error.errors())),
                error.errors()[0].get("ctx", {}).get("error"),
            )
            raise (
                UnusedSettingError(message, cause.name)
                if isinstance(cause, UnusedSettingError)
                else UserError(message)
            ) from None

    def changed(self, names: str) -> list[str]:
        """Those of these settings that differ from their defaults."""
        return [
            name
            for name in names.split()
            if getattr(self, name) != type(self).model_fields[name].default
        ]

    def refuse_changes(self, names: str, when: str) -> None:
        if changed := self.changed(names):
            raise UnusedSettingError(
                f"The setting {changed[0]!r} does nothing {when}. Leave it out", changed[0]
            )

    def _check_fit(self) -> None:
        """Raises a ValueError if the settings do not fit together."""

    @pydantic.field_validator("*")
    @classmethod
    def _check_text(cls, value: Any) -> Any:
        if isinstance(value, str) and not is_text(value):
            raise ValueError("It is not valid UTF-8")
        return value

    @pydantic.model_validator(mode="after")
    def _check_all(self) -> Self:
        for name in _parts(type(self)):
            getattr(self, name)._check_all()
        self._check_fit()
        return self

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = str(error["loc"][0]) if error["loc"] else ""
        reason = error["msg"].removeprefix("Value error, ").rstrip(".")
        if error["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0)[0]
            return f"Unknown setting {name!r}. Did you mean {nearest!r}?"
        if error["type"] == "missing":
            return f"The setting {name!r} is missing: give --{name.replace('_', '-')}."
        return (
            f"Setting {name!r} cannot be {error['input']!r:.80}. {reason}."
            if name
            else f"{reason}."
        )


def composed(config: type[Group]) -> type[Group]:
    """Gives a configuration the fields of its parts, beside its own."""
    groups = (part.group for part in _parts(config).values())
    fields: dict[str, Any] = {
        name: (f.annotation, f) for group in groups for name, f in group.model_fields.items()
    }
    fields |= {"__base__": config, "__module__": config.__module__, "__doc__": config.__doc__}
    return pydantic.create_model(config.__name__, **fields)


def panels(config: type[Settings]) -> dict[str, list[str]]:
    """The names of the settings under each group's title, with the few that a first run needs on top."""
    found = {FIRST_RUN: [name for name in _FIRST if name in config.model_fields]}
    for group in _groups(config):
        names = (name for name in group.model_fields if name not in _FIRST)
        found.setdefault(group.model_config.get("title") or "", []).extend(names)
    return {title: names for title, names in found.items() if names}


def _groups(config: type[Settings]) -> list[type[Settings]]:
    inner = (group for part in _parts(config).values() for group in _groups(part.group))
    return list(dict.fromkeys(inner)) or [config]


def _parts(config: type[Settings]) -> dict[str, Part[Any]]:
    members = (member for owner in config.__mro__ for member in vars(owner).items())
    return {
        name: part
        for name, part in members
        if isinstance(part, Part) and name not in config.model_fields
    }
