"""Settings in YAML files: the user's, a run's, and the recipes that ship with the package."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from video_opd.config.settings import Settings
from video_opd.storage.schemas import RUN
from video_opd.utils.errors import UserError
from video_opd.utils.files import JsonObject

_MAX_BYTES = 256 * 1024
_MAX_VALUES = 100_000

# A number such as 1.0e+3, in the one spelling that YAML reads as a float.
_SCIENTIFIC_NUMBER = re.compile(r"\d\.\d+e\+\d\d?")
_MERGE_KEY = "<<"  # YAML's key for including another mapping, which may be repeated


def recipes() -> dict[str, Path]:
    """Return the file of each recipe, by its name, such as "paper/opd"."""
    folder = _recipes_parent() / "recipes"

    files_by_name = {}
    for path in sorted(folder.rglob("*.yaml")):
        name = path.relative_to(folder).with_suffix("").as_posix()
        files_by_name[name] = path
    return files_by_name


def settings_from(config: Any) -> JsonObject:
    """Return the flat settings of a `TrainConfig`, a mapping, a YAML file or a recipe's name."""
    if config is None:
        return {}
    if isinstance(config, Settings | Mapping):
        return dict(config)
    if isinstance(config, str | os.PathLike):
        return read_config(Path(config).expanduser())

    raise UserError(
        f"A configuration cannot be a {type(config).__name__}. "
        "Give a mapping, a YAML file or a recipe's name."
    )


def read_config(given: Path | None) -> JsonObject:
    """Return the settings in a file or, if there is no such file, in the recipe of that name."""
    if given is None:
        return {}

    # This is wider than `is_file`, which would refuse a pipe such as /dev/stdin.
    if given.exists() and not given.is_dir():
        return read_settings(given)
    return _read_recipe(given)


def read_settings(path: Path) -> JsonObject:
    """Return the settings in a YAML file, such as a recipe or a run's config.yaml."""
    document = _parse_yaml(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold one setting a line, such as 'steps: 100'.")

    settings = {}
    for key, value in document.items():
        settings[_setting_name(str(key))] = value

    # The loader has left the version as text, like every other number.
    if str(settings.get("format_version")).isdecimal():
        settings["format_version"] = int(settings["format_version"])
    settings = RUN.upgrade(settings, path)

    # A run records under this key what its defaults came to. It is not a setting.
    settings.pop("resolved", None)
    return settings


def _recipes_parent() -> Path:
    """Return the folder that holds recipes/: the package in a wheel, or else a checkout's root."""
    package = Path(__file__).parents[1]
    if (package / "recipes").is_dir():
        return package
    return package.parents[1]


def _read_recipe(name: Path) -> JsonObject:
    files_by_name = recipes()
    if name.as_posix() not in files_by_name:
        raise UserError(
            f"There is no file {name}, and no recipe of that name. "
            f"The recipes are {', '.join(files_by_name)}."
        )

    settings = read_settings(files_by_name[name.as_posix()])

    # A recipe's data ships with it, so it must be found from any working directory.
    if "data" in settings:
        settings["data"] = _recipes_parent() / settings["data"]
    return settings


def _parse_yaml(path: Path) -> object:
    """Return a YAML file's value. An empty file counts as an empty mapping."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None

    if len(text) > _MAX_BYTES:
        raise UserError(
            f"{path} has over {_MAX_BYTES:,} bytes, the limit for settings. "
            "Does it belong in --data?"
        )

    try:
        return yaml.load(text, _SettingsLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())

        # Text that is pasted from a web page has these, and the parser then blames another line.
        before, space, _ = text.partition("\N{NO-BREAK SPACE}".encode())
        if space:
            line = before.count(b"\n") + 1
            reason = (
                f"line {line} has a non-breaking space, which YAML takes for a letter; {reason}"
            )
        raise UserError(f"{path} is not valid YAML: {reason}") from None


def _setting_name(key: str) -> str:
    """Return the setting that a key means. It may be spelled like its flag, as in "lora-rank"."""
    return key.replace("-", "_")


class _SettingsLoader(yaml.SafeLoader):
    """A YAML loader that leaves numbers and dates as text, as they are on the command line.

    So `out: 2026-01-05` and `out: 1.10` name folders, and each setting parses its own value.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """Return a document's value, once its size and its keys have been checked."""
        _check_document(node)
        return super().construct_document(node)

    def construct_as_text(self, node: yaml.ScalarNode) -> str | float:
        """Return a number or a date as it was written."""
        # A whole-number setting could not parse the texts "0x10" and "1.0e+3" for itself.
        if node.value.startswith("0x"):
            return self.construct_yaml_int(node)
        if _SCIENTIFIC_NUMBER.fullmatch(node.value):
            return self.construct_yaml_float(node)
        return node.value


for _tag in ("int", "float", "timestamp"):
    _SettingsLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _SettingsLoader.construct_as_text)


def _check_document(root: yaml.Node) -> None:
    """Raise if a document has too many values, or sets a key twice."""
    # An alias is visited once for each use, since nested aliases let a few lines stand for billions
    # of values.
    unvisited = [root]
    for _ in range(_MAX_VALUES):
        if not unvisited:
            return

        node = unvisited.pop()
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node, keys_are_settings=node is root)
            for key, value in node.value:
                unvisited += [key, value]
        elif isinstance(node, yaml.SequenceNode):
            unvisited += node.value

        if len(unvisited) > _MAX_VALUES:
            break

    raise yaml.YAMLError(
        f"with its aliases written out, it has over {_MAX_VALUES:,} values, which is the limit."
    )


def _refuse_repeated_keys(mapping: yaml.MappingNode, *, keys_are_settings: bool) -> None:
    """Raise if a mapping has a key twice. PyYAML would silently keep the last."""
    line_by_name: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or key.value == _MERGE_KEY:
            continue

        name = _setting_name(key.value) if keys_are_settings else key.value
        line = key.start_mark.line + 1
        if name in line_by_name:
            raise yaml.YAMLError(
                f"{key.value!r} is set twice, on lines {line_by_name[name]} and {line}. Keep one."
            )
        line_by_name[name] = line
