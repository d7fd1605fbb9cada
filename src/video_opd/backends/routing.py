"""Which teacher takes which samples, and opening those that are needed."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from video_opd.config.model import ModelOptions
from video_opd.config.teachers import TeacherOptions
from video_opd.config.values import is_url
from video_opd.data.samples import Sample
from video_opd.models.files import ModelFiles
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)


class Routes(NamedTuple):
    teacher: str | None  # if any sample is left for it
    experts: dict[str, str]  # those that some sample goes to
    local: dict[str, ModelFiles]  # by name
    urls: list[str]


def route(
    options: TeacherOptions, samples: Sequence[Sample], student: ModelFiles, model: ModelOptions
) -> Routes:
    """A teacher has the `InputSpec` that it stores, else the student's."""
    routes = {sample.route for sample in samples if sample.video}
    experts = {route: name for route, name in options.experts.items() if route in routes}
    others = sorted(routes - set(experts))
    found = f"The samples' {options.route_by} is {', '.join(map(repr, sorted(routes)[:8]))}."
    if options.experts and not experts:
        raise UserError(
            f"No sample goes to any of the experts. {found} Correct --experts or --route-by."
        )
    if options.experts and others and not options.teacher:
        raise UserError(
            f"No expert takes the samples whose {options.route_by} is {', '.join(map(repr, others[:5]))}. "
            "Add them to --experts, or give a --teacher for the rest."
        )
    if unused := sorted(options.experts.keys() - routes):
        log.warning("No sample goes to the expert for %s. %s", ", ".join(map(repr, unused)), found)
    teacher = options.teacher if others else None
    names = [name for name in dict.fromkeys([teacher, *experts.values()]) if name]
    local = {
        name: ModelFiles(name, options.applied_to(model), student.spec)
        for name in names
        if not is_url(name)
    }
    return Routes(teacher, experts, local, list(filter(is_url, names)))
