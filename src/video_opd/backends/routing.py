"""Deciding which teacher takes which samples, so that only the needed ones are opened."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from video_opd.config.model import ModelOptions
from video_opd.config.profiles import Profile
from video_opd.config.teachers import TeacherOptions
from video_opd.config.values import is_url
from video_opd.data.samples import Sample
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


class Routes(NamedTuple):
    """The teachers that some sample goes to. A teacher's name is its folder, hub name or URL."""

    teacher: str | None  # takes the samples that no expert does, if there are any
    experts: dict[str, str]  # a teacher's name, by a sample's route
    local: dict[str, ModelFiles]  # those of all these teachers that are loaded here, by name
    urls: list[str]  # the others


def route(
    options: TeacherOptions,
    samples: Sequence[Sample],
    student: ModelFiles,
    model: ModelOptions,
    profiles: Mapping[str, Profile],
) -> Routes:
    """Return the teachers that these samples need, and raise if a sample is left without one.

    `profiles` are those that a resumed run's teachers began with, by their names.
    """
    sample_routes = {sample.route for sample in samples if sample.video}
    _check_experts(options, sample_routes)

    experts = {}
    for expert_route, name in options.experts.items():
        if expert_route in sample_routes:
            experts[expert_route] = name

    has_other_samples = bool(sample_routes - experts.keys())
    teacher = options.teacher if has_other_samples else None

    local = {}
    urls = []
    # One model may serve several routes, and is opened once.
    for teacher_name in dict.fromkeys([teacher, *experts.values()]):
        if not teacher_name:
            continue
        if is_url(teacher_name):
            urls.append(teacher_name)
        else:
            # A teacher that has no inputs of its own is shown and asked what the student is.
            local[teacher_name] = ModelFiles(
                teacher_name, options.applied_to(model), student.spec, profiles.get(teacher_name)
            )
    return Routes(teacher, experts, local, urls)


def _check_experts(options: TeacherOptions, sample_routes: set[str]) -> None:
    """Raise if the experts do not fit the samples' routes, and warn of an expert with no sample."""
    if not options.experts:
        return
    shown_routes = sorted(sample_routes)[:8]
    routes_note = f"The samples' {options.route_by} is {_quoted(shown_routes)}."

    if sample_routes.isdisjoint(options.experts):
        raise UserError(
            f"No sample goes to any of the experts. {routes_note} Correct --experts or --route-by."
        )

    routes_without_expert = sorted(sample_routes - options.experts.keys())
    if routes_without_expert and not options.teacher:
        raise UserError(
            f"No expert takes the samples whose {options.route_by} is "
            f"{_quoted(routes_without_expert[:5])}. "
            "Add them to --experts, or give a --teacher for the rest."
        )

    unused_routes = sorted(options.experts.keys() - sample_routes)
    if unused_routes:
        log.warning("No sample goes to the expert for %s. %s", _quoted(unused_routes), routes_note)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
