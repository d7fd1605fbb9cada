"""All that can be settled or refused before any weights load, for `train` and for its dry run."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from video_opd.config.groups import TeacherOptions
from video_opd.config.model import ModelOptions
from video_opd.config.settings import warn_of_unused
from video_opd.config.yaml_files import settings_from
from video_opd.curriculum.tvdf import eligible
from video_opd.curriculum.verdicts import LOOKS
from video_opd.data.filters import as_occurrences, mark_partial, split_into_windows
from video_opd.data.plan import TrainingPlan, make_plan
from video_opd.data.readers import load_queries
from video_opd.data.samples import Sample
from video_opd.grounding.prompts import is_readable, write_answer
from video_opd.grounding.rewards import REWARDS
from video_opd.grounding.spans import Span
from video_opd.models.files import ModelFiles
from video_opd.objectives.own_reward import asked_for
from video_opd.training.config import TrainConfig
from video_opd.training.continuing import inherited, planned_before
from video_opd.training.filtering import usable
from video_opd.training.held_out import hold_out
from video_opd.training.rounds import split_pool
from video_opd.training.run_folder import RunFolder
from video_opd.training.validation import Validation
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

_PLAIN = "'{start} - {end} seconds'"
_FOR_LABELLING = (
    "teacher teacher_fps teacher_video_tokens teacher_max_frames teacher_frame_size describe_prompt"
)


class Prepared(NamedTuple):
    config: TrainConfig  # as the data and the teacher settle it
    student: ModelFiles
    samples: list[Sample]
    validation: Validation | None
    plan: TrainingPlan
    planned: list[str]  # the settings in `config` that are a plan's choices, and not the user's

    @property
    def teacher_options(self) -> ModelOptions:
        """Return what teachers are loaded with. A trained teacher keeps its own rate, whatever the plan chose."""
        return self.config.model.model_copy(update={"fps": None} if "fps" in self.planned else {})

    def start(self) -> ModelFiles:
        """Return the model that the run starts from, as it was before a plan changed what it is shown."""
        options = self.config.model.model_copy(update=dict.fromkeys(self.planned))
        if not self.config.continue_from:
            return ModelFiles(self.config.student, options)

        earlier = RunFolder(self.config.continue_from)
        return ModelFiles(str(earlier.checkpoint(earlier.last_checkpoint())), options)

    @property
    def held_out(self) -> list[Sample]:
        return self.validation.samples if self.validation else []

    def in_windows(
        self, durations: Mapping[str, float], held_out: Mapping[str, float]
    ) -> "Prepared":
        """With the long videos cut."""
        if not (window := self.student.training_window):
            return self
        sets, validation = self.student.spec.sets, self.validation
        if not (samples := split_into_windows(window, self.samples, durations, sets)):
            raise UserError(
                f"No window of {window:g} s holds a label. Check the labels against their videos."
            )
        validation = validation and Validation(
            split_into_windows(window, validation.rows, held_out, sets), self.config, sets
        )
        return self._replace(samples=samples, validation=validation)


def configured(config: Any, settings: dict[str, Any]) -> TrainConfig:
    given = settings_from(config) | settings
    if isinstance(earlier := given.get("continue_from"), str | os.PathLike) and not isinstance(
        config, TrainConfig
    ):
        folder = Path(earlier).expanduser()
        given = (
            inherited(folder, given) if folder.exists() or "student" not in given else {}
        ) | given
    return TrainConfig(**given)


def in_use(config: TrainConfig) -> TrainConfig:
    idle, labelling = config.unused_settings(), _FOR_LABELLING.split() * config.labels_itself
    warn_of_unused([name for name in idle if name not in labelling], f"in this {config.method} run")
    return config.without_unused_settings() if idle else config


def is_paired(config: TrainConfig) -> bool:
    """Whether a teacher scores the student's tokens, and so must have the same."""
    return config.learning.needs("teacher's scores") or bool(
        config.select and "kl" in config.measures
    )


def prepare(config: TrainConfig, rows: list[Sample] | None = None) -> Prepared:
    """`rows` stand in for the data."""
    rows = rows or load_queries(config.data, config.videos, config.reading())
    rows, held_out = hold_out(rows, config)
    planned = planned_before(config)
    config, student, plan = _planned(config, rows)
    planned += plan.settings()
    spec = student.spec
    if (config.answer_format or config.sets) and not is_readable(spec.answer_format, spec.sets):
        spans = [Span(12, 34), Span(56, 78)][: 1 + spec.sets]
        meant = " and ".join(f"{start} to {end} s" for start, end in spans)
        text = write_answer(spec.answer_format, spans)
        raise UserError(
            f"--answer-format writes {meant} as {text!r}, which is not read back as that. Try {_PLAIN}."
        )
    samples = mark_partial(usable(rows, config, spec), config.exhaustive_labels)
    if config.learning.mixes and len({sample.labelled for sample in samples}) == 1:
        warn_of_unused(config.changed("label_share"), "unless only some samples have labels")
    # In windows, a partial label leaves footage that only a teacher can speak for.
    if not (plan.cuts_videos and spec.sets and any(sample.partial for sample in samples)):
        config = _settled(config, samples)
    if (
        config.reward not in REWARDS
        and "video" in asked_for(config.reward)
        and config.random_windows
    ):
        raise UserError(
            "A reward that takes the video would not know how far --random-windows moved it. Drop one."
        )
    # With no video found, a wrong --videos is the likelier fault. Windows will add to the samples.
    if config.select and any(sample.path for sample in samples) and not student.training_window:
        eligible(
            split_pool(samples, config)[0],
            config.select,
            config.selection,
            bool(LOOKS[config.check_kind]),
        )
    written = [each for each in config.learning.objectives if each.answers != "student"]
    learns_spans = any(
        each.answers == "teacher" or each.teaches(s) for each in written for s in samples
    )
    if written and spec.thinking:
        if learns_spans:
            raise UserError(
                f"{config.method} learns spans, which hold no reasoning. Give --no-thinking, or use opd."
            )
        config = config.model_copy(update={"self_teaching": False})
    if not held_out:
        return Prepared(config, student, samples, None, plan, planned)

    held_out = mark_partial(as_occurrences(held_out, config.join_rows), config.exhaustive_labels)
    return Prepared(
        config, student, samples, Validation(held_out, config, spec.sets), plan, planned
    )


def _planned(
    config: TrainConfig, rows: list[Sample]
) -> tuple[TrainConfig, ModelFiles, TrainingPlan]:
    """Return the configuration and the student with the plan's choices, and the plan."""
    student = ModelFiles(config.student, config.model)
    plan = make_plan(as_occurrences(rows, config.join_rows), student.limits, config.model.inputs)
    if RunFolder(config.out).has_steps():
        return config, student, plan.as_resumed(student.spec, student.training_window)
    if not plan.settings():
        return config, student, plan

    config = config.model_copy(update=plan.settings())
    return config, ModelFiles(config.student, config.model), plan


def _settled(config: TrainConfig, samples: list[Sample]) -> TrainConfig:
    """A method that takes whatever there is may find that it needs no teacher."""
    distilling = [each for each in config.learning.objectives if "teacher" in each.needs]
    if not distilling or not all(each.checked for each in distilling):
        return config
    if (
        all(each.samples == "unlabelled" for each in distilling)
        and all(s.labelled for s in samples)
        and not config.select
    ):
        log.info("Every sample has a label, so the teacher is not needed.")
        spare = {
            *TeacherOptions.model_fields,
            "teacher_check",
            "teacher_threshold",
            "score_cache",
            "val_metric",
        }
        return TrainConfig(**config.model_dump(exclude=spare)).without_unused_settings()
    return config
