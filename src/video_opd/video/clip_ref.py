"""A reference to the footage that a model is shown."""

from pathlib import Path
from typing import NamedTuple

from video_opd.grounding.spans import Span


class ClipRef(NamedTuple):
    """What to decode: a file or a folder of frames, whole or in part."""

    path: Path
    clip: Span | None = None
    frame_rate: float | None = None  # of a folder of frames
