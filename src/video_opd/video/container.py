"""A video file as a player shows it: which frame is on screen at which time.

Headers lie about length and rate, so every time here comes from the frames' presentation times.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from video_opd.grounding.spans import Span
from video_opd.utils.errors import VideoError
from video_opd.video.timeline import scan_timeline
from video_opd.video.track import MAX_REORDERING, TIME_TOLERANCE, VideoTrack

# Whether FFmpeg maps HDR to plain colours when it scales, as it does from its version 8.
MAPS_TONES = av.library_versions["libswscale"] >= (9,)

# A frame that is about to appear stands for a time better than one that is about to go. At 29.97
# fps, second 18 is then 18.018 and not 17.985, which SmolVLM2 would call second 17.
_LOOK_AHEAD_SECONDS = 0.05

# Up to this far ahead, it is cheaper to keep decoding than to seek.
_MIN_SEEK_SECONDS = 1

# If a frame this far in can be reached only from the very start, seeking does not work in the file.
_FAILED_SEEK_SECONDS = 10


class TimedFrame(NamedTuple):
    """A decoded frame, and when it appears."""

    time: float
    frame: av.VideoFrame


class Container:
    """A video file or a clip of one. The times of its frames count from its own beginning."""

    def __init__(self, path: Path, clip: Span | None) -> None:
        track = VideoTrack(path)
        self._track = track

        self.path = path
        self.size = track.size  # width and height, upright
        self.orientation = track.orientation
        self.is_hdr = track.is_hdr
        self.frame_time = track.frame_time

        # `start` and the timeline are in the file's own time, which need not begin at 0.
        self.start = track.origin
        stop = math.inf
        if clip:
            self.start = track.origin + clip.start
            stop = track.origin + clip.end
        self._timeline = scan_timeline(track, self.start, stop)

        self.duration = round(self._timeline.end - self.start, 6)
        if self.duration <= 0:
            clip_start = self.start - track.origin
            raise VideoError(f"{path} ends before its clip starts, at {clip_start:g} s.")

    @property
    def unread(self) -> tuple[Span, ...]:
        """The stretches that the file should hold and that could not be read, so far."""
        return ()

    @property
    def remarks(self) -> tuple[str, ...]:
        """What had to be chosen or guessed in order to read the file."""
        return ()

    @property
    def damage(self) -> str | None:
        """The first sign so far that the file is not whole."""
        return self._track.damage

    def close(self) -> None:
        """Close the file."""
        self._track.close()

    def frames_at(self, times: Sequence[float]) -> Iterator[TimedFrame]:
        """Yield, for each of the ascending `times`, the frame on screen and when it appeared."""
        self._skip_unneeded_frames(times)

        # The decoder is one frame ahead, since only the next frame tells how long this one lasts.
        frames: Iterator[TimedFrame] = iter(())
        current: TimedFrame | None = None
        upcoming: TimedFrame | None = None

        for index, time in enumerate(times):
            target = self.start + time
            keyframe_time = self._keyframe_before(target)

            if index == 0 or (upcoming and keyframe_time > upcoming.time + _MIN_SEEK_SECONDS):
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

            # A clip's first frame may have appeared before the clip's start.
            time_in_clip = max(shown.time - self.start, 0.0)
            yield TimedFrame(round(time_in_clip, 6), shown.frame)

    def _skip_unneeded_frames(self, times: Sequence[float]) -> None:
        """Tell the decoder that only the frames on either side of each time can be shown."""
        if not self._track.can_skip_frames or not self._timeline.frame_times:
            return

        frame_times = np.sort(self._timeline.frame_times)
        next_indices = frame_times.searchsorted(self.start + np.array(times) - TIME_TOLERANCE)
        self._track.skip_all_but(frame_times.take([next_indices - 1, next_indices], mode="clip"))

    def _should_replace(
        self, current: TimedFrame | None, upcoming: TimedFrame, target: float
    ) -> bool:
        """Return whether the upcoming frame stands for the target time better than the current."""
        if current and current.time >= target - TIME_TOLERANCE:
            return False

        latest_time = min(target + _LOOK_AHEAD_SECONDS, self._timeline.end - TIME_TOLERANCE)
        return upcoming.time <= latest_time

    def _keyframe_before(self, time: float) -> float:
        keyframe_times = self._timeline.keyframe_times
        earlier_count = bisect_right(keyframe_times, time + TIME_TOLERANCE)
        if earlier_count:
            return keyframe_times[earlier_count - 1]
        return self._track.origin

    def _frames_from(self, start: float) -> Iterator[TimedFrame]:
        """Yield all further frames, beginning with one at or before `start`."""
        for is_at_file_start in self._track.seek_attempts(start):
            # With no keyframes to seek to, later frames do not each start the file over again.
            if is_at_file_start and start > self._track.origin + _FAILED_SEEK_SECONDS:
                self._timeline.keyframe_times = []

            previous_time = None
            for frame in self._track.decode():
                time = self._time_of(frame, previous_time)

                if previous_time is None:
                    # The seek has landed too late, so the next attempt goes further back.
                    if not is_at_file_start and time > start + TIME_TOLERANCE:
                        break
                elif time < previous_time - MAX_REORDERING:
                    # The times start over, as in joined files. The timeline ends here too.
                    break

                previous_time = time
                yield TimedFrame(time, frame)

            if previous_time is not None:
                return

    def _time_of(self, frame: av.VideoFrame, previous_time: float | None) -> float:
        """Return when a frame is shown: by its timestamp, or else by the frame rate."""
        timestamp = self._track.timestamp_of(frame)
        if timestamp is not None and self._track.has_timestamps:
            return timestamp * self._track.seconds_per_tick

        if previous_time is None:
            return self._track.origin
        return previous_time + self.frame_time
