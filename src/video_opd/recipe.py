"""The recipes that ship with the package, by name."""

from pathlib import Path
from typing import Any

from video_opd.errors import UserError
from video_opd.settings import read_settings

_PACKAGE = Path(__file__).parent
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
