"""The models of one job: a student, its teachers, and for GRPO perhaps its own start as a reference."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from video_opd import ranks
from video_opd.data.samples import Sample
from video_opd.errors import UserError
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.engine import Holding, Model, load_models, load_video
from video_opd.models.served import ServedModel, ServedViewing
from video_opd.models.server import Server
from video_opd.models.sharding import shard_teacher
from video_opd.models.viewing import Viewing
from video_opd.models.vocabulary import shared_vocabulary
from video_opd.settings import PairOptions, is_url

log = logging.getLogger(__name__)

Teacher = Model | ServedModel


@dataclass(frozen=True)
class Cast:
    student: Model
    teacher: Teacher | None  # for the samples that no expert takes
    experts: dict[str, Teacher]  # by a sample's route
    reference: Model | None

    def teacher_of(self, sample: Sample) -> Teacher:
        teacher = self.experts.get(sample.route, self.teacher)
        assert teacher is not None
        return teacher

    def load(self, samples: Sequence[Sample], student: bool = True, teachers: bool = True) -> "Scene":
        """Decodes the samples' video once, for the models that may need it. Safe in another thread."""
        wanted: list[Teacher | None] = [self.student, self.reference] if student else []
        if teachers and (self.teacher or self.experts):
            wanted += map(self.teacher_of, samples)
        models = [model for model in dict.fromkeys(wanted) if model]
        return Scene(self, dict(zip(models, load_video(models, samples[0].footage), strict=True)))


class Scene:
    """One loaded video. A model watches it when it is first asked, so one that is not needed costs nothing."""

    def __init__(self, cast: Cast, prefixes: dict[Teacher, Any]) -> None:
        self.cast, self._prefixes = cast, prefixes
        self._viewings: dict[Teacher, Any] = {}
        self.duration = next(iter(prefixes.values())).duration

    def viewing(self, model: Teacher) -> Any:
        if model not in self._viewings:
            self._viewings[model] = model.watch(self._prefixes[model])
        return self._viewings[model]

    @property
    def student(self) -> Viewing:
        return self.viewing(self.cast.student)

    def teacher(self, sample: Sample) -> Viewing | ServedViewing:
        return self.viewing(self.cast.teacher_of(sample))

    def close(self) -> Counter[str]:
        """Frees the keys and values, and tells how often the student and the others read the prompt."""
        passes: Counter[str] = Counter(student_passes=0, teacher_passes=0)
        for model, viewing in self._viewings.items():
            passes["student_passes" if model is self.cast.student else "teacher_passes"] += viewing.passes
        self._viewings.clear()
        self._prefixes.clear()
        return passes


def load_cast(
    options: PairOptions, samples: Sequence[Sample], reference: bool = False, shard_student: bool = False
) -> Cast:
    """A teacher has the view that it stores, else the student's. Teachers that no sample needs stay unloaded."""
    teacher, experts = needed_teachers(options, samples)
    student = Checkpoint(options.student, options)
    local = local_teachers(options, [teacher, *experts.values()], student)
    named: dict[str, Teacher] = {}
    for url in dict.fromkeys(filter(is_url, [teacher or "", *experts.values()])):  # before the slow loading
        server = Server(url, options.teacher_timeout, options.teacher_retries)
        like = Checkpoint(options.student, options.for_teachers())
        named[url] = ServedModel(server, like, shared_vocabulary(student, *local.values()))
    many = ranks.size() > 1
    holdings = [Holding(shard_student and many)]
    holdings += [Holding(options.shard_teacher and many, options.teacher_bits)] * len(local) + [Holding()] * reference
    first, *rest = load_models([student, *local.values(), *[student] * reference], options, holdings)
    for name, model in zip(local, rest, strict=False):
        named[name] = model
        if model.holding.sharded:
            shard_teacher(model.network, model.device, model.dtype)
    return Cast(
        student=first,
        teacher=named[teacher] if teacher else None,
        experts={route: named[name] for route, name in experts.items()},
        reference=rest[-1] if reference else None,
    )


def local_teachers(options: PairOptions, names: Sequence[str | None], student: Checkpoint) -> dict[str, Checkpoint]:
    wanted = (name for name in dict.fromkeys(names) if name and not is_url(name))
    return {name: Checkpoint(name, options.for_teachers(), student.view) for name in wanted}


def needed_teachers(options: PairOptions, samples: Sequence[Sample]) -> tuple[str | None, dict[str, str]]:
    """The teacher, if any sample is left for it, and the experts that some sample goes to."""
    routes = {sample.route for sample in samples if sample.video}
    experts = {route: name for route, name in options.experts.items() if route in routes}
    others = sorted(routes - set(experts))
    found = f"The samples' {options.route_by} is {', '.join(map(repr, sorted(routes)[:8]))}."
    if options.experts and not experts:
        raise UserError(f"No sample goes to any of the experts. {found} Correct --experts or --route-by.")
    if options.experts and others and not options.teacher:
        raise UserError(
            f"No expert takes the samples whose {options.route_by} is {', '.join(map(repr, others[:5]))}. "
            "Add them to --experts, or give a --teacher for the rest."
        )
    if unused := sorted(options.experts.keys() - routes):
        log.warning("No sample goes to the expert for %s. %s", ", ".join(map(repr, unused)), found)
    return options.teacher if others else None, experts
