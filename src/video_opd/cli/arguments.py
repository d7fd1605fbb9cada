"""Telling the videos among the arguments of `ground` from its queries.

A shell's pattern such as `*.mp4` gives any number of videos, so their position does not tell.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from video_opd.data.video_lookup import VIDEO_SUFFIXES, videos_in

log = logging.getLogger(__name__)


class GroundArguments(NamedTuple):
    """What to search, and what to search for."""

    videos: list[Path]  # files and folders
    queries: list[str]


def videos_and_queries(
    first: Path, rest: Sequence[str], *, has_more_queries: bool
) -> GroundArguments:
    """Sort the arguments into videos and queries. The first is always a video.

    `has_more_queries` says that a file gives queries too, so the arguments need not hold any.
    """
    videos = [first]
    queries: list[str] = []

    for position, word in enumerate(rest, start=1):
        # Videos come before the queries. The last word is the query if there is no other one,
        # unless it is plainly a path.
        is_last = position == len(rest)
        must_be_the_query = is_last and not has_more_queries and os.sep not in word
        may_be_path = not queries and not must_be_the_query

        if _is_video(word, may_be_path=may_be_path):
            videos.append(Path(word))
            _warn_if_it_looks_like_a_query(word, first)
        else:
            queries.append(word)
            _warn_if_it_looks_like_a_path(word)
    return GroundArguments(videos, queries)


def _is_video(word: str, *, may_be_path: bool) -> bool:
    """Return whether an argument stands for a video, or for a folder of videos."""
    # Unlike pathlib, os.path does not raise on a query that is too long to be a file's name.
    if os.path.isfile(word):  # noqa: PTH113
        # A plain word such as "dog" is a query, even if some file has that name.
        return _has_video_suffix(word) or (may_be_path and not word.isalpha())

    if os.path.isdir(word):  # noqa: PTH112
        return may_be_path and bool(videos_in(Path(word)))

    # "typo.mp4" is a video that is missing, and "he opens notes.mp4" is a query.
    return _has_video_suffix(word) and " " not in Path(word).name


def _has_video_suffix(word: str) -> bool:
    return Path(word).suffix.lower() in VIDEO_SUFFIXES


def _warn_if_it_looks_like_a_query(word: str, first_video: Path) -> None:
    # In `ground a.mp4 dog cat`, a folder named dog is probably there by chance. A plain word is
    # only ever taken for a video if it names a folder.
    if word.isalpha() and first_video.is_file():
        log.warning("%r is taken for the folder of that name. To ask for it, use --queries.", word)


def _warn_if_it_looks_like_a_path(word: str) -> None:
    if _has_video_suffix(word) or word.endswith((os.sep, ".txt")):
        log.warning(
            "%r is taken for a query. Check the path of a video, and give a file with --queries.",
            word,
        )
