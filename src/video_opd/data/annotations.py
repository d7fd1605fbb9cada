"""Reading samples from the project's JSON Lines format."""

import json
import math
import os
from pathlib import Path
from typing import Any

from video_opd.data.samples import Sample
from video_opd.errors import UserError
from video_opd.grounding.spans import Span


def load_samples(path: str | os.PathLike[str], videos: str | os.PathLike[str] | None = None) -> list[Sample]:
    """The samples of a file. A relative video path is looked up under `videos`, else beside the file."""
    path = Path(path)
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    samples = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                samples.append(_sample(json.loads(line), number))
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{path}, line {number}: expected video, query, start, end ({error}).") from None
    if not samples:
        raise UserError(f"{path} holds no samples.")
    for sample in samples:
        places = (Path(folder) / sample.video for folder in (videos, path.parent) if folder)
        sample.path = next((place for place in places if place.exists()), None)
    return samples


def _sample(row: dict[str, Any], line: int) -> Sample:
    sample = Sample(str(row["video"]), str(row["query"]).strip(), line=line)
    if row.get("start") is not None or row.get("end") is not None:
        sample.spans = (Span(float(row["start"]), float(row["end"])),)
        if not sample.spans[0].start < sample.spans[0].end < math.inf:
            sample.problem = "the start is not before the end"
    return sample
