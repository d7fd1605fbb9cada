"""Turning decoded frames into upright RGB arrays of one size."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from video_opd.utils.errors import VideoError
from video_opd.video.container import Container
from video_opd.video.frame_folder import FrameFolder

BT709 = 1  # FFmpeg's number for the colours of ordinary HD video


class Scaler:
    """Converts the frames of one video, and keeps FFmpeg's scaler from one frame to the next."""

    def __init__(self, reader: Container | FrameFolder, size: tuple[int, int]) -> None:
        """Prepare to give upright frames of `size`, which is a width and a height."""
        self._path = reader.path
        self._orientation = reader.orientation
        self._reformatter = VideoReformatter()

        # Frames are scaled in the decoder's own format, before they are turned upright.
        self._size_before_turning = size
        if reader.orientation.quarter_turns % 2:
            self._size_before_turning = size[::-1]

        self._colour_options: dict[str, Any] = {}
        if reader.is_hdr:
            self._colour_options = {"dst_color_trc": BT709, "dst_color_primaries": BT709}

    def to_rgb(self, frame: av.VideoFrame) -> np.ndarray:
        """Return the frame as a (height, width, 3) array of uint8."""
        try:
            rgb_frame = self._reformatter.reformat(
                frame,
                *self._size_before_turning,
                "rgb24",
                interpolation="BICUBIC",
                threads=1,
                **self._colour_options,
            )
        except av.FFmpegError as error:
            raise VideoError(
                f"{self._path} has a frame that cannot be made RGB ({error.strerror})."
            ) from None

        pixels = np.rot90(rgb_frame.to_ndarray(), self._orientation.quarter_turns)
        if self._orientation.mirrored:
            return pixels[:, ::-1]
        return pixels
