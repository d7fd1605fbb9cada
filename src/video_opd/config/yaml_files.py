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

_MAX_BYTES, _MAX_VALUES = 1 << 18, 100_000
_PACKAGE = Path(__file__).parents[1]
_HOME = (
    _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1]
)  # in a wheel, or in a checkout


def recipes() -> dict[str, Path]:
    folder = _HOME / "recipes"
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for path in sorted(folder.rglob("*.yaml"))
    }


def settings_from(config: Any) -> dict[str, Any]:
    """Of a configuration, a mapping, a YAML file or a recipe's name."""
    if isinstance(config, Settings | Mapping):
        return dict(config)
    if not isinstance(config, str | os.PathLike | None):
        raise UserError(
            f"A configuration cannot be a {type(config).__name__}. Give a mapping, a YAML file or a recipe's name."
        )
    return read_config(None if config is None else Path(config).expanduser())


def read_config(given: Path | None) -> dict[str, Any]:
    """A file of settings, or else a recipe's name, such as paper/opd."""
    if given is None or (given.exists() and not given.is_dir()):
        return read_settings(given) if given else {}
    if not (recipe := recipes().get(given.as_posix())):
        raise UserError(
            f"There is no file {given}, and no recipe of that name. The recipes are {', '.join(recipes())}."
        )
    settings = read_settings(recipe)
    return settings | ({"data": _HOME / settings["data"]} if "data" in settings else {})


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, such as a recipe or a run's config.yaml."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise UserError(
                f"{path} has over {_MAX_BYTES:,} bytes, the limit for settings. Does it belong in --data?"
            )
        values = yaml.load(text, _Loader) or {}
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one setting a line, such as 'steps: 100'.")
    values = {str(name).replace("-", "_"): value for name, value in values.items()}
    if str(values.get("format_version")).isdecimal():
        values["format_version"] = int(values["format_version"])
    values = RUN.upgrade(values, path)
    values.pop("resolved", None)  # a run's record of what its defaults came to
    return values


class _Loader(yaml.SafeLoader):
    """Numbers and dates stay text, as on the command line, so that `out: 2026-01-05` and `out: 1.10` name folders."""

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [node]
        for _ in range(_MAX_VALUES):  # an alias counts as all that it stands for
            if not waiting:
                return super().construct_document(node)
            if isinstance(inner := waiting.pop(), yaml.MappingNode):
                _refuse_repeats(inner, settings=inner is node)
                waiting += [part for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                waiting += inner.value
            if len(waiting) > _MAX_VALUES:
                break
        raise yaml.YAMLError(
            f"with its aliases written out, it has over {_MAX_VALUES:,} values, which is the limit."
        )

    def _as_text(self, node: yaml.ScalarNode) -> str | float:
        """But for 1.0e+3 and 0x10, which a whole-number setting takes only from YAML."""
        if node.value.startswith("0x"):
            return self.construct_yaml_int(node)
        return (
            self.construct_yaml_float(node)
            if re.fullmatch(r"\d\.\d+e\+\d\d?", node.value)
            else node.value
        )


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader._as_text)


def _refuse_repeats(mapping: yaml.MappingNode, settings: bool) -> None:
    lines: dict[str, int] = {}
    for key in (
        key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"
    ):
        name, line = key.value.replace("-", "_") if settings else key.value, key.start_mark.line + 1
        if name in lines:
            raise yaml.YAMLError(
                f"{key.value!r} is set twice, on lines {lines[name]} and {line}. Keep one."
            )
        lines[name] = line
