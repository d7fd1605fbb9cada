"""All that can be settled or refused before any weights load, for `train` and for its dry run."""

import logging
from typing import NamedTuple

from video_opd.config.groups import TeacherOptions
from video_opd.config.settings import warn_of_idle
from video_opd.curriculum.choice import eligible
from video_opd.curriculum.verdicts import LOOKS
from video_opd.data.annotations import load_queries, named
from video_opd.data.samples import Sample
from video_opd.errors import UserError
from video_opd.grounding.prompts import is_readable, write_answer
from video_opd.grounding.rewards import REWARDS
from video_opd.grounding.spans import Span
from video_opd.models.source import ModelSource
from video_opd.objectives.own_reward import asked_for
from video_opd.training.config import TrainConfig
from video_opd.training.rounds import split_pool
from video_opd.training.validation import Validation

log = logging.getLogger(__name__)

_PLAIN = "'{start} - {end} seconds'"


class Prepared(NamedTuple):
    config: TrainConfig  # as the data and the teacher settle it
    samples: list[Sample]
    validation: Validation | None

    @property
    def held_out(self) -> list[Sample]:
        return self.validation.samples if self.validation else []


def in_use(config: TrainConfig) -> TrainConfig:
    warn_of_idle(idle := config.idle_settings(), f"in this {config.method} run")
    return config.without_idle_settings() if idle else config


def is_paired(config: TrainConfig) -> bool:
    """Whether a teacher scores the student's tokens, and so must have the same."""
    return config.learning.needs("teacher's scores") or bool(config.select and "kl" in config.measures)


def prepare(config: TrainConfig) -> Prepared:
    if config.answer_format and not is_readable(config.answer_format):
        example = write_answer(config.answer_format, Span(12, 34))
        raise UserError(
            f"--answer-format writes 12 to 34 s as {example!r}, which is not read back as that. Try {_PLAIN}."
        )
    samples = _usable(config)
    if config.learning.mixes and len({bool(sample.spans) for sample in samples}) == 1:
        warn_of_idle(config.changed("label_share"), "unless only some samples have labels")
    config = _settled(config, samples)
    if config.reward not in REWARDS and "video" in asked_for(config.reward) and config.random_windows:
        raise UserError("A reward that takes the video would not know how far --random-windows moved it. Drop one.")
    if config.select and any(sample.path for sample in samples):  # else a wrong --videos is the likelier fault
        eligible(split_pool(samples, config)[0], config.select, config.selection, bool(LOOKS[config.check_kind]))
    written = [each for each in config.learning.objectives if each.answers != "student"]
    learns_spans = any(each.answers == "teacher" or each.teaches(s) for each in written for s in samples)
    if written and ModelSource(config.student, config.model).spec.thinking:
        if learns_spans:
            raise UserError(f"{config.method} learns spans, which hold no reasoning. Give --no-thinking, or use opd.")
        config = config.model_copy(update={"self_teaching": False})
    held_out = load_queries(config.val_data, config.videos, config.route_by) if config.val_data else None
    return Prepared(config, samples, None if held_out is None else Validation(held_out, config))


def _usable(config: TrainConfig) -> list[Sample]:
    path, method = named(config.data), config.learning
    samples = load_queries(config.data, config.videos, config.route_by)
    if flawed := [sample for sample in samples if sample.problem]:
        example = f"{flawed[0].where}: {flawed[0].problem}"
        log.warning("Leaving out %d samples of %s (`video-opd check` lists them); %s.", len(flawed), path, example)
    usable = [sample for sample in samples if not sample.problem]
    labelled = [sample for sample in usable if sample.spans]
    if method.mixes or config.checks_teacher:
        known = {(s.path or s.video, s.clip, s.query) for s in labelled}
        kept = [s for s in usable if s.spans or (s.path or s.video, s.clip, s.query) not in known]
        if len(kept) < len(usable):
            log.info("Leaving out %d unlabelled samples that another row has a label for.", len(usable) - len(kept))
        usable = kept
    if config.coupling or (method.needs("labels") and not method.mixes):
        if usable and not labelled:
            what = "Coupling" if config.coupling else f"The method {config.method}"
            remedy = "Add start and end, or give a --teacher and use mixed or plain opd."
            raise UserError(f"{what} needs labels, and {path} has none. {remedy}")
        if len(labelled) < len(usable):
            log.warning("Leaving out %d samples of %s that have no label.", len(usable) - len(labelled), path)
        usable = labelled
    elif labelled and not (method.needs("labels") or method.needs("reward") or config.select or config.checks_teacher):
        log.warning("%s leaves %d labels unused. --method mixed learns from them.", config.method, len(labelled))
    if not usable:
        raise UserError(f"{path} has no sample that can be trained on.")
    return usable


def _settled(config: TrainConfig, samples: list[Sample]) -> TrainConfig:
    """A method that takes whatever there is may find that it needs no teacher."""
    distilling = [each for each in config.learning.objectives if "teacher" in each.needs]
    if not distilling or not all(each.checked for each in distilling):
        return config
    if all(each.samples == "unlabelled" for each in distilling) and all(s.spans for s in samples) and not config.select:
        log.info("Every sample has a label, so the teacher is not needed.")
        spare = {*TeacherOptions.model_fields, "teacher_check", "teacher_threshold", "score_cache", "val_metric"}
        return TrainConfig(**config.model_dump(exclude=spare)).without_idle_settings()
    return config
