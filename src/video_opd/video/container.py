"""A video file as a player shows it: which frame is on screen at which time.

Headers lie about length and rate, so every time here comes from presentation times.
"""

import math
import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.grounding.times import TIME, seconds
from video_opd.utils.errors import VideoError

MAX_PIXELS = 8192 * 8192
_OPTIONS = {
    "protocol_whitelist": "file",
    # Formats that hold their own pictures. A playlist (hls, concat, dash) would open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif,apng,mxf,nut,ivf,"
    "yuv4mpegpipe,h264,hevc,m4v,dv,rm",
    "max_pixels": str(MAX_PIXELS),
}
# Before version 19, PyAV raises on a tag that is not UTF-8. From then on, it refuses this argument.
_LENIENT: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_ROUNDING = 1e-3  # Matroska keeps times in milliseconds
# A frame that is about to appear stands for a time better than one that is about to go: at 29.97 fps,
# second 18 is then 18.018 and not 17.985, which SmolVLM2 would call second 17.
_SOON = 0.05
_REORDERING = 2.0  # seconds by which packets may be out of presentation order

HDR = (16, 18)  # FFmpeg's numbers for the transfer functions PQ and HLG
MAPS_TONES = av.library_versions["libswscale"] >= (9,)

Timed = tuple[float, av.VideoFrame]


def open_file(path: Path) -> av.container.InputContainer:
    try:
        return av.open(f"file:{path.absolute()}", "r", options=_OPTIONS, **_LENIENT)
    except av.FFmpegError as error:
        raise VideoError(f"{path} is not a video that can be read ({error.strerror}).") from None


class Container:
    """`duration` and the frames' times count from the first frame, or from the start of the clip."""

    def __init__(self, path: Path, clip: Span | None) -> None:
        self.path = path
        self.damage: str | None = None  # the first sign that the file is not whole
        self._stamps = array("d")  # every frame's time
        self._needed: np.ndarray | None = (
            None  # the times of the frames that may be shown; None for all
        )
        self._open()
        first = next(self._decode(), None)
        if first is None:
            raise VideoError(
                f"{path} holds no frame that can be decoded. It may be cut off or damaged."
            )
        stream = self._stream
        self._tick = float(stream.time_base or 0)
        self.frame_time = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        self._untimed = self._stamp(first) is None  # a raw stream has a rate and nothing else
        self._origin = (self._stamp(first) or 0) * self._tick
        # After a seek in an MPEG program stream, FFmpeg guesses the times, and is often a frame off.
        self._seekable = not self._untimed and self._file.format.name != "mpeg"
        # About half the frames of H.264 are ones that no other refers to. In other codecs, and where a
        # packet is half a frame or has a guessed time, leaving one out could spoil a frame that we need.
        whole_frames = (
            self._file.format.name.startswith(("mov", "matroska")) and not first.interlaced_frame
        )
        self._can_skip = whole_frames and stream.codec_context.name == "h264"
        self.quarter_turns, self.mirrored = _orientation(first)
        self.is_hdr = first.color_trc in HDR
        width = max(1, round(first.width * float(stream.sample_aspect_ratio or 1)))
        self.size = (first.height, width) if self.quarter_turns % 2 else (width, first.height)
        self._check_size(*self.size)

        self._start = self._origin + (clip.start if clip else 0.0)
        self._keyframes, self._end = self._scan(self._origin + clip.end if clip else math.inf)
        self.duration = round(self._end - self._start, 6)
        if self.duration <= 0:
            raise VideoError(
                f"{path} ends before its clip starts, at {self._start - self._origin:g} s."
            )

    def close(self) -> None:
        self._file.close()

    @property
    def start(self) -> float:
        """The file's own time at our 0."""
        return self._start

    def frames_at(self, times: Sequence[float]) -> Iterator[Timed]:
        """For each of the ascending `times`: the frame on screen, and the time at which it appeared."""
        if self._can_skip and len(stamps := np.sort(self._stamps)):
            places = stamps.searchsorted(self._start + np.array(times) - _ROUNDING)
            self._needed = np.append(
                np.unique(stamps.take([places - 1, places], mode="clip")), np.inf
            )
        frames: Iterator[Timed] = iter(())
        shown = coming = None
        for index, wanted in enumerate(self._start + time for time in times):
            keyframe = self._keyframe_before(wanted)
            if index == 0 or (coming and keyframe > coming[0] + 1):  # seek over what is not needed
                frames = self._frames_from(keyframe)
                shown, coming = None, next(frames, None) or shown
            while coming and coming[0] <= min(wanted + _SOON, self._end - _ROUNDING):
                if shown and shown[0] >= wanted - _ROUNDING:
                    break
                shown, coming = coming, next(frames, None)
            found = shown or coming
            if found is None:
                raise VideoError(
                    f"{self.path} holds no frame that can be decoded at {times[index]:g} s."
                )
            yield round(max(found[0] - self._start, 0.0), 6), found[1]

    def _stamp(self, frame: av.VideoFrame) -> int | None:
        """AVI stores no presentation times. Its frames are shown as they leave the decoder."""
        if self._file.format.name == "avi" and frame.dts is not None:
            return frame.dts
        return frame.best_effort_timestamp

    def _keyframe_before(self, time: float) -> float:
        index = bisect_right(self._keyframes, time + _ROUNDING)
        return self._keyframes[index - 1] if index else self._origin

    def _frames_from(self, time: float) -> Iterator[Timed]:
        """Decodes onwards from a frame at or before `time`."""
        for from_start in self._seeks(time):
            if (
                from_start and time > self._origin + 10
            ):  # seeking fails here, so do not start over again
                self._keyframes = []
            last = None
            for frame in self._decode():
                if (stamp := self._stamp(frame)) is not None and not self._untimed:
                    now = stamp * self._tick
                else:
                    now = self._origin if last is None else last + self.frame_time
                if last is None and not from_start and now > time + _ROUNDING:
                    break
                if last is not None and now < last - _REORDERING:  # see _scan
                    break
                last = now
                yield now, frame
            if last is not None:
                return

    def _scan(self, stop: float) -> tuple[list[float], float]:
        """The keyframes' times and the end of the footage, from the packets alone."""
        for _ in self._seeks(self._start):
            keyframes, last, end, decoded = [], -math.inf, self._origin, -math.inf
            del self._stamps[:]
            for packet in self._packets():
                if not packet.size or packet.is_discard:  # the final flush, or cut by an edit list
                    continue
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is None or self._untimed:
                    end += self.frame_time
                    continue
                if packet.dts is not None:
                    if packet.dts * self._tick < decoded - _REORDERING:
                        self._note(
                            f"its times start over after {end - self._origin:.1f} s, as in joined files"
                        )
                        self._seekable = False
                        break
                    decoded = packet.dts * self._tick
                time = stamp * self._tick
                self._stamps.append(time)
                if time > last:
                    last, end = (
                        time,
                        time + ((packet.duration or 0) * self._tick or self.frame_time),
                    )
                if packet.is_keyframe:
                    keyframes.append(time)
                if time > stop + _REORDERING:
                    break
            if keyframes and keyframes[0] <= self._start + _ROUNDING:
                break
        stated_end = self._origin + (self._stream.duration or math.nan) * self._tick
        if last < stated_end < end:  # with reordered frames, a packet may carry another's duration
            end = stated_end
        if self._start < end < stop and end < 0.95 * (stated := self._stated_length()) - 1:
            self._note(f"it ends at {end - self._origin:.1f} s, and its header says {stated:.1f} s")
        return sorted(keyframes), min(end, stop)

    def _stated_length(self) -> float:
        ticks = self._stream.frames if self._file.format.name == "avi" else self._stream.duration
        if ticks:
            return ticks * self._tick
        if re.fullmatch(TIME, tag := self._stream.metadata.get("DURATION", "")):  # Matroska's
            return seconds(tag)
        return (self._file.duration or 0) / av.time_base if len(self._file.streams) == 1 else 0

    def _seeks(self, time: float) -> Iterator[bool]:
        """Moves to `time`, and on each further try earlier, since a file with no index may land late.

        Yields whether it is at the very start, which is the last try.
        """
        back = 0.0
        while self._seekable and time - back > self._origin + _ROUNDING:
            try:
                self._file.seek(round((time - back) / self._tick), stream=self._stream)
            except (av.FFmpegError, OverflowError):
                break
            yield False
            back = 4 * back or 1.0
        self.close()
        self._open()
        yield True

    def _open(self) -> None:
        self._file = open_file(self.path)
        cover = av.stream.Disposition.attached_pic
        streams = [
            s for s in self._file.streams.video if s.codec_context and not s.disposition & cover
        ]
        if not streams:
            raise VideoError(f"{self.path} has no video stream that can be decoded.")
        self._stream = max(streams, key=lambda s: s.codec_context.width * s.codec_context.height)
        codec = self._stream.codec_context
        self._check_size(codec.width, codec.height)
        if codec.width * codec.height > 128 * 128:  # tiny frames decode faster than threads start
            codec.thread_type = "AUTO"

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MAX_PIXELS:
            raise VideoError(
                f"{self.path} has frames of {width}×{height}; the limit is 8192×8192 pixels."
            )

    def _packets(self) -> Iterator[av.Packet]:
        try:
            yield from self._file.demux(self._stream)
        except av.FFmpegError as error:
            self._note(error.strerror)
            yield av.Packet()  # flushes the frames that the decoder still holds

    def _decode(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            if self._needed is not None and packet.pts is not None:
                is_needed = (
                    self._needed[self._needed.searchsorted(time := packet.pts * self._tick)] == time
                )
                self._stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            try:
                yield from self._stream.decode(packet if packet.size else None)
            except av.FFmpegError as error:
                self._note(error.strerror)

    def _note(self, damage: str | None) -> None:
        self.damage = self.damage or damage


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Quarter turns anticlockwise, and whether left and right are then swapped."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 0, False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    mirrored = a * d < b * c
    return round(math.atan2(-b, -a if mirrored else a) / (math.pi / 2)) % 4, mirrored
