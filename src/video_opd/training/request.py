"""What `train` is asked to do, checked and read before torch loads."""

from dataclasses import dataclass

from video_opd.config.settings import warn_of_unused
from video_opd.config.values import is_url
from video_opd.storage.model_folder import locate_model
from video_opd.training.config import RunConfig
from video_opd.training.held_out import RunRows, read_rows

# A run on unlabelled videos uses these to label them, whatever its method.
_LABELLING_SETTINGS = {
    "teacher",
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
    exempt = _LABELLING_SETTINGS if generates_labels else set()
    warn_of_unused(
        [name for name in unused if name not in exempt], f"in this {given_config.job.method} run"
    )
    config = given_config.without(unused)

    locate_model(config.job.student)
    rows = None if generates_labels else read_rows(config)
    _locate_teacher(given_config if generates_labels else config, rows)
    config.load_plugins()
    return TrainRequest(config, given_config, rows)


def _locate_teacher(config: RunConfig, rows: RunRows | None) -> None:
    """Raise if the teacher's folder is missing, unless the labels may make it needless."""
    is_all_labelled = rows is not None and all(row.labelled for row in rows.train)
    if is_all_labelled and not config.resolved_method.teacher_supervises_labelled:
        return

    teacher = config.teachers.teacher
    if teacher and not is_url(teacher) and not config.teachers.experts:
        locate_model(teacher)
