"""Training on unlabelled videos with no queries: the teacher labels them first."""

import logging
from dataclasses import replace
from pathlib import Path

from video_opd.config.model import InferenceOptions
from video_opd.data.samples import BY_MODEL, Sample
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.grounding.spans import Span
from video_opd.labelling.label import run_labelling, windows_to_describe
from video_opd.labelling.label_request import make_label_request
from video_opd.labelling.queries import samples_for_folder
from video_opd.models.files import ModelFiles
from video_opd.storage.journal import Journal
from video_opd.storage.model_folder import weights_hash
from video_opd.training.config import RunConfig
from video_opd.training.held_out import read_rows
from video_opd.training.preparation import prepare
from video_opd.training.resume import refuse_if_different, require_empty_dir
from video_opd.training.run_folder import RunFolder
from video_opd.utils.logs import logging_only

log = logging.getLogger(__name__)


def label_videos(config: RunConfig, labels: Path) -> None:
    """Have the teacher write the labels, unless a step has used them or a user edited them."""
    if not _needs_labels(config, labels):
        log.info("Using the labels in %s.", labels)
        return

    _rehearse(config)
    request = make_label_request(labels, _labelling_options(config), config.job.videos)
    run_labelling(str(config.teachers.teacher), request)


def stand_in_rows(config: RunConfig) -> list[Sample] | None:
    """Return one made-up row for each window, if the run's labels have yet to be written."""
    labels = config.job.generated_labels
    videos = config.job.videos
    teacher_name = config.teachers.teacher
    if not (labels and videos and teacher_name) or labels.exists():
        return None

    teacher = ModelFiles(teacher_name, _labelling_options(config).model)
    whole_videos = samples_for_folder(videos, ["?"])
    windows = windows_to_describe(whole_videos, teacher.spec)

    # Only the number of rows and their videos matter, so any query and span will do.
    rows = []
    for window in windows:
        rows.append(replace(window, query="?", spans=(Span(0, 1),), labelled_by=BY_MODEL))
    return rows


@on_rank0_and_broadcast
def _needs_labels(config: RunConfig, labels: Path) -> bool:
    folder = RunFolder(config.job.out)
    # Labels that were written anew might differ from those that the steps so far have used.
    if folder.has_steps():
        if not labels.exists():
            refuse_if_different(folder, ["the samples"])
        return False

    # The journal knows the hash of what it wrote, so any other content is the user's.
    has_teacher = bool(config.teachers.teacher)
    if labels.exists():
        are_teachers_labels = has_teacher and Journal(labels).wrote(labels)
        if not are_teachers_labels:
            return False

    require_empty_dir(config)
    return has_teacher


def _rehearse(config: RunConfig) -> None:
    """Prepare the run on stand-in rows, so that its mistakes show before hours of labelling."""
    weights_hash(config.job.student)  # which raises if there is no such model

    # Warnings about the stand-ins would not be true of the real labels, so they are hidden.
    with logging_only(logging.ERROR, "video_opd"):
        rows = read_rows(config, stand_in_rows(config))
        prepare(config, rows, are_stand_ins=True)


def _labelling_options(config: RunConfig) -> InferenceOptions:
    """Return options that show the teacher videos as training will."""
    teacher_options = config.teachers.applied_to(config.model)
    return InferenceOptions.from_flat(**teacher_options.to_flat())
