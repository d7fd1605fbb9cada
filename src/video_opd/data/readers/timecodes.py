"""Video editors write times as SMPTE timecodes: hours, minutes, seconds and a count of frames."""

import re

from video_opd.data.readers.cells import RecordError

# 00:00:03:12, or with a semicolon before the frames, a drop-frame timecode.
TIMECODE = re.compile(r"(?<![\d:])(\d\d?)[:;](\d\d)[:;](\d\d)([:;])(\d\d)(?![\d:.])")

# NTSC's rates, such as 29.97, are a whole rate slowed by this factor.
_NTSC_FACTOR = 1000 / 1001
_RATE_TOLERANCE = 0.005  # which lets 23.98 stand for 23.976


def timecode_seconds(timecode: re.Match[str], fps: float) -> float:
    """Return the time at which the frame with this timecode is shown."""
    hours, minutes, seconds, frames = map(int, timecode.group(1, 2, 3, 5))
    drops_frames = timecode[4] == ";"

    # A timecode's second has a whole number of frames, even where a real second does not.
    nominal_fps = round(fps)
    if frames >= nominal_fps or minutes >= 60 or seconds >= 60:
        raise RecordError(f"{timecode[0]} is not a timecode at {fps:g} frames a second")
    if drops_frames and nominal_fps not in (30, 60):
        raise RecordError(f"{timecode[0]} is drop-frame, which needs an fps of 29.97 or 59.94")

    total_minutes = 60 * hours + minutes
    frame_index = nominal_fps * (60 * total_minutes + seconds) + frames

    # To keep up with the clock, each minute but every tenth skips its first 2 numbers in 30.
    if drops_frames:
        skipped_per_minute = nominal_fps // 15
        skipping_minutes = total_minutes - total_minutes // 10
        frame_index -= skipped_per_minute * skipping_minutes

    ntsc_fps = nominal_fps * _NTSC_FACTOR
    if drops_frames or abs(fps - ntsc_fps) < _RATE_TOLERANCE:
        return frame_index / ntsc_fps
    return frame_index / fps
