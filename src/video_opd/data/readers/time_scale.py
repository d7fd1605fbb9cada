"""A file's bare numbers are read as seconds, and only its videos can show that they are not.

They may count milliseconds or frames, be shares of the video's length, or be an editor's timecodes
that begin at one hour.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.data.samples import Sample, group_by_video
from video_opd.utils.errors import VideoError

_MAX_VIDEOS_OPENED = 3

# Frames and milliseconds soon pass this number, so data that stays below it opens no video.
_LATE_SECONDS = 60

# A label that ends this many times too late is neither rounded, nor from a video that was cut off.
_TOO_LATE_FACTOR = 5

# So many different labels do not all fall into a video's first second by chance.
_MIN_EARLY_LABELS = 3
_MIN_SECONDS_OF_LONGER_VIDEO = 3


@dataclass(frozen=True)
class Misfit:
    """A sample that shows that its file's times are not seconds from the video's start."""

    sample: Sample
    message: str


def find_misfit(samples: Sequence[Sample]) -> Misfit | None:
    """Return a sample whose label cannot be in seconds, if that holds for the file as a whole."""
    labelled = []
    for sample in samples:
        # A published set, and a file that `label` wrote, are known to be in seconds.
        is_known = sample.published or sample.in_label_file
        if sample.path and sample.spans and not (is_known or sample.problem):
            labelled.append(sample)
    if not labelled:
        return None

    # A single label may just be mistyped, which `check` reports.
    last_end = max(map(_end_of, labelled))
    if last_end > _LATE_SECONDS and len(labelled) > 1:
        return _late_misfit(labelled)

    distinct_labels = {sample.spans for sample in labelled}
    if last_end < 1 and len(distinct_labels) >= _MIN_EARLY_LABELS:
        return _early_misfit(labelled[0])
    return None


def _late_misfit(samples: Sequence[Sample]) -> Misfit | None:
    """Return a misfit if in each of the first videos, most labels lie far beyond the end."""
    late_labels = []
    for group in group_by_video(samples)[:_MAX_VIDEOS_OPENED]:
        duration = _duration_of(group[0])
        if duration is None:
            continue

        latest_end = _TOO_LATE_FACTOR * duration
        late_samples = [sample for sample in group if _end_of(sample) > latest_end]
        if 2 * len(late_samples) <= len(group):
            return None
        late_labels.append((late_samples[0], duration))
    if not late_labels:
        return None

    sample, duration = late_labels[0]
    return Misfit(
        sample,
        f"a label ends at {_end_of(sample):g} s, though {sample.video} lasts {duration:.1f} s. "
        "Times must count from the video's start. If they are milliseconds, give "
        "--columns start_ms=NAME,end_ms=NAME and if they are frames, "
        "--columns start_frame=NAME,end_frame=NAME,fps=RATE",
    )


def _early_misfit(sample: Sample) -> Misfit | None:
    duration = _duration_of(sample)
    if duration is None or duration < _MIN_SECONDS_OF_LONGER_VIDEO:
        return None
    return Misfit(
        sample,
        f"this label and all others end before 1 s, though {sample.video} lasts {duration:.1f} s. "
        "If they are shares of the video or a spreadsheet's fractions of a day, write seconds.",
    )


def _end_of(sample: Sample) -> float:
    return max(span.end for span in sample.spans)


def _duration_of(sample: Sample) -> float | None:
    """Return the seconds of a sample's footage, or None if it cannot be read."""
    # FFmpeg loads only when there is something to measure.
    from video_opd.video.decoding import duration_of

    try:
        return duration_of(sample.clip_ref)
    except VideoError:
        return None
