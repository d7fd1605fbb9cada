"""Videos and queries as a command line gives them. No torch, so that a mistake shows at once."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.finder import VIDEO_SUFFIXES, videos_in
from video_opd.data.samples import Sample, check_queries
from video_opd.errors import UserError

log = logging.getLogger(__name__)

_CLIP = re.compile(r"s_[\da-f]{8}\.mp4$")  # how our clips' names end


def videos_and_queries(first: Path, rest: Sequence[str], has_more_queries: bool) -> tuple[list[Path], list[str]]:
    """Tells them apart, since a shell's pattern gives any number of videos."""
    videos, queries = [first], list[str]()
    for place, word in enumerate(rest, 1):
        named_so = Path(word).suffix.lower() in VIDEO_SUFFIXES
        may_be_a_path = not queries and (has_more_queries or place < len(rest) or os.sep in word)
        if os.path.isfile(word):  # noqa: PTH113 (Path's raises on a name that is too long)
            is_video = named_so or (may_be_a_path and not word.isalpha())
        elif os.path.isdir(word):  # noqa: PTH112
            if (is_video := may_be_a_path and bool(videos_in(Path(word)))) and word.isalpha() and first.is_file():
                log.warning("%r is taken for the folder of that name. To ask for it, use --queries.", word)
        else:
            is_video = named_so and " " not in Path(word).name
        if not is_video and (named_so or word.endswith((os.sep, ".txt"))):
            log.warning("%r is taken for a query. Check the path of a video, and give a file with --queries.", word)
        videos += [Path(word)] * is_video
        queries += [word] * (not is_video)
    return videos, queries


def each_video(paths: Sequence[Path], clips: Path | None = None) -> list[Path]:
    """With each folder's videos in its place, and none twice. Those that were cut out into `clips` are no footage."""
    cut = clips and clips.expanduser().resolve()
    found: dict[str, Path] = {}
    for path in (path.expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"There is no video file at {path}. Only local files are read.")
        if not (files := videos_in(path) if path.is_dir() else [path]):
            raise UserError(f"The folder {path} holds no video file, at any depth.")
        for file in (f for f in files if f == path or not (f.resolve().parent == cut and _CLIP.search(f.name))):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def asked_of(videos: Sequence[Path], queries: Sequence[str], within: Path | None = None) -> list[Sample]:
    check_queries(queries)
    names = {video: video.relative_to(within).as_posix() if within else str(video) for video in videos}
    return [Sample(name, query, path=video) for video, name in names.items() for query in queries]
