"""One file's video stream at FFmpeg's level: its packets, its frames, and seeking in it.

Times here are the file's own, in seconds. They need not start at 0.
"""

import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from video_opd.grounding.times import TIME, seconds
from video_opd.utils.errors import VideoError
from video_opd.video.opening import check_frame_size, main_stream, open_file

TIME_TOLERANCE = 1e-3  # Matroska rounds times to milliseconds
MAX_REORDERING = 2.0  # seconds by which packets may be out of presentation order

_DEFAULT_FPS = 25  # what FFmpeg assumes of a stream that states no rate
_HDR_TRANSFER_FUNCTIONS = (16, 18)  # FFmpeg's numbers for PQ and HLG


class Orientation(NamedTuple):
    """What a player does to a stored frame before it shows it."""

    quarter_turns: int = 0  # anticlockwise
    mirrored: bool = False  # whether left and right are then swapped


class VideoTrack:
    """An open video stream, with what its first frame tells about it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None  # the first sign that the file is not whole
        self._needed_times: np.ndarray | None = None  # None means that all frames are decoded
        self._open()

        first_frame = next(self.decode(), None)
        if first_frame is None:
            raise VideoError(
                f"{path} holds no frame that can be decoded. It may be cut off or damaged."
            )

        # FFmpeg counts time in ticks. A raw stream, such as a.h264, has a rate and no timestamps.
        first_timestamp = self.timestamp_of(first_frame)
        self.seconds_per_tick = float(self._stream.time_base or 0)
        self.has_timestamps = first_timestamp is not None
        self.origin = 0.0
        if first_timestamp is not None:
            self.origin = first_timestamp * self.seconds_per_tick

        fps = self._stream.guessed_rate or self._stream.average_rate or _DEFAULT_FPS
        self.frame_time = 1 / float(fps)

        # After a seek in an MPEG program stream, FFmpeg guesses the times, often a frame off.
        self.is_seekable = self.has_timestamps and self._file.format.name != "mpeg"
        self.can_skip_frames = self._allows_skipping(first_frame)

        self.is_hdr = first_frame.color_trc in _HDR_TRANSFER_FUNCTIONS
        self.orientation = _orientation_of(first_frame)
        self.size = self._display_size(first_frame)
        check_frame_size(*self.size, path)

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def note_damage(self, damage: str | None) -> None:
        """Record a sign that the file is damaged, unless there has been one already."""
        self.damage = self.damage or damage

    def timestamp_of(self, frame: av.VideoFrame) -> int | None:
        """Return when a frame is shown, in ticks."""
        # AVI stores no presentation times. Its frames are shown as they leave the decoder.
        if self._file.format.name == "avi" and frame.dts is not None:
            return frame.dts
        return frame.best_effort_timestamp

    def stated_end(self) -> float | None:
        """Return when the stream ends according to its header, if that says."""
        if not self._stream.duration:
            return None
        return self.origin + self._stream.duration * self.seconds_per_tick

    def stated_length(self) -> float:
        """Return the length that any of the headers gives the stream, or else 0."""
        # A tick of an AVI file is one frame.
        ticks = self._stream.frames if self._file.format.name == "avi" else self._stream.duration
        if ticks:
            return ticks * self.seconds_per_tick

        # Matroska has a tag such as "00:00:40.000000000".
        duration_tag = self._stream.metadata.get("DURATION", "")
        if re.fullmatch(TIME, duration_tag):
            return seconds(duration_tag)

        # With several streams, the file's length could be that of a longer sound track.
        if len(self._file.streams) == 1:
            return (self._file.duration or 0) / av.time_base
        return 0

    def seek_attempts(self, time: float) -> Iterator[bool]:
        """Seek to `time`, and on each further iteration to an earlier one.

        In a file with no index a seek may land too late, which only the caller can tell. Each
        attempt yields whether it is at the file's very start, as the last one is.
        """
        # The margins are 0, 1, 4, 16... seconds.
        margin = 0.0
        while self.is_seekable and time - margin > self.origin + TIME_TOLERANCE:
            try:
                ticks = round((time - margin) / self.seconds_per_tick)
                self._file.seek(ticks, stream=self._stream)
            except (av.FFmpegError, OverflowError):
                break
            yield False
            margin = max(4 * margin, 1.0)

        # Opening the file again reaches its start even where seeking does not work.
        self.close()
        self._open()
        yield True

    def packets(self) -> Iterator[av.Packet]:
        """Yield the packets from the current position, up to the end or the first damage."""
        try:
            yield from self._file.demux(self._stream)
        except av.FFmpegError as error:
            self.note_damage(error.strerror)

            # An empty packet flushes the frames that the decoder still holds.
            yield av.Packet()

    def decode(self) -> Iterator[av.VideoFrame]:
        """Yield the frames from the current position, leaving out any that are damaged."""
        for packet in self.packets():
            self._set_skipping_for(packet)
            try:
                yield from self._stream.decode(packet if packet.size else None)
            except av.FFmpegError as error:
                self.note_damage(error.strerror)

    def skip_all_but(self, frame_times: np.ndarray) -> None:
        """Let the decoder skip the frames that are not at these times, if none depends on them."""
        # With infinity at the end, a binary search always lands on an element.
        self._needed_times = np.append(np.unique(frame_times), np.inf)

    def _set_skipping_for(self, packet: av.Packet) -> None:
        if self._needed_times is None or packet.pts is None:
            return

        time = packet.pts * self.seconds_per_tick
        is_needed = self._needed_times[self._needed_times.searchsorted(time)] == time

        # NONREF skips the packet only if no other frame refers to it.
        self._stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"

    def _open(self) -> None:
        self._file = open_file(self.path)
        self._stream = main_stream(self._file, self.path)

    def _allows_skipping(self, first_frame: av.VideoFrame) -> bool:
        """Return whether it is safe to leave out the frames that no other refers to."""
        # About half the frames of H.264 are such. In other codecs, and where a packet is half a
        # frame or has a guessed time, leaving one out could spoil a frame that is needed.
        has_exact_times = self._file.format.name.startswith(("mov", "matroska"))
        is_h264 = self._stream.codec_context.name == "h264"
        return is_h264 and has_exact_times and not first_frame.interlaced_frame

    def _display_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return the width and height of a frame once it is upright and has square pixels."""
        pixel_aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        width = max(1, round(frame.width * pixel_aspect_ratio))

        if self.orientation.quarter_turns % 2:
            return frame.height, width
        return width, frame.height


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()

    # The matrix is 3×3 integers, row by row. Its corner [[a, b], [c, d]] turns and mirrors.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))

    # A negative determinant mirrors. With that undone, the first row is (cos θ, −sin θ).
    mirrored = a * d < b * c
    cosine = -a if mirrored else a
    angle = math.atan2(-b, cosine)
    return Orientation(round(angle / (math.pi / 2)) % 4, mirrored)
