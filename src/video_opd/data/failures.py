"""A job keeps count of the videos that it cannot read, and stops if they are the majority."""

import logging
from collections.abc import Sequence

from video_opd.data.samples import Sample, VideoSamples
from video_opd.utils.errors import Stopped, UserError, VideoError
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import open_clip

log = logging.getLogger(__name__)

_VIDEOS_PROBED = 10  # about so many are opened before any work


def require_videos(groups: Sequence[VideoSamples]) -> None:
    """Raise if most of the videos were not found, since their folder is then probably wrong."""
    missing = []
    for group in groups:
        first = group[0]
        if first.path is None:
            missing.append(first.video)

    if 2 * len(missing) > len(groups):
        raise UserError(
            f"{len(missing)} of {len(groups)} videos were not found, such as {missing[0]!r}. "
            "Give the folder that holds them with --videos."
        )


class FailureTracker:
    """Lets a job continue past a bad video, and stops it early when most are bad."""

    def __init__(self, groups: Sequence[VideoSamples]) -> None:
        """Look for every file and open a few, so that a wrong folder shows before models load."""
        self.reasons: dict[str, str] = {}  # why each bad video failed, by its name
        self.unshared: list[tuple[Sample, VideoError | None]] = []  # not yet told to other ranks
        self._is_readable: dict[ClipRef, bool] = {}

        require_videos(groups)

        # The samples of a group share their video, so the first stands for them all.
        missing = []
        present = []
        for group in groups:
            first = group[0]
            if first.path is None:
                missing.append(first.video)
            else:
                present.append(first)

        self._note_missing(missing, len(groups))
        self._probe(present)
        self.stop_if_most_are_bad()

    def record(self, sample: Sample, error: VideoError | None) -> None:
        """Note that a sample's video was read, or why it could not be."""
        # Missing videos were noted at the start, and do not count as tried.
        if sample.path is None:
            return

        # Training reads a video in every epoch, and only a change is worth a warning.
        is_readable = error is None
        if self._is_readable.get(sample.clip_ref) == is_readable:
            return

        self._is_readable[sample.clip_ref] = is_readable
        self.unshared.append((sample, error))
        if error:
            self.reasons[sample.video] = str(error)
            log.warning("%s", error)

    def stop_if_most_are_bad(self) -> None:
        """Raise `Stopped` if over half of the videos that were tried could not be read."""
        tried_count = len(self._is_readable)
        failed_count = tried_count - sum(self._is_readable.values())
        if 2 * failed_count > tried_count:
            last_reason = list(self.reasons.values())[-1]
            raise Stopped(
                f"{failed_count} of the {tried_count} videos tried cannot be read, so this stops. "
                f"The last: {last_reason}"
            )

    def _note_missing(self, missing: Sequence[str], video_count: int) -> None:
        for video in missing:
            self.reasons[video] = f"The video {video!r} was not found."

        # There can be thousands, so they share one warning.
        if missing:
            log.warning(
                "%d of %d videos were not found, such as %r.",
                len(missing),
                video_count,
                missing[0],
            )

    def _probe(self, samples: Sequence[Sample]) -> None:
        """Open some of the samples' videos, spread evenly, and record how that went."""
        stride = max(1, len(samples) // _VIDEOS_PROBED)
        for sample in samples[::stride]:
            try:
                open_clip(sample.clip_ref).close()
            except VideoError as error:
                self.record(sample, error)
            else:
                self.record(sample, None)
