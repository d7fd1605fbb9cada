"""The settings that say where the samples are, and how their rows and labels are read."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from video_opd.config.settings import Settings
from video_opd.config.values import DataFiles, ModelName, UserPath

COLUMNS_HELP = (
    "Your own headers, as video=NAME,query=NAME,start=NAME,end=NAME. "
    "A NAME may be a position (#3), one video (a.mp4) or several columns ({A} {B}). "
    "Choose rows with 'where NAME=VALUE'."
)

# A header may have commas of its own, so only a comma before the next FIELD= or "where"
# separates two pairs.
_BETWEEN_COLUMN_PAIRS = re.compile(r",(?=[\w ]+=|\s*where [^,=]+=)")
_EXPECTED_FORM = "It needs the form video=NAME,query=NAME,start=NAME,end=NAME"


def _parse_columns(columns: Any) -> dict[str, str]:
    """Return the header of each field, from a mapping or from text like "video=File,query=Text"."""
    if isinstance(columns, str):
        pairs = _BETWEEN_COLUMN_PAIRS.split(columns)
        columns = {}
        for pair in pairs:
            field, _, header = pair.partition("=")
            if field in columns:
                raise ValueError(f"It has {field} twice. For several values, write a|b")
            columns[field] = header

    if not isinstance(columns, Mapping):
        raise ValueError(_EXPECTED_FORM)

    headers = {}
    for field, header in columns.items():
        if not str(header).strip():
            raise ValueError(_EXPECTED_FORM)

        # In Python and YAML, a filter's values may be a list.
        if isinstance(header, list | tuple):
            header = "|".join(map(str, header))
        headers[str(field).strip()] = str(header).strip()
    return headers


class JobOptions(Settings):
    """The student and the samples that `train` and `select` work on."""

    student: ModelName = Field(description="The model to train: a hub name or a folder.")
    data: DataFiles = Field(
        description="The training samples: a table, a tool's export or a published set. "
        "Repeat it to join files. With only --videos, train has the teacher label them."
    )
    videos: UserPath | None = Field(
        default=None, description="The videos' folder. Default: beside the data."
    )


class ColumnOptions(Settings, title="Labels"):
    """Which of a table's columns hold which fields."""

    columns: Annotated[dict[str, str], BeforeValidator(_parse_columns)] = Field(
        default={}, description=COLUMNS_HELP
    )


class RowOptions(ColumnOptions, title="Labels"):
    """How a file's rows become samples."""

    join_rows: bool | None = Field(
        default=None,
        description="Take the rows of one video and query as its occurrences. "
        "Default: on, except in published sets.",
    )
    negatives: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="Guess this many absent queries for each real one, from other videos' queries.",
    )


class LabelOptions(Settings, title="Labels"):
    """How far labels are trusted."""

    min_confidence: float = Field(
        default=0.5, ge=0, le=1, description="Leave out model-labelled rows under this confidence."
    )
    exhaustive_labels: bool = Field(
        default=False,
        description="Every occurrence of a labelled query is labelled, "
        "so the rest of its video is a negative.",
    )
