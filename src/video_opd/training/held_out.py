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
        # The training rows are filtered later, with all else that a method drops.
        return RunRows(split.train, filter_by_confidence(split.validation, config.labels))
    return RunRows(rows, [])


def split_off_validation(samples: Sequence[Sample], val_share: float) -> RunRows:
    """Hold out about `val_share` of the videos, from among those with the best labels."""
    names = video_names(samples)
    named = list(zip(names, samples, strict=True))

    # The seed is fixed, so that every run of a comparison validates on the same videos.
    split_of_video = assign_splits(_candidate_videos(named), {"val": val_share}, seed=0)
    held_out_count = list(split_of_video.values()).count("val")
    video_count = len(set(names))
    log.info("Holding out %d of %d videos for validation.", held_out_count, video_count)

    rows = RunRows([], [])
    for video, sample in named:
        # A broken row stays with the training rows, where it is reported and dropped.
        if split_of_video.get(video) == "val" and not sample.problem:
            rows.validation.append(sample)
        else:
            rows.train.append(sample)
    return rows


def warn_of_leaks(samples: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    """Log a warning if a held-out video has the content of a training video, under any name."""
    # Videos that are missing or unreadable share these two marks, and nothing else.
    trained_on = {sample.fingerprint for sample in samples} - {"", UNREADABLE}

    shared_videos = set()
    for sample in held_out:
        if sample.fingerprint in trained_on:
            shared_videos.add(sample.video)
    if shared_videos:
        log.warning(
            "Training and validation share videos, so validation will look better than it is: %s. "
            "`video-opd split` and --val-share keep them apart.",
            quote_names(shared_videos),
        )


def _candidate_videos(named: Sequence[tuple[str, Sample]]) -> list[str]:
    """Return the videos that people labelled; failing that, those with any label; or else all."""
    valid = []
    labelled = []
    human_labelled = []
    for video, sample in named:
        if sample.problem:
            continue
        valid.append(video)
        if sample.labelled:
            labelled.append(video)
        if sample.labelled and not sample.by_model:
            human_labelled.append(video)
    return human_labelled or labelled or valid
