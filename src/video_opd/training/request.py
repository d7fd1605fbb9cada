"""What `train` is asked to do, checked and read before torch loads."""

from dataclasses import dataclass

from video_opd.config.settings import warn_of_unused
from video_opd.config.values import is_url
from video_opd.labelling.queries import samples_for_folder
from video_opd.storage.model_folder import locate_model
from video_opd.training.config import RunConfig, TrainJobOptions
from video_opd.training.held_out import RunRows, read_rows

# A run on unlabelled videos uses these to label them, whatever its method.
_LABELLING_SETTINGS = {
    "teacher",
    "teacher_prompt",
    "teacher_system_prompt",
    "teacher_fps",
    "teacher_video_tokens",
    "teacher_max_frames",
    "teacher_frame_size",
    "describe_prompt",
}


@dataclass(frozen=True)
class TrainRequest:
    """A run's configuration and its rows."""

    config: RunConfig  # without the settings that training has no use for
    given_config: RunConfig
    rows: RunRows | None  # None until the teacher has labelled the videos


def make_train_request(given_config: RunConfig) -> TrainRequest:
    """Warn of unused settings, look for the student and the plug-ins, and read the data."""
    generates_labels = given_config.job.generated_labels is not None
    unused = given_config.unused_settings()
    pointless = unused
    if generates_labels:
        pointless = [name for name in unused if name not in _LABELLING_SETTINGS]
    warn_of_unused(pointless, f"in this {given_config.job.method} run")
    config = given_config.without(unused)

    # Each of these can show a typing mistake in a second, where importing torch takes many.
    locate_model(config.job.student)
    rows = None
    if generates_labels:
        _locate_videos(given_config.job)
    else:
        rows = read_rows(config)
    _locate_teacher(given_config if generates_labels else config, rows)
    config.load_plugins()
    return TrainRequest(config, given_config, rows)


def _locate_videos(job: TrainJobOptions) -> None:
    """Raise if the folder of videos that the teacher is to label is missing, or has none."""
    if job.videos and job.generated_labels and not job.generated_labels.exists():
        samples_for_folder(job.videos, ["?"])


def _locate_teacher(config: RunConfig, rows: RunRows | None) -> None:
    """Raise if the teacher's folder is missing, unless the labels may make it needless."""
    if rows is None:
        # The teacher writes the labels. Once they exist, the run may never load it again.
        labels = config.job.generated_labels
        may_be_needless = labels is not None and labels.exists()
    else:
        # A row with a problem is dropped, and so needs no teacher either.
        is_all_labelled = all(row.labelled or row.problem for row in rows.train)
        may_be_needless = is_all_labelled and not config.resolved_method.teacher_supervises_labelled
    if may_be_needless:
        return

    # Where there are experts, they may take every sample.
    teacher = config.teachers.teacher
    if teacher and not is_url(teacher) and not config.teachers.experts:
        locate_model(teacher)
