"""A reference to the video, or the part of one, that a model is shown."""

from pathlib import Path
from typing import NamedTuple

from video_opd.grounding.spans import Span


class ClipRef(NamedTuple):
    """What to decode: a file or a folder of frames, whole or in part."""

    path: Path
    clip: Span | None = None  # None is the whole video
    frame_rate: float | None = None  # of a folder of frames, or of a raw stream
