"""Finding a video's frames, its joins, its losses and its true end from its packets alone."""

import math
from array import array
from bisect import bisect_left, bisect_right
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.video.framing import ends_abruptly
from video_opd.video.losses import NEARBY_PACKETS, ByteLedger, has_hole, losses_near
from video_opd.video.track import TIME_TOLERANCE, VideoTrack

_SCAN_MARGIN_SECONDS = 2.0  # by which a packet's decoding time may be off
_MAX_JITTER = 1.55  # at a constant rate, the longest frame over the shortest; 3:2 pulldown has 1.5

# A whole video may end this much before its header says, and a whole file a little more.
_MAX_VIDEO_SHORTFALL_SECONDS = 0.25
_MAX_FILE_SHORTFALL_SECONDS = 1.0

_MAX_STEP_BACK_SECONDS = 0.5
_MAX_STEP_FORWARD_SECONDS = 10  # FFmpeg closes a longer gap in a stream, too
_MAX_STILL_SECONDS = 3600

_MIN_BYTES_TO_CACHE = 1e7  # a smaller file is scanned in a moment
_CACHED_TIMELINES = 32


@dataclass(frozen=True)
class Timeline:
    """When the frames of a stretch of video are shown, in the file's own time.

    After a join, that time continues from the part before.
    """

    end: float
    frame_times: np.ndarray  # ascending
    keyframe_times: list[float]  # ascending
    joins: dict[int, int]  # by a part's first packet, the ticks that are added to its times
    unread: list[Span]

    def keyframe_before(self, time: float) -> float | None:
        """Return the time of the last keyframe at or before `time`, if there is one."""
        earlier_count = bisect_right(self.keyframe_times, time + TIME_TOLERANCE)
        if not earlier_count:
            return None
        return self.keyframe_times[earlier_count - 1]

    def recovery_from(self, time: float) -> float:
        """Return when the picture is whole again, if the frames before `time` are damaged."""
        # Every frame up to the next keyframe builds on the damaged ones.
        index = bisect_left(self.keyframe_times, time)
        if index < len(self.keyframe_times):
            return self.keyframe_times[index]
        return self.end


def has_constant_rate(frame_times: np.ndarray) -> bool:
    """Return whether the ascending times are evenly spaced, apart from jitter."""
    intervals = np.diff(frame_times)
    intervals = intervals[intervals > TIME_TOLERANCE]
    if not intervals.size:
        return True
    return bool(intervals.max() <= _MAX_JITTER * intervals.min())


def scan_timeline(track: VideoTrack, start: float, stop: float) -> Timeline:
    """Return a timeline that reaches from a keyframe at or before `start`, to `stop` or the end."""
    is_whole_file = start <= track.origin and stop == math.inf
    if track.is_seekable and not track.is_stream and not is_whole_file:
        for is_at_file_start in track.seek_attempts(start):
            timeline = _Scan(track).run(stop)
            if is_at_file_start:
                return timeline
            if timeline.joins:
                break
            if timeline.keyframe_before(start) is not None:
                return timeline

    # A time means nothing until the joins before it are known, so the whole file must be scanned.
    # The cache keeps that from happening again each time that a long recording is opened.
    status = track.path.stat()
    if status.st_size >= _MIN_BYTES_TO_CACHE:
        version = (status.st_ino, status.st_size, status.st_ctime_ns)
        return _scan_whole_file(track.path.absolute(), track.given_rate, version)
    track.rewind()
    return _Scan(track).run(math.inf)


@lru_cache(_CACHED_TIMELINES)
def _scan_whole_file(path: Path, rate: float | None, _version: tuple[int, ...]) -> Timeline:
    with closing(VideoTrack(path, rate)) as track:
        track.rewind()
        return _Scan(track).run(math.inf)


class _Scan:
    """One pass over the packets, from the track's position on."""

    def __init__(self, track: VideoTrack) -> None:
        self._track = track
        self._ledger = ByteLedger(track)

        # These are in decoding order. An array takes a quarter of a list's memory.
        self._frame_times = array("d")
        self._keyframe_times: list[float] = []
        self._suspects: list[int] = []  # the frames, by index, at which something may be missing

        self._packet_count = 0
        self._joins: dict[int, int] = {}
        self._shift_ticks = 0
        self._broken_joins: list[Span] = []  # those whose part does not begin with a keyframe

        self._first_hole_time = math.inf  # in a raw stream
        self._decoding_time = -math.inf
        self._last_frame_time = -math.inf
        self._last_packet_duration = 0.0
        self._end = track.origin
        self._end_of_other_streams = -math.inf

    def run(self, stop: float) -> Timeline:
        """Return the timeline of the packets until safely past `stop`."""
        is_last_packet_corrupt = False
        for packet in self._track.packets(all_streams=True):
            is_video = packet.stream_index == self._track.stream_index
            follows_skipped_bytes = self._ledger.add(packet, is_video=is_video)
            is_last_packet_corrupt = packet.is_corrupt

            if is_video:
                self._add_video_packet(packet, follows_skipped_bytes=follows_skipped_bytes)
            else:
                self._add_other_packet(packet)

            # No frame is shown before it is decoded, so all the earlier ones have been seen.
            if self._decoding_time > stop + _SCAN_MARGIN_SECONDS:
                return self._to_timeline(is_cut_off=False)

        is_cut_off = is_last_packet_corrupt or self._is_cut_off()
        return self._to_timeline(is_cut_off=is_cut_off)

    def _add_other_packet(self, packet: av.Packet) -> None:
        if packet.pts is not None:
            end_tick = packet.pts + (packet.duration or 0)
            end = end_tick * float(packet.time_base)
            self._end_of_other_streams = max(self._end_of_other_streams, end)

    def _add_video_packet(self, packet: av.Packet, *, follows_skipped_bytes: bool) -> None:
        track = self._track
        packet_index = self._packet_count
        self._packet_count += 1

        # An edit list has cut this frame.
        if packet.is_discard:
            return
        if follows_skipped_bytes or packet.is_corrupt:
            self._suspects.append(len(self._frame_times))

        timestamp = packet.dts if packet.pts is None else packet.pts
        if not track.has_timestamps:
            if has_hole(packet, track):
                self._first_hole_time = min(self._first_hole_time, self._end)
            self._add_frame(packet, self._end, track.frame_time)
            return
        if timestamp is None:
            self._end += track.frame_time
            return

        if self._begins_new_part(packet, timestamp, follows_skipped_bytes=follows_skipped_bytes):
            self._shift_ticks = round(self._end / track.seconds_per_tick) - timestamp
            self._joins[packet_index] = self._shift_ticks
            if not packet.is_keyframe:
                self._broken_joins.append(Span(self._end, self._end))

        if packet.dts is not None:
            self._decoding_time = self._seconds(packet.dts)
        self._add_frame(packet, self._seconds(timestamp), track.duration_of(packet))

    def _add_frame(self, packet: av.Packet, time: float, duration: float) -> None:
        self._frame_times.append(time)
        self._last_packet_duration = duration
        if packet.is_keyframe:
            self._keyframe_times.append(time)

        # The video ends when its latest frame does, which need not be in the last packet.
        if time > self._last_frame_time:
            self._last_frame_time = time
            self._end = time + duration

    def _seconds(self, ticks: int) -> float:
        return (ticks + self._shift_ticks) * self._track.seconds_per_tick

    def _begins_new_part(
        self, packet: av.Packet, timestamp: int, *, follows_skipped_bytes: bool
    ) -> bool:
        """Return whether the times jump at this packet, as they do where two files were joined."""
        time = self._seconds(timestamp)

        # No order of frames puts a keyframe before the previous one.
        if packet.is_keyframe and self._keyframe_times:
            steps_back = time < self._last_frame_time - _MAX_STEP_BACK_SECONDS
            if steps_back and time <= self._keyframe_times[-1]:
                return True

        # Only streams store decoding times that can be relied on.
        if not self._track.is_stream or packet.dts is None or self._decoding_time == -math.inf:
            return False
        step = self._seconds(packet.dts) - self._decoding_time
        if step < -_MAX_STEP_BACK_SECONDS or step > _MAX_STILL_SECONDS:
            return True

        # After a loss the times are still right, and it seldom ends just at a keyframe.
        if step <= _MAX_STEP_FORWARD_SECONDS or follows_skipped_bytes or not packet.is_keyframe:
            return False

        # A transport stream may also hold a still picture. Its packets' counter then runs on.
        if self._track.format_name != "mpegts":
            return True
        return self._has_recent_suspect()

    def _has_recent_suspect(self) -> bool:
        """Return whether one of the last few packets showed a sign that something is missing."""
        if not self._suspects:
            return False
        packets_since = len(self._frame_times) - self._suspects[-1]
        return packets_since < NEARBY_PACKETS

    def _is_cut_off(self) -> bool:
        """Return whether footage should follow the file's last packet that can be read."""
        track = self._track
        last_position = self._ledger.last_position
        if track.has_read_error or ends_abruptly(track.path, track.format_name, last_position):
            return True
        if track.is_stream:
            return self._ledger.stops_short_of(track.path.stat().st_size)
        return self._is_shorter_than_promised()

    def _is_shorter_than_promised(self) -> bool:
        track = self._track
        if track.lists_every_frame():
            return False

        # A whole recording at a variable rate may end with a still, whose length no packet gives.
        # The last few frames do not count, since a cut leaves gaps among them.
        frame_times = np.sort(self._frame_times)
        is_variable = not has_constant_rate(frame_times[:-NEARBY_PACKETS])
        if track.format_name == "matroska" and is_variable and not self._suspects:
            return False

        if track.promised_end():
            tolerance = _MAX_VIDEO_SHORTFALL_SECONDS + track.frame_time
            return track.promised_end() - self._end > tolerance

        # The file's length may be that of a longer sound track.
        end = max(self._end, self._end_of_other_streams)
        return track.promised_file_end() - end > _MAX_FILE_SHORTFALL_SECONDS

    def _true_end(self, *, is_cut_off: bool) -> float:
        """Return when the last frame ends. If frames are reordered, its packet may not know."""
        stated_end = self._track.stated_end()
        if stated_end is None:
            return self._end
        if self._last_frame_time < stated_end < self._end:
            return stated_end
        if is_cut_off or not self._track.lists_every_frame():
            return self._end

        # An MP4 gives the last frame's duration to the last packet, whichever frame that holds.
        if stated_end <= self._last_frame_time:
            return min(self._end, self._last_frame_time + self._last_packet_duration)
        is_long_still = stated_end > self._end + _MAX_FILE_SHORTFALL_SECONDS
        return stated_end if is_long_still else self._end

    def _unread_end(self, end: float) -> list[Span]:
        """Return what is missing of a file that is cut off at `end`."""
        track = self._track
        header_end = track.promised_end() or track.promised_file_end()
        promised_end = max(end, header_end)

        # The last packet may be incomplete.
        last_packet = Span(self._frame_times[-1], end)
        unread = [last_packet, Span(end, promised_end)]

        # An MP4 in fragments promises only those that it has begun. More may be missing, and an
        # empty span stands for a loss of unknown length.
        if track.format_name == "mov" and not track.lists_every_frame():
            unread.append(Span(promised_end, promised_end))
        return unread

    def _to_timeline(self, *, is_cut_off: bool) -> Timeline:
        track = self._track
        end = self._true_end(is_cut_off=is_cut_off)

        unread = []
        if is_cut_off and self._frame_times:
            unread += self._unread_end(end)

            # Frames that are shown before the last one may have been stored after it.
            self._suspects.append(len(self._frame_times) - 1)

        # A raw stream's times come from counting frames, so after a loss none can be trusted.
        if self._first_hole_time < end:
            unread += [Span(self._first_hole_time, end), Span(end, end)]

        timeline = Timeline(
            end=end,
            frame_times=np.sort(self._frame_times),
            keyframe_times=sorted(self._keyframe_times),
            joins=self._joins,
            unread=unread,
        )

        # Each loss spoils the frames after it, up to the next keyframe.
        losses = losses_near(self._suspects, self._frame_times, track)
        for loss in self._broken_joins + losses:
            recovery_time = timeline.recovery_from(loss.end)
            timeline.unread.append(Span(loss.start, recovery_time))
        return timeline
