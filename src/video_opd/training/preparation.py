"""All that can be settled or refused before any weights load, for `train` and for its dry run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from video_opd.config.inputs import InputOptions, InputSpec
from video_opd.config.model import ModelOptions
from video_opd.config.plugins import is_plugin
from video_opd.config.profiles import find_profile, teacher_specs
from video_opd.config.settings import warn_of_unused
from video_opd.config.teachers import TeacherOptions
from video_opd.curriculum.candidates import make_pool
from video_opd.data.filters import as_occurrences, mark_partial, valid_queries
from video_opd.data.plan import TrainingPlan, make_plan
from video_opd.data.samples import Sample
from video_opd.data.windows import split_into_windows
from video_opd.distributed.nodes import require_same_data
from video_opd.distributed.rank0 import on_rank0_and_broadcast
from video_opd.grounding.prompts import is_readable, write_answer
from video_opd.grounding.spans import Span
from video_opd.inference.checks import CHECKS
from video_opd.inference.same_model import require_same_model
from video_opd.models.files import ModelFiles
from video_opd.objectives.custom import reward_arguments
from video_opd.training.completion import has_partial_labels
from video_opd.training.config import RunConfig
from video_opd.training.continuing import planned_before
from video_opd.training.filtering import trainable_samples
from video_opd.training.held_out import RunRows, keep_apart
from video_opd.training.inputs import RunInputs
from video_opd.training.provenance import Provenance, stored_provenance
from video_opd.training.rounds import split_pool
from video_opd.training.run_folder import RunFolder
from video_opd.training.validation import Validation
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

# These go when a run turns out to need no teacher.
_TEACHER_SETTINGS = (
    *TeacherOptions.model_fields,
    "teacher_check",
    "teacher_threshold",
    "score_cache",
    "val_metric",
)


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready for its models to be loaded."""

    config: RunConfig  # as the data and the plan have settled it
    student: ModelFiles
    samples: list[Sample]
    validation: Validation | None
    plan: TrainingPlan
    planned_settings: list[str]  # those in `config` that are the plan's choices, and not the user's
    provenance: Provenance

    @property
    def held_out(self) -> list[Sample]:
        """The samples that validation asks about."""
        return self.validation.samples if self.validation else []

    @property
    def model_options(self) -> ModelOptions:
        """What the models are loaded with. A trained teacher keeps its own rate over the plan's."""
        if "fps" in self.planned_settings:
            return self.config.model.with_changes(fps=None)
        return self.config.model

    def open_start(self) -> ModelFiles:
        """Return the model that the run starts from, without the plan's changes to its inputs."""
        # None gives a setting back to the model's own spec.
        unplanned = dict.fromkeys(self.planned_settings, None)
        options = self.config.model.with_changes(**unplanned)

        earlier_path = self.config.output.continue_from
        if not earlier_path:
            return ModelFiles(self.config.job.student, options, profile=self.student.profile)

        earlier = RunFolder(earlier_path)
        checkpoint = earlier.checkpoint(earlier.last_checkpoint())
        return ModelFiles(str(checkpoint), options)

    def in_windows(
        self, durations: Mapping[str, float], held_out_durations: Mapping[str, float]
    ) -> "PreparedRun":
        """Return the run with its long videos cut into windows."""
        window = self.student.training_window
        sets = self.student.spec.sets

        # A run that has begun keeps its windows.
        read_inputs = on_rank0_and_broadcast(RunInputs.stored_in)
        began = read_inputs(RunFolder(self.config.job.out))
        covers_events = began.covers_events if began else True
        cut = partial(split_into_windows, window, sets=sets, covers_events=covers_events)

        stride = self.student.spec.training_stride(window)
        samples = cut(self.samples, durations, stride=stride)
        if not samples:
            raise UserError(
                f"No window of {window:g} s holds a label. Check the labels against their videos."
            )
        if not self.validation:
            return replace(self, samples=samples)

        # Validation is repeated, so its windows overlap no more than those of a default search.
        held_out_stride = window / 2 if stride else 0.0
        held_out = cut(self.validation.rows, held_out_durations, stride=held_out_stride)
        validation = Validation(held_out, self.config, sets=sets)
        return replace(self, samples=samples, validation=validation)


def prepare(config: RunConfig, rows: RunRows, *, are_stand_ins: bool = False) -> PreparedRun:
    """Make the plan, choose the samples, and refuse whatever can be known to fail.

    Rows that `are_stand_ins` are fewer than the real ones, so they need not suffice for --select.
    """
    planned_settings = planned_before(config)
    provenance = stored_provenance(config)
    open_student = partial(ModelFiles, config.job.student, profile=provenance.student)
    student = open_student(config.model)
    require_same_model(student, config.model.runtime, "student")
    require_same_data(rows.train)
    require_same_data(rows.validation)

    rows = keep_apart(config, rows)
    occurrences = as_occurrences(rows.train, join_rows=config.rows.join_rows)

    # The plan suits the teachers' inputs too, unless the run will do without them.
    inputs = config.model.inputs
    teachers: Sequence[InputSpec] = []
    if not _teacher_is_needless(config, valid_queries(occurrences)):
        teachers = teacher_specs(config.teachers, inputs)
    plan = make_plan(occurrences, student.limits, inputs, teachers)

    # A run that has begun keeps its choices. A new one takes the plan's, and opens the student
    # anew.
    if RunFolder(config.job.out).has_steps():
        plan = plan.as_resumed(student.spec, student.training_window)
    else:
        changes = {**plan.settings(), **_teachers_wording(config, student, teachers)}
        if changes:
            planned_settings += changes
            config = config.with_changes(**changes)
            student = open_student(config.model)
    _check_answer_format(config.model.inputs, student.spec)
    if config.optimizer.align_features and not student.family:
        raise UserError(f"--align-features needs a fast path, and {student.name} has none.")

    sets = student.spec.sets
    exhaustive = config.labels.exhaustive_labels
    samples = trainable_samples(rows.train, config, sets=sets)
    samples = mark_partial(samples, exhaustive=exhaustive)
    config = _fit_to_samples(config, samples, student.spec, plan)
    # Everything from here on only refuses, or sets up validation.
    _check_reward(config)

    # With no video found, a wrong --videos is the likelier fault.
    is_any_video_found = any(sample.path for sample in samples)
    will_get_more_samples = student.training_window or are_stand_ins
    if is_any_video_found and not will_get_more_samples:
        _check_enough_to_select(config, samples)

    validation = None
    if rows.validation:
        held_out = as_occurrences(rows.validation, join_rows=config.rows.join_rows)
        held_out = mark_partial(held_out, exhaustive=exhaustive)
        validation = Validation(held_out, config, sets=sets)
        if not sets:
            _warn_of_unscored_nones(held_out)
    return PreparedRun(config, student, samples, validation, plan, planned_settings, provenance)


def _teachers_wording(
    config: RunConfig, student: ModelFiles, teachers: Sequence[InputSpec]
) -> dict[str, object]:
    """Return the prompt and the answer format that a student takes from a published teacher.

    A teacher that scores tokens pulls the student towards its own wording, while a label that is
    written in another would pull it back.
    """
    is_settled = student.has_own_inputs or config.non_default("prompt", "answer_format")
    names = config.teachers.names
    has_one_published_teacher = len(names) == len(teachers) == 1 and bool(find_profile(names[0]))
    has_one_scorer = config.pairs_tokenizers and has_one_published_teacher
    if is_settled or not has_one_scorer:
        return {}

    teacher = teachers[0]
    if teacher.answer_format == student.spec.answer_format:
        return {}

    log.info("The student takes its teacher's prompt and answer format. --prompt overrides that.")
    wording: dict[str, object] = {"prompt": teacher.prompt, "answer_format": teacher.answer_format}
    if teacher.strip_full_stop and config.model.inputs.strip_full_stop is None:
        wording["strip_full_stop"] = True
    return wording


def _warn_of_unscored_nones(held_out: Sequence[Sample]) -> None:
    absent_count = sum(sample.absent for sample in held_out)
    if absent_count:
        log.warning(
            "%d validation samples are labelled none, which a student that names one span is not "
            "scored on. Label some training samples so too, or give --sets.",
            absent_count,
        )


def _fit_to_samples(
    config: RunConfig, samples: Sequence[Sample], spec: InputSpec, plan: TrainingPlan
) -> RunConfig:
    """Return the configuration without the parts of its method that these samples do not need."""
    labelled_count = sum(sample.labelled for sample in samples)
    has_both_kinds = 0 < labelled_count < len(samples)
    if config.resolved_method.mixes and not has_both_kinds:
        warn_of_unused(config.non_default("label_share"), "unless only some samples have labels")

    # In windows, a partial label leaves footage that only a teacher can speak for.
    has_unknown_windows = plan.cuts_videos and spec.sets and has_partial_labels(samples)
    if not has_unknown_windows and _teacher_is_needless(config, samples):
        log.info("Every sample has a label, so the teacher is not needed.")
        config = config.without(_TEACHER_SETTINGS).without_unused_settings()

    return _fit_to_thinking(config, samples) if spec.thinking else config


def _teacher_is_needless(config: RunConfig, samples: Sequence[Sample]) -> bool:
    """Return whether the teacher would supervise only unlabelled samples, and there are none."""
    method = config.resolved_method
    if not method.has_checked_teacher or method.teacher_supervises_labelled:
        return False
    if config.curriculum.select:
        return False
    return all(sample.labelled for sample in samples)


def _fit_to_thinking(config: RunConfig, samples: Sequence[Sample]) -> RunConfig:
    """Refuse to train a reasoning model on bare spans, which would teach it not to reason."""
    writes_spans = False
    for objective in config.resolved_method.objectives:
        # The student's own sampled answers come with their reasoning.
        if objective.answers == "student":
            continue

        # The teacher has not answered yet, so its spans cannot show in the samples.
        if objective.answers == "teacher" or objective.supervises_any(samples):
            raise UserError(
                f"{config.job.method} learns spans, which hold no reasoning. "
                "Give --no-thinking, or use opd."
            )
        writes_spans = True

    # No sample has a span to learn so far, but self-teaching would add some.
    if writes_spans:
        return config.with_changes(self_teaching=False)
    return config


def _check_answer_format(options: InputOptions, spec: InputSpec) -> None:
    """Refuse a format of the user's whose answers would not be parsed back into their spans."""
    is_users_choice = options.answer_format or options.sets
    if not is_users_choice or is_readable(spec.answer_format, sets=spec.sets):
        return

    spans = [Span(12, 34)]
    if spec.sets:
        spans.append(Span(56, 78))

    meaning = " and ".join(f"{start} to {end} s" for start, end in spans)
    written = write_answer(spec.answer_format, spans)
    raise UserError(
        f"--answer-format writes {meaning} as {written!r}, "
        "which is not read back as that. Try '{start} - {end} seconds'."
    )


def _check_reward(config: RunConfig) -> None:
    reward = config.objective.reward
    takes_video = is_plugin(reward) and "video" in reward_arguments(reward)
    if takes_video and config.batches.random_windows:
        raise UserError(
            "A reward that takes the video would not know how far --random-windows moved it. "
            "Drop one."
        )


def _check_enough_to_select(config: RunConfig, samples: Sequence[Sample]) -> None:
    if config.curriculum.select:
        candidates = split_pool(samples, config.resolved_method).candidates
        # The pool is made only because that raises if it is too small.
        will_check = bool(CHECKS[config.check_kind])
        make_pool(candidates, config.curriculum.select, config.selection, will_check=will_check)
