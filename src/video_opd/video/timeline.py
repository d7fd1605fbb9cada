"""Finding a video's keyframes and its true end from its packets, without decoding any."""

import math
from array import array
from dataclasses import dataclass, field

import av

from video_opd.video.track import MAX_REORDERING, TIME_TOLERANCE, VideoTrack

# A file counts as cut off if it ends over a second before this share of its stated length.
_MIN_SHARE_OF_STATED_LENGTH = 0.95


@dataclass
class Timeline:
    """When the frames of a stretch of video are shown, in the file's own time."""

    end: float
    keyframe_times: list[float] = field(default_factory=list)

    # These are in decoding order. An array takes a quarter of a list's memory.
    frame_times: array = field(default_factory=lambda: array("d"))
    last_frame_time: float = -math.inf


def scan_timeline(track: VideoTrack, start: float, stop: float) -> Timeline:
    """Return the timeline from a keyframe at or before `start`, to `stop` or the video's end."""
    for _ in track.seek_attempts(start):
        timeline = _scan_from_here(track, stop)
        keyframe_times = timeline.keyframe_times
        if keyframe_times and keyframe_times[0] <= start + TIME_TOLERANCE:
            break

    # With reordered frames a packet may carry another's duration, and the header knows better.
    stated_end = track.stated_end()
    if stated_end is not None and timeline.last_frame_time < stated_end < timeline.end:
        timeline.end = stated_end

    if start < timeline.end < stop:
        _note_if_cut_off(track, timeline.end)

    timeline.keyframe_times.sort()
    timeline.end = min(timeline.end, stop)
    return timeline


def _scan_from_here(track: VideoTrack, stop: float) -> Timeline:
    """Return the timeline of the packets from the track's position until safely past `stop`."""
    timeline = Timeline(end=track.origin)
    previous_decoding_time = -math.inf

    for packet in track.packets():
        # An empty packet is the final flush, and a discarded one was cut by an edit list.
        if not packet.size or packet.is_discard:
            continue

        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None or not track.has_timestamps:
            timeline.end += track.frame_time
            continue

        if packet.dts is not None:
            decoding_time = packet.dts * track.seconds_per_tick
            if decoding_time < previous_decoding_time - MAX_REORDERING:
                _note_restart(track, timeline.end)
                break
            previous_decoding_time = decoding_time

        time = timestamp * track.seconds_per_tick
        _add_frame(timeline, track, packet, time)
        if time > stop + MAX_REORDERING:
            break
    return timeline


def _add_frame(timeline: Timeline, track: VideoTrack, packet: av.Packet, time: float) -> None:
    timeline.frame_times.append(time)
    if packet.is_keyframe:
        timeline.keyframe_times.append(time)

    # The video ends when its latest frame does, which need not be in the last packet.
    if time > timeline.last_frame_time:
        duration_ticks = packet.duration or 0
        stated_duration = duration_ticks * track.seconds_per_tick
        timeline.last_frame_time = time
        timeline.end = time + (stated_duration or track.frame_time)


def _note_restart(track: VideoTrack, end: float) -> None:
    """Record that the file's times start over. Only the part before that is read."""
    length = end - track.origin
    track.note_damage(f"its times start over after {length:.1f} s, as in joined files")

    # Each time occurs twice, so a seek could land in the wrong part.
    track.is_seekable = False


def _note_if_cut_off(track: VideoTrack, end: float) -> None:
    stated_length = track.stated_length()
    if end < _MIN_SHARE_OF_STATED_LENGTH * stated_length - 1:
        length = end - track.origin
        track.note_damage(f"it ends at {length:.1f} s, and its header says {stated_length:.1f} s")
