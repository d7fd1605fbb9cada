"""The samples that a run is validated on."""

import logging
from collections.abc import Sequence
from itertools import compress

from video_opd.data.filters import filter_by_confidence
from video_opd.data.readers import load_queries
from video_opd.data.samples import Sample
from video_opd.data.split import assign_splits, video_names
from video_opd.training.config import TrainConfig
from video_opd.utils.errors import quote_names
from video_opd.video.fingerprints import UNREADABLE

log = logging.getLogger(__name__)


def hold_out(rows: list[Sample], config: TrainConfig) -> tuple[list[Sample], list[Sample]]:
    """Those to train on, and those to validate on. A share is of the videos that people labelled, if there are any."""
    if not config.val_share:
        return rows, load_queries(
            config.val_data, config.videos, config.reading()
        ) if config.val_data else []
    names = video_names(rows)
    kinds = (
        [s.labelled and not s.by_model for s in rows],
        [s.labelled for s in rows],
        [True] * len(rows),
    )
    sound = [not sample.problem for sample in rows]
    among = next(filter(None, (list(compress(names, map(min, kind, sound))) for kind in kinds)), [])
    parts = assign_splits(
        among, {"val": config.val_share}, seed=0
    )  # every run of a comparison gets the same
    is_held = [
        parts.get(name) == "val" and is_sound for name, is_sound in zip(names, sound, strict=True)
    ]
    log.info(
        "Holding out %d of %d videos for validation.", [*parts.values()].count("val"), len({*names})
    )
    return [s for s, held in zip(rows, is_held, strict=True) if not held], filter_by_confidence(
        [*compress(rows, is_held)], config.labels
    )


def warn_of_leaks(samples: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    """By their content, so a copy under another name counts."""
    trained = {sample.fingerprint for sample in samples} - {"", UNREADABLE}
    if shared := {sample.video for sample in held_out if sample.fingerprint in trained}:
        harm = (
            "Training and validation share videos, so validation will look better than it is: %s."
        )
        log.warning(
            f"{harm} `video-opd split` and --val-share keep them apart.", quote_names(shared)
        )
