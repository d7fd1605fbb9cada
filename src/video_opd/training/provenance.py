"""The profiles that a run's models began with, and the licences that its result falls under."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from video_opd.config.profiles import Profile, find_profile, restrictions_of
from video_opd.config.teachers import TeacherOptions
from video_opd.data.samples import BY_MODEL, FROM_SEARCH, Sample
from video_opd.models.files import ModelFiles
from video_opd.storage import migrations
from video_opd.training.config import RunConfig
from video_opd.training.run_folder import RunFolder
from video_opd.utils.files import JsonObject


@dataclass(frozen=True)
class Provenance:
    """What a run keeps from its beginning, or from the run that it continues.

    A model that has no profile here gets the one of its name.
    """

    student: Profile | None = None
    teachers: dict[str, Profile] = field(default_factory=dict)  # by their names of today
    restrictions: list[str] = field(default_factory=list)


def stored_provenance(config: RunConfig) -> Provenance:
    """Return what the run has recorded, so that no new name or release changes its inputs."""
    folder = RunFolder(config.job.out)
    if folder.has_steps():
        return _read(folder, config.teachers)

    # A new run may have other teachers, but its student has been trained on the earlier inputs.
    earlier = config.output.continue_from
    if earlier and RunFolder(earlier).has_steps():
        return _read(RunFolder(earlier), TeacherOptions())
    return Provenance()


def provenance_record(
    student: ModelFiles, teacher_files: Mapping[str, ModelFiles], teachers: TeacherOptions
) -> JsonObject:
    """Return what config.yaml records. Teachers go by their routes, since they may move."""
    teacher_profiles = {}
    for route, name in teachers.by_route.items():
        if name in teacher_files:
            teacher_profiles[route] = teacher_files[name].profile.model_dump(exclude_defaults=True)

    return {
        "student": student.profile.model_dump(exclude_defaults=True),
        "teachers": teacher_profiles,
        "restrictions": student.restrictions,
    }


def inherited_restrictions(
    provenance: Provenance, models: Iterable[ModelFiles], samples: Iterable[Sample]
) -> list[str]:
    """Return the restrictive licences of a run's models, and of those that wrote its labels."""
    restrictions = list(provenance.restrictions)
    for files in models:
        restrictions += files.restrictions

    labellers = {sample.labelled_by for sample in samples}
    for labeller in sorted(labellers):
        if labeller.startswith(BY_MODEL):
            model_name = labeller.removeprefix(BY_MODEL).removesuffix(FROM_SEARCH)
            restrictions += find_profile(model_name).restrictions
    return list(dict.fromkeys(restrictions))


def _read(folder: RunFolder, teachers: TeacherOptions) -> Provenance:
    record = migrations.provenance_of_run(folder.settings(), restrictions_of)

    teacher_profiles = {}
    for route, name in teachers.by_route.items():
        if route in record["teachers"]:
            teacher_profiles[name] = Profile(**record["teachers"][route])

    student_profile = Profile(**record["student"])
    return Provenance(student_profile, teacher_profiles, record["restrictions"])
