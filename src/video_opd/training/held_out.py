"""Reading a run's rows, and setting aside those that it is validated on. No torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from video_opd.data.filters import filter_by_confidence
from video_opd.data.readers import load_queries
from video_opd.data.samples import Sample
from video_opd.data.split import assign_splits, video_names
from video_opd.training.config import RunConfig
from video_opd.utils.errors import quote_names
from video_opd.video.fingerprints import UNREADABLE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRows:
    """A run's rows as its files have them."""

    train: list[Sample]
    validation: list[Sample]


def read_rows(config: RunConfig, stand_ins: list[Sample] | None = None) -> RunRows:
    """Read the data and the validation data. `stand_ins` take the place of data not yet written."""
    job = config.job
    options = config.validation
    rows = stand_ins or load_queries(job.data, job.videos, config.reader_options)

    if options.val_data:
        return RunRows(rows, load_queries(options.val_data, job.videos, config.reader_options))
    if options.val_share:
        split = split_off_validation(rows, options.val_share)
        return RunRows(split.train, filter_by_confidence(split.validation, config.labels))
    return RunRows(rows, [])


def split_off_validation(samples: Sequence[Sample], val_share: float) -> RunRows:
    """Hold out about `val_share` of the videos, from among those with the best labels."""
    named = list(zip(video_names(samples), samples, strict=True))

    # The seed is fixed, so that every run of a comparison validates on the same videos.
    split_of_video = assign_splits(_candidate_videos(named), {"val": val_share}, seed=0)
    held_out_count = list(split_of_video.values()).count("val")
    video_count = len({video for video, _ in named})
    log.info("Holding out %d of %d videos for validation.", held_out_count, video_count)

    rows = RunRows([], [])
    for video, sample in named:
        if split_of_video.get(video) == "val" and not sample.problem:
            rows.validation.append(sample)
        else:
            rows.train.append(sample)
    return rows


def warn_of_leaks(samples: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    """Log a warning if a held-out video has the content of a training video, under any name."""
    trained_on = {sample.fingerprint for sample in samples} - {"", UNREADABLE}
    shared_videos = {sample.video for sample in held_out if sample.fingerprint in trained_on}
    if shared_videos:
        log.warning(
            "Training and validation share videos, so validation will look better than it is: %s. "
            "`video-opd split` and --val-share keep them apart.",
            quote_names(shared_videos),
        )


def _candidate_videos(named: Sequence[tuple[str, Sample]]) -> list[str]:
    """Return the videos that people labelled; failing that, those with any label; or else all."""
    valid = [(video, sample) for video, sample in named if not sample.problem]
    labelled = [(video, sample) for video, sample in valid if sample.labelled]
    human_labelled = [(video, sample) for video, sample in labelled if not sample.by_model]
    return [video for video, _ in human_labelled or labelled or valid]
