"""Settings in YAML files: the user's, a run's, and the recipes that ship with the package."""

from pathlib import Path
from typing import Any

import yaml

from video_opd.errors import UserError
from video_opd.formats import RUN

_PACKAGE = Path(__file__).parents[1]
_HOME = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1]  # in a wheel, or in a checkout


def recipes() -> dict[str, Path]:
    folder = _HOME / "recipes"
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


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
        values = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold one setting a line, such as 'steps: 100'.")
    values = RUN.opened({str(name).replace("-", "_"): value for name, value in values.items()}, path)
    values.pop("resolved", None)  # a run's record of what its defaults came to
    return values
