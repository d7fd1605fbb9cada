"""Videos and queries as a command line gives them. No torch, so that a mistake shows at once."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.samples import Sample, check_queries
from video_opd.data.video_lookup import videos_in
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_CLIP = re.compile(r"s_[\da-f]{8}\.mp4$")  # how our clips' names end


def each_video(paths: Sequence[Path], clips: Path | None = None) -> list[Path]:
    """With each folder's videos in its place, and none twice. Those that were cut out into `clips` are no footage."""
    cut = clips and clips.expanduser().resolve()
    found: dict[str, Path] = {}
    for path in (path.expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"There is no video file at {path}. Only local files are read.")
        if not (files := videos_in(path) if path.is_dir() else [path]):
            raise UserError(f"The folder {path} holds no video file, at any depth.")
        for file in (
            f
            for f in files
            if f == path or not (f.resolve().parent == cut and _CLIP.search(f.name))
        ):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def asked_of(
    videos: Sequence[Path], queries: Sequence[str], within: Path | None = None
) -> list[Sample]:
    check_queries(queries)
    names = {
        video: video.relative_to(within).as_posix() if within else str(video) for video in videos
    }
    return [Sample(name, query, path=video) for video, name in names.items() for query in queries]
