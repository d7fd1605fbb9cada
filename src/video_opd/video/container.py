"""A video file as a player shows it: which frame is on screen at which time.

Headers lie about length and rate, so every time here comes from the frames' presentation times.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from video_opd.grounding.spans import Span
from video_opd.utils.errors import VideoError
from video_opd.video.timeline import has_constant_rate, scan_timeline
from video_opd.video.track import TIME_TOLERANCE, VideoTrack
from video_opd.video.unread import tagged_unread, unread_within

# Whether FFmpeg maps HDR to plain colours when it scales, as it does from its version 8.
MAPS_TONES = av.library_versions["libswscale"] >= (9,)

# A frame that is about to appear stands for a time better than one that is about to go. At 29.97
# fps, second 18 is then 18.018 and not 17.985, which SmolVLM2 would call second 17.
_LOOK_AHEAD_SECONDS = 0.05

# At any frame rate, a picture that stays for longer than this is a still.
MAX_FRAME_SECONDS = 1.0

_MAX_MISSING_FRAMES = 1.5  # some packets hold no frame of their own
_MAX_WAITING_FRAMES = 8

# Up to this far ahead, it is cheaper to keep decoding than to seek.
_MIN_SEEK_SECONDS = 1

# If a frame this far in can be reached only from the very start, seeking does not work in the file.
_FAILED_SEEK_SECONDS = 10


class TimedFrame(NamedTuple):
    """A decoded frame, and the time that it stands for."""

    time: float
    frame: av.VideoFrame


class Container:
    """A video file or a clip of one. The times of its frames count from its own beginning."""

    def __init__(
        self,
        path: Path,
        clip: Span | None,
        rate: float | None = None,
        *,
        repeats_stills: bool = True,
    ) -> None:
        """Open the file. `rate` is that of a raw stream, and `frames_at` explains stills."""
        track = VideoTrack(path, rate)
        self._track = track

        self.path = path
        self.size = track.size  # width and height, upright
        self.orientation = track.orientation
        self.is_hdr = track.is_hdr
        self.frame_time = track.frame_time

        # `start` and the timeline are in the file's own time, which need not begin at 0.
        self.start = track.origin
        self._stop = math.inf
        if clip:
            self.start = track.origin + clip.start
            self._stop = track.origin + clip.end

        self._timeline = scan_timeline(track, self.start, self._stop)
        track.follow_joins(self._timeline.joins)
        self._end = min(self._timeline.end, self._stop)
        self._unread = self._timeline.unread + tagged_unread(track.tags)
        self._still_seconds = self._shortest_still() if repeats_stills else math.inf

        self.duration = round(self._end - self.start, 6)
        if self.duration <= 0:
            clip_start = self.start - track.origin
            cause = "is cut off" if self._unread else "ends"
            raise VideoError(f"{path} {cause} before its clip starts, at {clip_start:g} s.")

    @property
    def unread(self) -> tuple[Span, ...]:
        """The stretches that the file should hold and that could not be read, so far."""
        return unread_within(self._unread, self.start, self._stop)

    @property
    def remarks(self) -> tuple[str, ...]:
        """What had to be chosen or guessed in order to read the file."""
        if not self._timeline.joins:
            return tuple(self._track.remarks)
        join_remark = "The video's times jump, as in joined files. Its parts are read in a row."
        return (*self._track.remarks, join_remark)

    @property
    def joins(self) -> dict[int, float]:
        """The seconds that are added to each later part's times, by its first video packet."""
        seconds_per_tick = self._track.seconds_per_tick

        shifts = {}
        for packet_index, ticks in self._timeline.joins.items():
            shifts[packet_index] = ticks * seconds_per_tick
        return shifts

    @property
    def can_seek(self) -> bool:
        """Whether a late clip can be reached without decoding everything before it."""
        return self._track.is_seekable and self._track.has_timestamps

    def close(self) -> None:
        """Close the file."""
        self._track.close()

    def frames_at(self, times: Sequence[float]) -> Iterator[TimedFrame]:
        """Yield, for each of the ascending `times`, the frame on screen and when it appeared.

        A still counts as appearing anew at each of the times, as it would at a constant rate.
        """
        self._skip_unneeded_frames(times)

        # The decoder is one frame ahead, since only the next frame tells how long this one lasts.
        frames: Iterator[TimedFrame] = iter(())
        current: TimedFrame | None = None
        upcoming: TimedFrame | None = None

        for index, time in enumerate(times):
            target = self.start + time
            keyframe_time = self._keyframe_before(target)

            is_far_ahead = upcoming and keyframe_time > upcoming.time + _MIN_SEEK_SECONDS
            if index == 0 or (is_far_ahead and self._track.is_seekable):
                # If nothing can be decoded from there on, the last good frame stays on screen.
                frames = self._frames_from(keyframe_time)
                upcoming = next(frames, None) or current
                current = None

            while upcoming and self._should_replace(current, upcoming, target):
                following = next(frames, None)
                current = upcoming
                upcoming = following

            shown = current or upcoming
            if shown is None:
                raise VideoError(f"{self.path} holds no frame that can be decoded at {time:g} s.")

            next_time = upcoming.time if upcoming else self._timeline.end
            self._note_missing_frames(shown.time, target, next_time)

            # A clip's first frame may have appeared before the clip's start.
            time_in_clip = max(shown.time - self.start, 0.0)
            if next_time - shown.time > self._still_seconds:
                time_in_clip = max(time_in_clip, float(time))
            yield TimedFrame(round(time_in_clip, 6), shown.frame)

    def _shortest_still(self) -> float:
        """Return the seconds that a frame must outlast in order to be a still."""
        # Of the frames after the clip, the scan may have seen only some.
        frame_times = self._timeline.frame_times
        stop_index = frame_times.searchsorted(self._stop)
        known_times = frame_times[: stop_index + 1]

        if has_constant_rate(known_times):
            return MAX_FRAME_SECONDS + 2 * TIME_TOLERANCE
        return _LOOK_AHEAD_SECONDS + 2 * TIME_TOLERANCE

    def _skip_unneeded_frames(self, times: Sequence[float]) -> None:
        """Tell the decoder that only the frames on either side of each time can be shown."""
        frame_times = self._timeline.frame_times
        if not self._track.can_skip_frames or not frame_times.size:
            return

        targets = self.start + np.array(times)
        next_indices = frame_times.searchsorted(targets - TIME_TOLERANCE)
        previous_indices = next_indices - 1
        needed_times = frame_times.take([previous_indices, next_indices], mode="clip")
        self._track.skip_all_but(needed_times)

    def _should_replace(
        self, current: TimedFrame | None, upcoming: TimedFrame, target: float
    ) -> bool:
        """Return whether the upcoming frame stands for the target time better than the current."""
        if current and current.time >= target - TIME_TOLERANCE:
            return False

        # A still stands for the target time exactly, so no later frame can do better.
        look_ahead = _LOOK_AHEAD_SECONDS
        if current and upcoming.time - current.time > self._still_seconds:
            look_ahead = TIME_TOLERANCE
        latest_time = min(target + look_ahead, self._end - TIME_TOLERANCE)
        return upcoming.time <= latest_time

    def _keyframe_before(self, time: float) -> float:
        keyframe_time = self._timeline.keyframe_before(time)
        if keyframe_time is None or not self._track.has_timestamps:
            return self._track.origin
        return keyframe_time

    def _frames_from(self, start: float) -> Iterator[TimedFrame]:
        """Yield all further frames, beginning with one at or before `start`."""
        for is_at_file_start in self._track.seek_attempts(start):
            # Where seeking does not work, later frames must not each start the file over again.
            if is_at_file_start and start > self._track.origin + _FAILED_SEEK_SECONDS:
                self._track.is_seekable = False

            frames = _after_their_references(self._checked_frames(start))
            first = next(frames, None)

            # If the seek has landed too late, the next attempt goes further back.
            if first and (is_at_file_start or first.time <= start + TIME_TOLERANCE):
                yield first
                yield from frames
                return

    def _checked_frames(self, start: float) -> Iterator[TimedFrame]:
        """Yield the frames from the track's position, and note the damage from `start` on."""
        failed_times = self._track.failed_times
        failed_times.clear()
        previous_time = None
        reference_time = start  # of the latest frame that builds on no later one

        for frame in self._track.decode():
            time = self._time_of(frame, previous_time)

            # Packets from before the first keyframe cannot be decoded, even in an undamaged file.
            if previous_time is None and frame.key_frame:
                failed_times.clear()
            if frame.is_corrupt:
                failed_times.append(time)
            if failed_times:
                damage_start = max(start, reference_time)
                damage_end = max(time, *failed_times)
                self._note_damage(damage_start, damage_end)
                failed_times.clear()

            if frame.pict_type != PictureType.B:
                reference_time = time
            previous_time = time
            yield TimedFrame(time, frame)

        if failed_times:
            self._note_damage(max(start, reference_time), math.inf)

    def _note_damage(self, first_time: float, last_time: float) -> None:
        """Record that some frame between the two times is damaged, with those that build on it."""
        end = self._timeline.recovery_from(last_time + TIME_TOLERANCE)

        # A raw stream's times come from counting frames, so after a loss none can be trusted.
        if not self._track.has_timestamps:
            end = self._timeline.end
        self._add_unread(first_time, end)

    def _note_missing_frames(self, shown_time: float, target: float, next_time: float) -> None:
        """Record a loss if the decoder has not given the frame that is due at `target`."""
        if shown_time > target + _LOOK_AHEAD_SECONDS + TIME_TOLERANCE:
            self._add_unread(self._keyframe_before(target), shown_time)
            return

        frame_times = self._timeline.frame_times
        due_index = frame_times.searchsorted(target, "right") - 1
        max_lag = _MAX_MISSING_FRAMES * self.frame_time
        if due_index >= 0 and frame_times[due_index] - shown_time > max_lag:
            # In a raw stream, a loss at any place shows only here, as too few frames at the end.
            start = shown_time if self._track.has_timestamps else self._track.origin
            self._add_unread(start, self._timeline.recovery_from(next_time))

    def _add_unread(self, start: float, end: float) -> None:
        # In a long damaged stretch, every frame reports the same end.
        if self._unread:
            latest = self._unread[-1]
            if latest.end == end and latest.start <= start:
                return

        if start < end:
            self._unread.append(Span(start, end))

    def _time_of(self, frame: av.VideoFrame, previous_time: float | None) -> float:
        """Return when a frame is shown: by its timestamp, or else by the frame rate."""
        timestamp = self._track.timestamp_of(frame)

        # Once damage has put frames out of order, FFmpeg takes their decoding times for good.
        if self._unread and frame.pts is not None and self._track.format_name != "avi":
            timestamp = frame.pts
        if timestamp is not None and self._track.has_timestamps:
            return timestamp * self._track.seconds_per_tick

        if previous_time is None:
            return self._track.origin
        return previous_time + self.frame_time


def _after_their_references(frames: Iterator[TimedFrame]) -> Iterator[TimedFrame]:
    """Yield the frames in their order, but no B-frame before the frame that it builds on is out.

    That frame is shown later, and only then does the decoder tell whether it is damaged.
    """
    waiting = []
    for timed in frames:
        waiting.append(timed)
        is_b_frame = timed.frame.pict_type == PictureType.B
        if not is_b_frame or len(waiting) >= _MAX_WAITING_FRAMES:
            yield from waiting
            waiting.clear()
    yield from waiting
