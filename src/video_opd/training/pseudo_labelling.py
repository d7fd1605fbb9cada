"""Training on bare videos: the teacher labels them first, into the run's folder."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from video_opd.config.model import InferenceOptions, ModelOptions
from video_opd.data.samples import BY_MODEL, Sample
from video_opd.distributed import world
from video_opd.grounding.spans import Span
from video_opd.labelling.label import label, windows_to_describe
from video_opd.models.files import ModelFiles, weights_hash
from video_opd.storage.journal import Journal
from video_opd.training.config import TrainConfig
from video_opd.training.resume import refuse, refuse_strangers
from video_opd.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def label_videos(
    config: TrainConfig, vet: Callable[[TrainConfig, list[Sample] | None], object]
) -> None:
    """Labels that a step has used, or that someone has corrected, stay as they are."""
    if world.run_on_rank0_and_broadcast(_needs_labels, config):
        weights_hash(config.student)  # mistakes show before hours of labelling
        logging.disable(logging.WARNING)  # what is said of stand-ins is not true of the labels
        try:
            vet(config.model_copy(update={"select": None}), stand_ins(config))
        finally:
            logging.disable(logging.NOTSET)
        label(
            str(config.teacher),
            config.videos,
            None,
            [],
            cast(Path, config.data),
            InferenceOptions(**dict(_options(config))),
        )
    else:
        log.info("Using the labels in %s.", config.data)


def stand_ins(config: TrainConfig) -> list[Sample] | None:
    """For a dry run before there are labels: one query for each window."""
    if (
        not (config.labels_itself and config.videos and config.teacher)
        or cast(Path, config.data).exists()
    ):
        return None
    windows = windows_to_describe(
        config.videos, ModelFiles(str(config.teacher), _options(config)).spec
    )
    return [replace(each, query="?", spans=(Span(0, 1),), labelled_by=BY_MODEL) for each in windows]


def _needs_labels(config: TrainConfig) -> bool:
    folder, labels = RunFolder(config.out), cast(Path, config.data)
    if folder.has_steps():
        refuse(folder, ["the samples"] * (not labels.exists()))
        return False
    if labels.exists() and not (config.teacher and Journal(labels).wrote(labels)):
        return False
    refuse_strangers(folder, config)
    return bool(config.teacher)


def _options(config: TrainConfig) -> ModelOptions:
    """As the teacher is shown videos in training. It answers in its own format."""
    return config.teachers.applied_to(config.model).model_copy(update={"answer_format": None})
