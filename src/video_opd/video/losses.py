"""Noticing the packets that FFmpeg passed over in silence, because the file is damaged there.

A pause between two frames proves nothing, since a screen recording has them too. It is a loss if
the file also has bytes at that place that no packet accounts for, or a packet marked as corrupt.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.video.track import VideoTrack

# Frames are stored out of order, so a sign of damage may lie this many packets from its pause.
NEARBY_PACKETS = 6

_HOLE = bytes(128)

_PAUSE_FACTOR = 1.5  # a longer time than this many usual frames is a pause
_LONG_PAUSE_SECONDS = 1.05  # and so is this, whatever is usual


class _Overhead(NamedTuple):
    """The most bytes that a format's own headers take between one video packet and the next."""

    fixed: int
    per_packet: int = 32
    share_of_content: float = 0.0


_USUAL_OVERHEAD = _Overhead(8192, share_of_content=0.1)
_OVERHEADS = {
    "matroska": _Overhead(32),
    "flv": _Overhead(16),
    "avi": _Overhead(0),
    "mov": _Overhead(1024),
    "dhav": _Overhead(32, per_packet=48),
    "mpeg": _Overhead(2560, share_of_content=0.1),
    # A loss of fewer than 16 transport packets breaks their counter, and so is marked as corrupt.
    "mpegts": _Overhead(2560, per_packet=188, share_of_content=0.1),
}

# If packets account for less of a stream than this, its end is something that FFmpeg cannot read.
_MIN_SHARE_REACHED = 0.95
_MAX_PADDING_BYTES = 4096


class ByteLedger:
    """Follows the packets of all of a file's streams, and notices bytes that none of them holds."""

    def __init__(self, track: VideoTrack) -> None:
        self.last_position = 0  # of the packet that lies furthest into the file
        self._last_size = 0

        self._overhead = _OVERHEADS.get(track.format_name, _USUAL_OVERHEAD)
        self._video_position: int | None = None  # of the latest video packet
        self._explained_bytes = 0.0  # from there on

        # A stream gives out a picture only once later ones have begun, and so after the sound
        # between them. That sound's bytes wait here, by position, until the pictures pass it.
        self._is_stream = track.is_stream
        self._waiting_bytes: dict[int, float] = defaultdict(float)

    def add(self, packet: av.Packet, *, is_video: bool) -> bool:
        """Count a packet in. Return whether it is a video packet that follows skipped bytes."""
        follows_skipped_bytes = False
        if is_video and packet.pos is not None:
            self._explained_bytes += self._take_bytes_before(packet.pos)
            if self._video_position is not None:
                distance = packet.pos - self._video_position
                follows_skipped_bytes = distance > self._explained_bytes
            self._video_position = packet.pos
            self._explained_bytes = self._overhead.fixed

        if packet.pos is not None and packet.pos > self.last_position:
            self.last_position = packet.pos
            self._last_size = 0
        self._last_size += packet.size

        overhead = self._overhead
        own_bytes = packet.size * (1 + overhead.share_of_content) + overhead.per_packet
        if self._is_stream and not is_video:
            # Of the sound frames that are stored together, only the first has a position.
            self._waiting_bytes[packet.pos or self.last_position] += own_bytes
        else:
            self._explained_bytes += own_bytes
        return follows_skipped_bytes

    def stops_short_of(self, file_size: int) -> bool:
        """Return whether a good part of the file comes after the last packet."""
        reached = self.last_position + self._last_size + _MAX_PADDING_BYTES
        return reached < _MIN_SHARE_REACHED * file_size

    def _take_bytes_before(self, position: int) -> float:
        """Return the waiting bytes that lie before a position, and forget them."""
        passed_positions = [other for other in self._waiting_bytes if other < position]
        return sum(self._waiting_bytes.pop(other) for other in passed_positions)


def has_hole(packet: av.Packet, track: VideoTrack) -> bool:
    """Return whether a raw stream's packet has a run of zeros, as a hole in a file leaves."""
    # These codecs never write three zero bytes in a row, and no other sign would show the loss.
    return track.format_name in ("h264", "hevc", "vvc") and _HOLE in bytes(packet)


def losses_near(
    suspects: Sequence[int], frame_times: Sequence[float], track: VideoTrack
) -> list[Span]:
    """Return the stretches in which frames are missing near a suspect packet.

    `frame_times` are in decoding order, and `suspects` are indices into them.
    """
    if not suspects or len(frame_times) < 2:
        return []

    ordered_times = np.sort(frame_times)
    intervals = np.diff(ordered_times)
    usual_interval = float(np.median(intervals))
    longest_usual = min(_PAUSE_FACTOR * usual_interval, _LONG_PAUSE_SECONDS)

    # The times of a Dahua recording are set anew each second, which leaves short pauses.
    if track.format_name == "dhav":
        longest_usual = _LONG_PAUSE_SECONDS

    losses = []
    for index in suspects:
        nearby_start = max(0, index - NEARBY_PACKETS)
        nearby_times = frame_times[nearby_start : index + NEARBY_PACKETS]
        first = ordered_times.searchsorted(min(nearby_times))
        last = ordered_times.searchsorted(max(nearby_times))

        # Interval i lies between ordered_times[i] and ordered_times[i + 1].
        is_pause = intervals[first:last] > longest_usual
        pause_indices = first + np.flatnonzero(is_pause)
        if not pause_indices.size:
            continue
        pauses_start = ordered_times[pause_indices[0]]
        pauses_end = ordered_times[pause_indices[-1] + 1]

        # The damage may have begun inside the packet before the suspect.
        previous_packet_time = frame_times[max(0, index - 1)]
        start = min(pauses_start, previous_packet_time)
        losses.append(Span(float(start), float(pauses_end)))
    return losses
