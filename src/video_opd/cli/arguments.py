"""Telling the videos on a command line from its queries."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from video_opd.data.video_lookup import VIDEO_SUFFIXES, videos_in

log = logging.getLogger(__name__)


def videos_and_queries(
    first: Path, rest: Sequence[str], has_more_queries: bool
) -> tuple[list[Path], list[str]]:
    """Tells them apart, since a shell's pattern gives any number of videos."""
    videos, queries = [first], list[str]()
    for place, word in enumerate(rest, 1):
        named_so = Path(word).suffix.lower() in VIDEO_SUFFIXES
        may_be_a_path = not queries and (has_more_queries or place < len(rest) or os.sep in word)
        if os.path.isfile(word):  # noqa: PTH113 (Path's raises on a name that is too long)
            is_video = named_so or (may_be_a_path and not word.isalpha())
        elif os.path.isdir(word):  # noqa: PTH112
            if (
                (is_video := may_be_a_path and bool(videos_in(Path(word))))
                and word.isalpha()
                and first.is_file()
            ):
                log.warning(
                    "%r is taken for the folder of that name. To ask for it, use --queries.", word
                )
        else:
            is_video = named_so and " " not in Path(word).name
        if not is_video and (named_so or word.endswith((os.sep, ".txt"))):
            log.warning(
                "%r is taken for a query. Check the path of a video, and give a file with --queries.",
                word,
            )
        videos += [Path(word)] * is_video
        queries += [word] * (not is_video)
    return videos, queries
