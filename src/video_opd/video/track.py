"""One file's video stream at FFmpeg's level: its packets, its frames, and seeking in it.

Times here are the file's own, in seconds. They need not start at 0.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from video_opd.grounding.times import TIME, seconds
from video_opd.utils.errors import VideoError
from video_opd.video.framing import begins_abruptly
from video_opd.video.opening import check_frame_size, is_raw, main_stream, open_file, own_rate
from video_opd.video.orientation import orientation_of
from video_opd.video.remarks import remarks_on

TIME_TOLERANCE = 1e-3  # Matroska rounds times to milliseconds

_HDR_TRANSFER_FUNCTIONS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_MAX_READ_ERRORS = 100  # in one pass, after which the rest of the file is given up
_AVI_CHUNK_HEADER_BYTES = 8

# These have no header for the whole file, so recordings in them are often cut and joined.
_STREAM_FORMATS = ("mpegts", "mpeg", "dhav")

# After a seek in these, FFmpeg guesses the times, often a frame off.
_FORMATS_WITH_INEXACT_SEEKS = ("mpeg", "dhav")


class VideoTrack:
    """An open video stream, with what its first frame tells about it."""

    def __init__(self, path: Path, rate: float | None = None) -> None:
        """Open the file. `rate` counts only for a raw stream, such as a.h264."""
        self.path = path
        self.given_rate = rate
        self.failed_times: list[float] = []  # of the packets that the decoder has refused
        self.has_read_error = False  # whether the latest pass ended in one

        self._joins: dict[int, int] = {}
        self._first_packet: av.Packet | None = None
        self._needed_times: np.ndarray | None = None  # None means that all frames are decoded
        self._open()

        # FFmpeg counts time in ticks.
        self.seconds_per_tick = float(self._stream.time_base or 0)
        self.tags = self._file.metadata
        self.stream_index = self._stream.index
        self.format_name = self._file.format.name.partition(",")[0]
        self.is_stream = self.format_name in _STREAM_FORMATS
        self._is_raw = is_raw(self._file)

        first_frame = next(self.decode(), None)
        if first_frame is None:
            raise VideoError(
                f"{path} holds no frame that can be decoded. It may be cut off or damaged."
            )

        self.is_hdr = first_frame.color_trc in _HDR_TRANSFER_FUNCTIONS
        self.orientation = orientation_of(first_frame)
        self.size = self._display_size(first_frame)
        check_frame_size(*self.size, path)

        first_timestamp = self.timestamp_of(first_frame)
        if self._is_raw and rate:
            # The given rate overrules any times that FFmpeg makes up for a raw stream.
            self.has_timestamps = False
            self.frame_time = 1 / rate
        else:
            self.has_timestamps = first_timestamp is not None
            self.frame_time = 1 / own_rate(self._stream)

        self.remarks = remarks_on(self._stream, self._file, rate)
        self.is_seekable = (
            self.has_timestamps and self.format_name not in _FORMATS_WITH_INEXACT_SEEKS
        )
        self.can_skip_frames = self._allows_skipping(first_frame)

        self.origin = 0.0
        if self.has_timestamps and first_timestamp is not None:
            start_tick = self._start_tick(first_frame, first_timestamp)
            self.origin = start_tick * self.seconds_per_tick

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def timestamp_of(self, frame: av.VideoFrame) -> int | None:
        """Return when a frame is shown, in ticks."""
        # AVI stores no presentation times. Its frames are shown as they leave the decoder.
        if self.format_name == "avi" and frame.dts is not None:
            return frame.dts
        return frame.best_effort_timestamp

    def duration_of(self, packet: av.Packet) -> float:
        """Return the seconds for which a packet's frame is shown."""
        # FFmpeg gives every packet of a Dahua recording a single tick.
        if not packet.duration or self.format_name == "dhav":
            return self.frame_time
        return packet.duration * self.seconds_per_tick

    def stated_end(self) -> float | None:
        """Return when the stream ends according to its header, if that says."""
        if not self._stream.duration or not self.has_timestamps:
            return None
        return self.origin + self._stream.duration * self.seconds_per_tick

    def promised_end(self) -> float:
        """Return when the video would end if the file were whole, or 0 if no header tells that."""
        # A tick of an AVI file is one frame.
        if self.format_name == "avi":
            return self._stream.frames * self.seconds_per_tick
        if self.format_name == "mov":
            return self.stated_end() or 0.0

        # Matroska has a tag such as "00:00:40.000000000", which may be a copy of a longer file's.
        duration_tag = self._stream.metadata.get("DURATION", "")
        if re.fullmatch(TIME, duration_tag):
            return min(seconds(duration_tag), self.promised_file_end())
        return 0.0

    def promised_file_end(self) -> float:
        """Return when the longest of the file's streams would end, or 0 if no header tells that."""
        # FFmpeg estimates these formats' lengths from the bytes that are there.
        if self.is_stream or self._is_raw:
            return 0.0
        return (self._file.duration or 0) / av.time_base

    def lists_every_frame(self) -> bool:
        """Return whether the header lists all the frames, as that of an ordinary MP4 does."""
        if self.format_name != "mov":
            return False
        return self._stream.frames >= len(self._stream.index_entries)

    def follow_joins(self, joins: dict[int, int]) -> None:
        """Add so many ticks to the frames' times, from each of these packets on."""
        self._joins = joins

        # A time can occur twice, so a seek could land in the wrong part.
        if joins:
            self.is_seekable = False

    def rewind(self) -> None:
        """Go to the file's start, by opening it again. That works even where seeking does not."""
        self.close()
        self._open()

    def seek_attempts(self, time: float) -> Iterator[bool]:
        """Seek to the keyframe at `time`, and on each further iteration to an earlier place.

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

        # Reading the earlier packets is still far cheaper than decoding them.
        is_past_start = time > self.origin + TIME_TOLERANCE
        if self.has_timestamps and not self.is_seekable and is_past_start:
            self.rewind()
            self._first_decoded_time = time - TIME_TOLERANCE
            yield False

        self.rewind()
        yield True

    def packets(self, *, all_streams: bool = False) -> Iterator[av.Packet]:
        """Yield the packets from the current position, going on after damage where FFmpeg can."""
        self.has_read_error = False
        streams = list(self._file.streams) if all_streams else [self._stream]

        for _ in range(_MAX_READ_ERRORS):
            try:
                for packet in self._file.demux(streams):
                    # An empty packet repeats a frame, or marks the end.
                    if packet.size:
                        self.has_read_error = False
                        self._correct_avi_time(packet)
                        yield packet
            except av.FFmpegError:
                self.has_read_error = True
            except IndexError:
                # PyAV can raise this after the last packet, if a stream has appeared midway.
                return
            else:
                return

    def decode(self) -> Iterator[av.VideoFrame]:
        """Yield the frames from the current position. Refused packets go to `failed_times`."""
        shift_ticks = 0
        for index, packet in enumerate(self.packets()):
            if self._first_packet is None and not packet.is_discard:
                self._first_packet = packet

            shift_ticks = self._joins.get(index, shift_ticks)
            _shift(packet, shift_ticks)

            time = self._time_of(packet)
            if time < self._first_decoded_time:
                continue
            self._first_decoded_time = -math.inf

            self._set_skipping_for(packet)
            yield from self._decode_packet(packet, time)

        # With no packet, the decoder gives out the frames that it still holds.
        yield from self._decode_packet(None, math.inf)

    def skip_all_but(self, frame_times: np.ndarray) -> None:
        """Let the decoder skip the frames that are not at these times, if none depends on them."""
        # With infinity at the end, a binary search always lands on an element.
        self._needed_times = np.append(np.unique(frame_times), np.inf)

    def _set_skipping_for(self, packet: av.Packet) -> None:
        if self._needed_times is None or packet.pts is None:
            return

        time = packet.pts * self.seconds_per_tick
        index = self._needed_times.searchsorted(time)
        is_needed = self._needed_times[index] == time

        # NONREF skips the packet only if no other frame refers to it.
        self._stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"

    def _open(self) -> None:
        self._file = open_file(self.path)
        self._stream = main_stream(self._file, self.path)
        self._first_decoded_time = -math.inf

    def _decode_packet(self, packet: av.Packet | None, time: float) -> list[av.VideoFrame]:
        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            self.failed_times.append(time)
            return []

    def _time_of(self, packet: av.Packet) -> float:
        """Return when a packet's frame is shown, or minus infinity if it does not say."""
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None:
            return -math.inf
        return timestamp * self.seconds_per_tick

    def _correct_avi_time(self, packet: av.Packet) -> None:
        """Give a packet of an AVI file the time that the file's index has for it."""
        # FFmpeg counts the frames that it finds, so after a lost one all would come too early.
        if self.format_name != "avi" or packet.stream_index != self.stream_index:
            return
        if packet.pos is None or packet.dts is None:
            return

        entries = self._stream.index_entries
        index = bisect_right(entries, packet.pos, key=lambda entry: entry.pos) - 1
        if index < 0:
            return

        entry = entries[index]
        if packet.pos - entry.pos <= _AVI_CHUNK_HEADER_BYTES:
            _shift(packet, entry.timestamp - packet.dts)

    def _start_tick(self, first_frame: av.VideoFrame, first_timestamp: int) -> int:
        """Return when the video begins, which is before its first frame if its start is damaged."""
        packet = self._first_packet
        if packet is None or packet.pts is None or first_frame.pts is None:
            return first_timestamp

        # If packets are lost before this one, decoding began at 0.
        packet_timestamp = first_timestamp - (first_frame.pts - packet.pts)
        decoding_tick = packet.pts if packet.dts is None else packet.dts
        if decoding_tick > 0 and packet.pos and self._follows_lost_packets(packet.pos):
            return max(0, packet_timestamp - decoding_tick)

        # A recording may begin between two keyframes. What it has before the first is no loss.
        if self.is_stream:
            begins_with_keyframe = packet.is_keyframe and bool(self.failed_times)
        else:
            # A damaged keyframe is no longer marked as one, except in the index.
            entries = self._stream.index_entries
            is_indexed = len(entries) > 0 and entries[0].timestamp <= decoding_tick
            begins_with_keyframe = packet.is_keyframe or (is_indexed and entries[0].is_keyframe)

        if begins_with_keyframe:
            return min(packet_timestamp, first_timestamp)
        return first_timestamp

    def _follows_lost_packets(self, position: int) -> bool:
        """Return whether the packet at this position, the first that is found, is not the first."""
        if self.format_name == "avi":
            entries = self._stream.index_entries
            chunk_position = position - _AVI_CHUNK_HEADER_BYTES
            return len(entries) > 0 and entries[0].pos < chunk_position
        return begins_abruptly(self.path, self.format_name, position)

    def _allows_skipping(self, first_frame: av.VideoFrame) -> bool:
        """Return whether it is safe to leave out the frames that no other refers to."""
        # About half the frames of H.264 are such. In other codecs, and where a packet is half a
        # frame or has a guessed time, leaving one out could spoil a frame that is needed.
        has_exact_times = self.format_name in ("mov", "matroska")
        is_h264 = self._stream.codec_context.name == "h264"
        return is_h264 and has_exact_times and not first_frame.interlaced_frame

    def _display_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return the width and height of a frame once it is upright and has square pixels."""
        pixel_aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        width = max(1, round(frame.width * pixel_aspect_ratio))

        if self.orientation.quarter_turns % 2:
            return frame.height, width
        return width, frame.height


def _shift(packet: av.Packet, ticks: int) -> None:
    """Move a packet's frame later by so many ticks."""
    if packet.pts is not None:
        packet.pts += ticks
    if packet.dts is not None:
        packet.dts += ticks
