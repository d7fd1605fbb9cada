"""The kinds of value that settings take: paths, data, models and URLs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, PlainSerializer, TypeAdapter

from video_opd.config.urls import public_url
from video_opd.utils.errors import UserError, is_text

# How tables of Polars, Arrow and Hugging Face list their rows.
_LISTING_METHODS = ("to_dicts", "to_pylist", "to_list")


def is_url(name: str) -> bool:
    """Return whether a model's name is a server's address."""
    return name.startswith(("http://", "https://"))


def public_name(name: str) -> str:
    """Return a model's name as it may be shown and stored, without any token that a URL holds."""
    return public_url(name) if is_url(name) else name


def model_name(model: Any) -> str:
    """Return the folder, hub name or URL of a model, a `Grounder`, or what `train` returned."""
    # What `train` returned has its folder under "model", and a `Grounder` is path-like.
    name = model.get("model") if isinstance(model, Mapping) else model
    if isinstance(name, str | os.PathLike):
        return os.fspath(name)

    message = (
        f"A model cannot be a {type(model).__name__}. "
        "Give a folder, a hub name, a Grounder, or what train returned."
    )
    # This is a transformers model in memory, which is the likeliest mistake.
    if hasattr(model, "save_pretrained"):
        message += " Save it and its processor with save_pretrained first."
    raise UserError(message)


class InMemory:
    """Rows that a program gives where the command line takes files."""

    # This stands for the data in messages and in config.yaml.
    NAME = "(samples in memory)"

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    def __str__(self) -> str:
        return self.NAME

    @staticmethod
    def holds(data: Any) -> bool:
        """Return whether the data is rows, and not a path or a list of paths."""
        # The first item decides, and an empty list is rows.
        if isinstance(data, list | tuple):
            return not (data and isinstance(data[0], str | os.PathLike))
        return not isinstance(data, str | os.PathLike)

    @classmethod
    def of(cls, data: Any) -> "InMemory":
        """Return the rows of a list, an iterator, a DataFrame or a dataset."""
        if isinstance(data, InMemory):
            return data

        # Iterating over a Hugging Face dataset would decode its videos, so it is listed instead.
        for method in _LISTING_METHODS:
            if hasattr(data, method):
                list_rows = getattr(data, method)
                return cls(list(list_rows()))
        if hasattr(data, "iloc"):  # a pandas DataFrame
            return cls(data.to_dict("records"))
        # A mapping, such as a dataset with several splits, would give only its keys.
        if isinstance(data, Iterable) and not isinstance(data, Mapping):
            return cls(list(data))

        raise UserError(
            f"Samples cannot be a {type(data).__name__}. "
            "Give a file, a list of rows, a DataFrame, or one split of a dataset."
        )


def _refuse_empty_path(path: Any) -> Any:
    if path == "":  # which a shell variable gives when it is not set
        raise ValueError(
            "An empty path would be the current folder. Write . for that, or leave the setting out"
        )
    return path


def _expand_home(path: Path) -> Path:
    if not is_text(str(path)):
        raise ValueError("It is not valid UTF-8")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


# The empty string has to be caught before pydantic turns it into Path(".").
UserPath = Annotated[Path, BeforeValidator(_refuse_empty_path), AfterValidator(_expand_home)]
_USER_PATH: TypeAdapter[Path] = TypeAdapter(UserPath)


def _parse_data(data: Any) -> Path | list[Path] | InMemory:
    if InMemory.holds(data):
        return InMemory.of(data)

    names = data if isinstance(data, list | tuple) else [data]
    paths = [_USER_PATH.validate_python(name) for name in names]
    # A list of one file is that file, so that both ways of writing it give the same run.
    return paths if len(paths) > 1 else paths[0]


def _data_to_json(data: Path | list[Path] | InMemory) -> str | list[str]:
    if isinstance(data, list):
        return [str(path) for path in data]
    return str(data)


# One annotation file, several, or rows in memory.
DataFiles = Annotated[
    Path | list[Path] | InstanceOf[InMemory],
    BeforeValidator(_parse_data),
    PlainSerializer(_data_to_json, when_used="json"),
]
# Settings are stored and tracked in their JSON form, so that form holds no URL's token.
ModelName = Annotated[
    str, BeforeValidator(model_name), PlainSerializer(public_name, when_used="json")
]
