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

# These settings leave their own groups' panels, to stand at the top of --help.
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

    # Validators are built on first use, so a command does not wait for those of all the others.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            # pydantic's own report runs to many lines, and links to its manual.
            raise _user_error(error.errors(), type(self).model_fields) from None

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        """Return the declaration of every setting, by its name."""
        return dict(cls.model_fields)

    def to_flat(self, mode: Literal["python", "json"] = "python") -> JsonObject:
        """Return the settings as a user would write them."""
        if mode == "json":
            return self.model_dump(mode="json")
        # Unlike `model_dump`, this leaves rows in memory and functions as the objects that they
        # are.
        return dict(self)

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some settings replaced. The new values are not validated."""
        return self.model_copy(update=changes)

    def non_default(self, *names: str) -> list[str]:
        """Return those of the named settings that differ from their defaults."""
        values = self.to_flat()
        fields = self.flat_fields()

        changed = []
        for name in names:
            if values[name] != fields[name].default:
                changed.append(name)
        return changed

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
        # Bytes on a command line that are not UTF-8 arrive as text that no file can hold.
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
        errors = []
        for name in settings:
            if name not in known:
                errors.append(UserError(_unknown(name, known)))

        groups: dict[str, Settings] = {}
        for field_name, group_type in cls._group_types().items():
            values = _settings_of_group(settings, group_type)
            # A group may be a nest of groups itself, as `ModelOptions` is.
            build = group_type.from_flat if issubclass(group_type, CommandConfig) else group_type
            try:
                groups[field_name] = build(**values)
            except UserError as error:
                errors.append(error)

        if errors:
            raise _combined(errors)
        # The checks across groups run only here, once every group is valid by itself.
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
        first_run_names = [name for name in _FIRST_RUN_SETTINGS if name in fields]
        panels = {FIRST_RUN_PANEL: first_run_names}

        # Groups with the same title share a panel.
        for group_type in cls._leaf_types():
            title = group_type.model_config.get("title") or ""
            panel = panels.setdefault(title, [])
            for name in group_type.model_fields:
                if name not in _FIRST_RUN_SETTINGS:
                    panel.append(name)

        filled_panels = {}
        for title, names in panels.items():
            if names:
                filled_panels[title] = names
        return filled_panels

    def to_flat(self, mode: Literal["python", "json"] = "python") -> JsonObject:
        """Return the settings of all groups, as a user would write them."""
        settings: JsonObject = {}
        # Iterating over a pydantic model gives each field's name and value.
        for _, group in self:
            settings |= group.to_flat(mode)
        return settings

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some flat settings replaced. The new values are not validated."""
        groups = {}
        for field_name, group in self:
            own_changes = _settings_of_group(changes, type(group))
            groups[field_name] = group.with_changes(**own_changes)
        return self.model_copy(update=groups)

    def without(self, names: Iterable[str]) -> Self:
        """Return a validated copy in which the named settings are back at their defaults."""
        settings = self.to_flat()
        for name in names:
            settings.pop(name, None)
        return self.from_flat(**settings)

    @classmethod
    def _group_types(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def _leaf_types(cls) -> Iterator[type[Settings]]:
        """Yield the plain groups, in order, however deeply they are nested."""
        for group_type in cls._group_types().values():
            if issubclass(group_type, CommandConfig):
                yield from group_type._leaf_types()
            else:
                yield group_type


def flat_model(config_type: type[CommandConfig]) -> type[Settings]:
    """Return a class that has each of a command's settings as a field of its own."""
    fields: dict[str, Any] = {}
    for name, field in config_type.flat_fields().items():
        # The declaration brings the setting's default, limits and description with it.
        fields[name] = (field.annotation, field)
    return pydantic.create_model(f"Flat{config_type.__name__}", __base__=Settings, **fields)


def _settings_of_group(settings: JsonObject, group_type: type[Settings]) -> JsonObject:
    """Return those of the flat settings that belong to this group."""
    names = group_type.flat_fields()

    own_settings = {}
    for name, value in settings.items():
        if name in names:
            own_settings[name] = value
    return own_settings


def _combined(errors: Sequence[UserError]) -> UserError:
    """Return one error for several. An unused setting matters only once all values are valid."""
    messages = []
    for error in errors:
        if not isinstance(error, UnusedSettingError):
            messages.append(str(error))

    if not messages:
        return errors[0]
    return UserError(" ".join(messages))


def _user_error(problems: Sequence[ErrorDetails], fields: Mapping[str, FieldInfo]) -> UserError:
    """Return pydantic's findings as one of our errors."""
    message = " ".join(_explain(problem, fields) for problem in problems)

    # pydantic wraps what a validator raises, and callers know an unused setting by its type.
    context = problems[0].get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, UnusedSettingError):
        return UnusedSettingError(message, cause.name)
    return UserError(message)


def _explain(problem: ErrorDetails, fields: Mapping[str, FieldInfo]) -> str:
    """Return one of pydantic's findings as a sentence that names the setting."""
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    # A problem with no location comes from `_validate`, whose message names its own settings.
    if not problem["loc"]:
        return f"{reason}."

    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return _unknown(name, fields)
    if problem["type"] == "missing":
        flag = "--" + name.replace("_", "-")
        return f"The setting {name!r} is missing: give {flag}."
    # The value is cut at 80 characters, since it may be a whole table.
    return f"Setting {name!r} cannot be {problem['input']!r:.80}. {reason}."


def _unknown(name: str, known: Iterable[str]) -> str:
    # With no cutoff, there is always a nearest name.
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
    return f"Unknown setting {name!r}. Did you mean {nearest!r}?"
