"""The two kinds of configuration: a group of settings, and a command's nest of groups.

Users write settings flat, as `steps=9`. `CommandConfig.from_flat` sorts them into groups once, and
the code then reads `config.batches.steps`.
"""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from video_opd.utils.errors import UserError, is_text
from video_opd.utils.files import JsonObject

log = logging.getLogger(__name__)

FIRST_RUN_PANEL = "A first run"
_FIRST_RUN_SETTINGS = (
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


class UnusedSettingError(UserError):
    """A setting was given that would do nothing."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def warn_of_unused(names: Sequence[str], where: str) -> None:
    """Log a warning that these settings have no effect, unless there are none."""
    if names:
        log.warning("These settings do nothing %s: %s.", where, ", ".join(names))


class Settings(BaseModel):
    """A group of settings. A mistake raises a `UserError` of one readable line.

    A group's `title` heads its panel in --help.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _user_error(error.errors(), type(self).model_fields) from None

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the declaration of every setting, by its name."""
        return dict(cls.model_fields)

    def to_flat(self, mode: Literal["python", "json"] = "python") -> JsonObject:
        """Return the settings as a user would write them."""
        if mode == "json":
            return self.model_dump(mode="json")
        return dict(self)

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some settings replaced. The new values are not validated."""
        return self.model_copy(update=changes)

    def non_default(self, *names: str) -> list[str]:
        """Return those of the named settings that differ from their defaults."""
        values = self.to_flat()
        fields = self.flat_fields()
        return [name for name in names if values[name] != fields[name].default]

    def refuse_non_default(self, *names: str, when: str) -> None:
        """Raise if one of the named settings was changed, since it does nothing `when`."""
        changed = self.non_default(*names)
        if changed:
            message = f"The setting {changed[0]!r} does nothing {when}. Leave it out"
            raise UnusedSettingError(message, changed[0])

    def _validate(self) -> None:
        """Raise a `ValueError` if the settings do not fit together."""

    @pydantic.field_validator("*")
    @classmethod
    def _require_valid_text(cls, value: Any) -> Any:
        if isinstance(value, str) and not is_text(value):
            raise ValueError("It is not valid UTF-8")
        return value

    @pydantic.model_validator(mode="after")
    def _run_validation(self) -> Self:
        self._validate()
        return self


class CommandConfig(Settings):
    """All the settings of a command. Each of its fields is a group, or another such nest."""

    @classmethod
    def from_flat(cls, **settings: Any) -> Self:
        """Sort flat settings into their groups, and report all their mistakes together."""
        known = cls.flat_fields()
        errors = [UserError(_unknown(name, known)) for name in settings if name not in known]

        groups: dict[str, Settings] = {}
        for field_name, group_type in cls._group_types().items():
            names = group_type.flat_fields()
            values = {name: value for name, value in settings.items() if name in names}
            build = group_type.from_flat if issubclass(group_type, CommandConfig) else group_type
            try:
                groups[field_name] = build(**values)
            except UserError as error:
                errors.append(error)

        if errors:
            raise _combined(errors)
        return cls(**groups)

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the declaration of every setting in every group, by its name."""
        fields: dict[str, FieldInfo] = {}
        for group_type in cls._group_types().values():
            fields |= group_type.flat_fields()
        return fields

    @classmethod
    def panels(cls) -> dict[str, list[str]]:
        """Return the settings' names under each group's title, with a first run's few on top."""
        fields = cls.flat_fields()
        panels = {FIRST_RUN_PANEL: [name for name in _FIRST_RUN_SETTINGS if name in fields]}

        for group_type in cls._leaf_types():
            title = group_type.model_config.get("title") or ""
            names = [name for name in group_type.model_fields if name not in _FIRST_RUN_SETTINGS]
            panels.setdefault(title, []).extend(names)
        return {title: names for title, names in panels.items() if names}

    def to_flat(self, mode: Literal["python", "json"] = "python") -> JsonObject:
        """Return the settings of all groups, as a user would write them."""
        settings: JsonObject = {}
        for _, group in self:
            settings |= group.to_flat(mode)
        return settings

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some flat settings replaced. The new values are not validated."""
        groups = {}
        for field_name, group in self:
            names = group.flat_fields()
            own_changes = {name: value for name, value in changes.items() if name in names}
            groups[field_name] = group.with_changes(**own_changes)
        return self.model_copy(update=groups)

    def without(self, names: Iterable[str]) -> Self:
        """Return a validated copy in which the named settings are back at their defaults."""
        dropped = set(names)
        kept = {name: value for name, value in self.to_flat().items() if name not in dropped}
        return self.from_flat(**kept)

    @classmethod
    def _group_types(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def _leaf_types(cls) -> Iterator[type[Settings]]:
        for group_type in cls._group_types().values():
            if issubclass(group_type, CommandConfig):
                yield from group_type._leaf_types()
            else:
                yield group_type


def flat_model(config_type: type[CommandConfig]) -> type[Settings]:
    """Return a class that has each of a command's settings as a field of its own."""
    fields: dict[str, Any] = {}
    for name, field in config_type.flat_fields().items():
        fields[name] = (field.annotation, field)
    return pydantic.create_model(f"Flat{config_type.__name__}", __base__=Settings, **fields)


def _combined(errors: Sequence[UserError]) -> UserError:
    """Return one error for several. An unused setting matters only once all values are valid."""
    mistakes = [error for error in errors if not isinstance(error, UnusedSettingError)]
    if not mistakes:
        return errors[0]
    return UserError(" ".join(str(mistake) for mistake in mistakes))


def _user_error(problems: Sequence[ErrorDetails], fields: Mapping[str, FieldInfo]) -> UserError:
    """Return pydantic's findings as one of our errors."""
    message = " ".join(_explain(problem, fields) for problem in problems)
    cause = problems[0].get("ctx", {}).get("error")
    if isinstance(cause, UnusedSettingError):
        return UnusedSettingError(message, cause.name)
    return UserError(message)


def _explain(problem: ErrorDetails, fields: Mapping[str, FieldInfo]) -> str:
    """Return one of pydantic's findings as a sentence that names the setting."""
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{reason}."

    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return _unknown(name, fields)
    if problem["type"] == "missing":
        return f"The setting {name!r} is missing: give --{name.replace('_', '-')}."
    return f"Setting {name!r} cannot be {problem['input']!r:.80}. {reason}."


def _unknown(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
    return f"Unknown setting {name!r}. Did you mean {nearest!r}?"
