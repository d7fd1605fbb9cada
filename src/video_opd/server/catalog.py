"""The videos that the server was given. A request can name only these, and only by an id."""

import hashlib
import os
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from fastapi import HTTPException

from video_opd.server.media import Footage
from video_opd.utils.errors import VideoError
from video_opd.video.clip_ref import ClipRef

_ID_DIGITS = 24


class Catalog:
    """Gives each video an id, which stays the same when the server is started again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._common_folder = _common_folder(paths)
        self._videos: dict[str, ClipRef] = {}
        for path in paths:
            self.admit(path)

    def admit(self, path: Path, frame_rate: float | None = None) -> str:
        """Return the id of a video that the index or the labels name, and serve it from now on."""
        video_id = hashlib.sha256(os.fsencode(path)).hexdigest()[:_ID_DIGITS]

        # Only a row of the labels knows the rate of a folder of frames, and that must be kept.
        if frame_rate or video_id not in self._videos:
            self._videos[video_id] = ClipRef(path, None, frame_rate)
        return video_id

    def short_name(self, name: str) -> str:
        """Return a video's name without the folders that all the videos are in."""
        return name.removeprefix(self._common_folder)

    def video(self, video_id: str) -> ClipRef:
        """Return the video that has this id."""
        if video_id not in self._videos:
            raise HTTPException(
                HTTPStatus.NOT_FOUND, "The server was not given this video. Load the page again."
            )
        return self._videos[video_id]

    def footage(self, video_id: str) -> Footage:
        """Return the video that has this id, as its file is now."""
        video = self.video(video_id)
        try:
            status = video.path.stat()
        except OSError as error:
            raise VideoError(f"{video.path} cannot be opened ({error.strerror}).") from None
        return Footage(video, status.st_mtime_ns, status.st_size)


def _common_folder(paths: Sequence[Path]) -> str:
    """Return the deepest folder that holds all the paths, with a separator at its end."""
    try:
        folder = os.path.commonpath([path.parent for path in paths])
    except ValueError:  # there are no paths, or they are on different drives
        return ""
    return folder + os.sep
